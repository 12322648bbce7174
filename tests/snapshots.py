"""Builds what the head knows of ranks that stand still."""

from msgspec.structs import replace

from safelaunch_agent.model.messages import NodeInfo, NodeStatus
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.rank_snapshot import Activity, RankSnapshot
from safelaunch_agent.model.stacks import Stacks
from safelaunch_agent.model.waits import Wait, WaitKind, to_spans

WORLD, PAIR = range(4), (2, 3)
NCCL = {"on_device": True}


def call(members=WORLD, sequence=5, operation="all_reduce", size=16, timeout=600, **fields):
    name = str(tuple(members))[:20]
    return Wait(
        WaitKind.COLLECTIVE,
        operation,
        name,
        name,
        to_spans(members),
        sequence,
        sequence,
        payload_size=size,
        timeout=timeout,
        **fields,
    )


def recv(peer):
    return Wait(WaitKind.PEER, "recv", peer=peer)


def rank(*waits, activity=None, **fields):
    """Unless told otherwise, it has done four collectives in each group and is blocked for good."""
    enqueued = {call(each).group: 4 for each in (WORLD, PAIR)} | {
        w.group: w.sequence for w in waits if w.group
    }
    spins = any(wait.on_device for wait in waits)
    usual = {
        "in_wait": bool(waits),
        "blocked": bool(waits),
        "initialised": True,
        "inits": 1,
        "enqueued": enqueued,
    }
    return RankSnapshot(
        0, activity or (Activity.ON_GPU if spins else Activity.IDLE), waits=waits, **usual | fields
    )


def nodes_of(ranks, now, stack_request=None, per_node=2, threads=lambda rank: ()):
    still_ranks = [each and replace(each, rank=n, group_rank=n) for n, each in enumerate(ranks)]
    for first in range(0, len(ranks), per_node):
        host, own = f"node{first // per_node}", still_ranks[first : first + per_node]
        status = NodeStatus(
            NodeInfo(host, "job", host, 1, 1, per_node),
            clock=now,
            still_ranks=tuple(filter(None, own)),
            stacks_taken=stack_request.number if stack_request else 0,
            stacks=tuple(
                Stacks((n,), threads(n)) for n in range(first, first + len(own)) if threads(n)
            ),
        )
        yield NodeSnapshot(host, range(first, first + len(own)), status, now)

"""From an agent's start to its membership in a job, as the head or as another node."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from safelaunch_agent.protocol.events import NodeEvent
from safelaunch_agent.protocol.messages import Directive, NodeInfo, NodeStatus, TurnedAway
from safelaunch_agent.protocol.phases import Stage
from safelaunch_agent.runtime import descriptors, network
from safelaunch_agent.runtime.backend import BackendAdapter
from safelaunch_agent.runtime.control_desk import ControlDesk
from safelaunch_agent.runtime.curve import Keys
from safelaunch_agent.runtime.guard import Guard
from safelaunch_agent.runtime.guard_messages import SetLastWords
from safelaunch_agent.runtime.head import Head
from safelaunch_agent.runtime.meeting import HeadHere, HeadThere, Meeting, Mismatch
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.tasks import spawn
from safelaunch_agent.runtime.uplink import Uplink


@dataclass(frozen=True)
class Membership:
    info: NodeInfo
    uplink: Uplink
    head_id: str
    endpoint: tuple[str, int] | None
    head: Head | None = None
    head_name: str | None = None
    last_words: SetLastWords | None = None


async def join(
    site: Site,
    guard: Guard,
    post: Callable[[NodeEvent], None],
    desk: ControlDesk,
    cleanup: contextlib.ExitStack,
) -> Membership:
    rendezvous, node_id = site.spec.rendezvous, site.node_id
    sort_key = rendezvous.local_addr or site.host
    if rendezvous.backend:
        adapter = BackendAdapter(site)
        cleanup.callback(adapter.close)
        rendezvous, backend_rank = await adapter.resolve()
        sort_key = str(backend_rank)

    meeting = Meeting(
        rendezvous, site.spec.timeouts.join, site.console.say, site.clock, secured=bool(site.keys)
    )
    try:
        found = await meeting.find_head()
    except Mismatch as mismatch:
        # So that the head's log says why a node never came.
        keys = (site.keys or Keys.from_secret(b"")) if mismatch.head.greeting.secured else None
        uplink = Uplink(
            site.context,
            (mismatch.head.address, mismatch.head.greeting.control_port),
            keys,
            lambda _: None,
        )
        uplink.send(TurnedAway(site.host, mismatch.why))
        cleanup.callback(uplink.close)
        raise
    address = found.address if isinstance(found, HeadThere) else None
    info = NodeInfo(
        node_id,
        rendezvous.job_id,
        site.host,
        rendezvous.min_nodes,
        rendezvous.max_nodes,
        site.spec.ranks,
        site.spec.role,
        rendezvous.node_rank,
        sort_key,
        head_address=address if address and not network.is_loopback(address) else None,
    )

    if isinstance(found, HeadHere):
        descriptors.raise_limit(site.spec, rendezvous.min_nodes)
        head = Head(site, info, found.listener, guard, post)
        cleanup.callback(head.close)
        uplink = Uplink(site.context, None, None, post, desk.hear_head)
        cleanup.callback(uplink.close)
        if rendezvous.static and rendezvous.max_nodes > 1:
            cleanup.callback(spawn(_yield_to_rival(site, meeting, info, head, cleanup)).cancel)
        endpoint = (rendezvous.host, network.port_of(found.listener)) if found.listener else None
        return Membership(info, uplink, node_id, endpoint, head)

    control = found.address, found.greeting.control_port
    uplink = Uplink(site.context, control, site.keys, post, desk.hear_head)
    cleanup.callback(uplink.close)
    return Membership(
        info,
        uplink,
        found.greeting.head_id,
        (rendezvous.host, found.port),
        head_name=found.greeting.host,
        last_words=SetLastWords(control, node_id, site.spec.secret),
    )


async def _yield_to_rival(
    site: Site, meeting: Meeting, info: NodeInfo, head: Head, cleanup: contextlib.ExitStack
) -> None:
    """If the named head is another node rank 0, apply to it, so that both sides hear why not."""
    if rival := await meeting.find_rival(info.id):

        def pass_refusal_on(event: NodeEvent) -> None:
            if isinstance(event, Directive) and event.verdict and event.verdict.root_cause:
                uplink.send(NodeStatus(info, serial=1, stage=Stage.LEAVING))
                head.give_up(event.verdict.root_cause)

        uplink = Uplink(
            site.context, (rival.address, rival.greeting.control_port), site.keys, pass_refusal_on
        )
        cleanup.callback(uplink.close)
        uplink.send(NodeStatus(info))

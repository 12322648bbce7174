"""The coordinator's state as `safelaunch-ctl` and the metrics show it."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from safelaunch_agent.daemon.slow_jobs import SlowJobs
from safelaunch_agent.diagnosis.hangs.stall_wording import describe_wait
from safelaunch_agent.diagnosis.slowness.watch import straggler_of
from safelaunch_agent.head.coordinator import Coordinator
from safelaunch_agent.head.member import Member
from safelaunch_agent.model import profile
from safelaunch_agent.model.ctl_messages import CtlQuery, JobAnswer, NodeAnswer, NodeView, Verb
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.stacks import Folding
from safelaunch_agent.model.time_use import MOST_STACKS
from safelaunch_agent.model.wording import numbered, some_of
from safelaunch_agent.output.metrics import Figures
from safelaunch_agent.output.slow_notes import note_of
from safelaunch_agent.system import clock
from safelaunch_agent.system.tasks import with_pauses


async def for_ctl(
    coordinator: Coordinator,
    slow: SlowJobs,
    query: CtlQuery,
    answers: Mapping[str, NodeAnswer],
    time_left: float,
) -> JobAnswer:
    state, waits = coordinator.state, _who_waits_for_whom(coordinator)
    halves = [each.halves for each in answers.values()]
    findings = slow.standing(halves) if query.verb is Verb.STATUS else []
    members = sorted(
        state.roster.members.values(),
        key=lambda each: each.placement.node_rank if each.placement else math.inf,
    )
    views = [
        _node_view(each, state.phase, answers.get(each.node.id), waits)
        async for each in with_pauses(members)
    ]
    stacks = Folding()
    async for answer in with_pauses(answers.values()):
        stacks.add(answer.stacks)
    return JobAnswer(
        query.id,
        state.phase.value,
        max(state.attempt_number, 0),
        time_left if time_left < math.inf else None,
        tuple(views),
        straggler_of(findings),
        stacks.result(),
        unanswered=_describe_silent([each for each in members if each.node.id not in answers]),
        # Two seconds may show who is last, but not what the job loses in the long run.
        slow=tuple(note_of(each, 0).in_full() for each in findings if slow.has_judged),
        profiles=profile.fold((p for each in answers.values() for p in each.profiles), MOST_STACKS),
        world_size=sum(each.node.ranks for each in state.roster.placed),
    )


def for_metrics(coordinator: Coordinator, slow: SlowJobs) -> Figures:
    state, roster, now = coordinator.state, coordinator.state.roster, clock.now()
    nodes = state.attempt.snapshots() if state.attempt and state.phase is Phase.RUNNING else []
    waits = [
        now - node.on_heads_clock(each.wait_at)
        for node in nodes
        for each in node.status.still_ranks
        if each.waits
    ]
    return Figures(
        state.phase,
        max(state.attempt_number, 0),
        state.restarts,
        len(roster.placed),
        len(roster.spares),
        sum(each.node.ranks for each in roster.placed),
        waits,
        state.conclusion.verdict.exit_code if state.conclusion else None,
        slow.times,
    )


def _describe_silent(members: list[Member]) -> str:
    nodes = [each.snapshot() for each in members if each.placement]
    ranks = numbered("rank", (rank for node in nodes for rank in node.ranks))
    hosts = some_of(dict.fromkeys(node.host for node in nodes))
    return f"no answer from {ranks} on {hosts}" if nodes else ""


def _node_view(
    member: Member, phase: Phase, answer: NodeAnswer | None, waits: dict[int, str]
) -> NodeView:
    if member.placement is None:
        state = "waiting" if phase is Phase.GATHERING else "spare"
    else:
        state = member.status.stage.name.lower() if answer else "silent"
    ranks = (
        replace(each, waits_for=waits[each.rank]) if each.rank in waits else each
        for each in (answer.ranks if answer else ())
    )
    return NodeView(member.node.host, state, clock.now() - member.heard, tuple(ranks))


def _who_waits_for_whom(coordinator: Coordinator) -> dict[int, str]:
    waits: dict[int, str] = {}
    for search in (each for stall in coordinator.stalls for each in stall.shared_waits):
        whom = numbered("rank", search.awaited) if search.awaited else "nobody"
        waits |= dict.fromkeys(search.present, f"{whom} in {describe_wait(search.wait)}")
    return waits

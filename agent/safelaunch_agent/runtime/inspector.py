"""The head's part in `safelaunch-ctl`: it carries requests out, and gathers the nodes' answers."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from safelaunch_agent.diagnosis.meetings import find_meetings
from safelaunch_agent.diagnosis.scene import Scene
from safelaunch_agent.diagnosis.stall_wording import describe_wait
from safelaunch_agent.diagnosis.straggler import find_straggler
from safelaunch_agent.protocol.control import (
    SAMPLE_SECONDS,
    JobAnswer,
    NodeAnswer,
    NodeView,
    Query,
    Request,
    Verb,
)
from safelaunch_agent.protocol.coordinator import Coordinator
from safelaunch_agent.protocol.messages import Downward
from safelaunch_agent.protocol.phases import Phase
from safelaunch_agent.protocol.roster import Member
from safelaunch_agent.protocol.stacks import fold
from safelaunch_agent.protocol.wording import numbered
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.tasks import spawn, wait_at_most

ANSWER_TIMEOUT = SAMPLE_SECONDS + 3


@dataclass
class _Round:
    awaited: set[str]
    answers: dict[str, NodeAnswer] = field(default_factory=dict)
    complete: asyncio.Event = field(default_factory=asyncio.Event)


class Inspector:
    def __init__(
        self,
        site: Site,
        coordinator: Coordinator,
        send: Callable[[str, Downward], None],
        act: Callable[[Request], None],
    ) -> None:
        self._site = site
        self._coordinator = coordinator
        self._send = send
        self._act = act
        self._rounds: dict[str, _Round] = {}

    def receive(self, message: Request | NodeAnswer) -> None:
        phase = self._coordinator.state.phase
        if isinstance(message, NodeAnswer):
            if (round_ := self._rounds.get(message.id)) and message.node_id in round_.awaited:
                round_.answers[message.node_id] = message
                if len(round_.answers) == len(round_.awaited):
                    round_.complete.set()
        elif message.verb in (Verb.STATUS, Verb.STACKS):
            spawn(self._gather(message))
        elif phase is Phase.RUNNING or message.verb is Verb.STOP:
            self._send(message.node_id, JobAnswer(message.id, phase.value))
            self._act(message)
        else:
            self._send(message.node_id, JobAnswer(message.id, error=f"the job is {phase.value}"))

    async def _gather(self, request: Request) -> None:
        coordinator, limit = self._coordinator, self._site.time_limit
        round_ = self._rounds[request.id] = _Round(
            {each.node.id for each in coordinator.state.roster.placed}
        )
        for node_id in round_.awaited:
            self._send(node_id, Query(request.id, request.verb))
        if limit and request.verb is Verb.STATUS:
            limit.refresh_soon()
        if round_.awaited:
            await wait_at_most(round_.complete, ANSWER_TIMEOUT)
        self._rounds.pop(request.id, None)
        answers, waits = round_.answers, self._who_waits_for_whom()
        ranks = [rank for answer in answers.values() for rank in answer.ranks]
        members = sorted(
            coordinator.state.roster.members.values(),
            key=lambda each: each.placement.node_rank if each.placement else math.inf,
        )
        answer = JobAnswer(
            request.id,
            coordinator.state.phase.value,
            max(coordinator.state.attempt, 0),
            limit.seconds_left if limit and limit.seconds_left < math.inf else None,
            tuple(self._view(each, answers.get(each.node.id), waits) for each in members),
            find_straggler(
                {each.rank: each.waiting_share for each in ranks if each.waiting_share is not None}
            ),
            fold(stacks for answer in answers.values() for stacks in answer.stacks),
        )
        self._send(request.node_id, answer)

    def _view(self, member: Member, answer: NodeAnswer | None, waits: dict[int, str]) -> NodeView:
        if member.placement is None:
            state = "waiting" if self._coordinator.state.phase is Phase.GATHERING else "spare"
        else:
            state = member.status.stage.name.lower() if answer else "silent"
        ranks = (
            replace(each, waits_for=waits.get(each.rank, ""))
            for each in (answer.ranks if answer else ())
        )
        return NodeView(member.node.host, state, self._site.clock() - member.heard, tuple(ranks))

    def _who_waits_for_whom(self) -> dict[int, str]:
        waits: dict[int, str] = {}
        for meeting in find_meetings(
            Scene(self._coordinator.testimonies(), self._site.clock())
        ).values():
            whom = numbered("rank", meeting.awaited) if meeting.awaited else "nobody"
            waits |= dict.fromkeys(meeting.present, f"{whom} in {describe_wait(meeting.wait)}")
        return waits

"""One run of all ranks, as the head watches it: for hangs, and on its way to the end."""

from collections.abc import Sequence

from safelaunch_agent.diagnosis.failures import post_mortem
from safelaunch_agent.diagnosis.hangs.watch import HangWatch
from safelaunch_agent.head.exit_clock import ExitClock
from safelaunch_agent.head.member import Member
from safelaunch_agent.model.incidents import Incident
from safelaunch_agent.model.messages import NodeStatus
from safelaunch_agent.model.node_snapshot import NodeSnapshot
from safelaunch_agent.model.notices import Say
from safelaunch_agent.model.outlook import Hold
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.phases import Stage


class JobAttempt:
    def __init__(
        self, number: int, checking: bool, nodes: Sequence[Member], pace: Pace, now: float
    ) -> None:
        self.number = number
        self.checking = checking  # it runs the check, and not the script
        self.nodes = nodes  # lost ones included
        self.hang_watch = HangWatch(pace)
        self.exit_clock = ExitClock(pace.timeouts, now)
        self.cut: Incident | None = None  # the first; it counts only if nothing has failed
        self.stop_call: int | None = None  # from which on `stop_requested()` is true
        self.stop: post_mortem.Stop | None = None
        self.someone_waits = False  # a rank or a node is done, and others are not
        self._someone_is_still = False  # some rank makes no progress

    def snapshots(self) -> list[NodeSnapshot]:
        return [member.snapshot() for member in self.nodes]

    def hear(self, member: Member) -> None:
        if status := member.current:
            self._someone_is_still |= bool(status.still_ranks)
            self.cut = self.cut or status.cut

    def note_stop(self, now: float) -> None:
        self.stop = post_mortem.Stop(now, self.hang_watch.standing_warning)

    def review_is_due(self, now: float) -> bool:
        watch = self.hang_watch
        return (self._someone_is_still or watch.is_busy) and watch.is_due(now)

    def look_for_hangs(
        self, statuses: Sequence[NodeStatus], pace: Pace, now: float
    ) -> Say | Incident | None:
        self._someone_is_still = any(each.still_ranks for each in statuses)
        return self.hang_watch.review(self.snapshots(), now, pace)

    def watch_the_ending(self, statuses: Sequence[NodeStatus], has_begun: bool, now: float) -> None:
        """It `has_begun` once every script has returned, and until then nobody idles."""
        holds = (each.hold for each in statuses) if has_begun else [Hold.WORKING]
        sleeps = (each.asleep_until - each.clock for each in statuses if each.asleep_until)
        self.exit_clock.advance(max(holds, default=Hold.NOTHING), max(sleeps, default=0.0), now)
        self.someone_waits = any(each.finishing or each.stage >= Stage.REAPED for each in statuses)

    def agree_on_stop(self, statuses: Sequence[NodeStatus]) -> None:
        """The head's part in `node/stop_agreement.py`: it names the call after the furthest."""
        # A node whose ranks have ended, or never started, has nobody to ask.
        have_told = all(
            each.furthest_call is not None or each.stage >= Stage.REAPED for each in statuses
        )
        if self.stop_call is None and have_told:
            self.stop_call = max((each.furthest_call or 0 for each in statuses), default=0) + 1

"""The Pythons of one rank: which of them speaks for it, and whose error is the rank's.

Beneath a wrapper or a driver any number come and go. Only one at a time is heard, so the rest of
the protocol sees a rank with one voice.
"""

import enum
import itertools
from dataclasses import dataclass

from msgspec.structs import replace

from safelaunch_agent.model.events import RankEvent, RankSaid, SpeakerLeft
from safelaunch_agent.model.rank_messages import (
    Arrived,
    AsksForStop,
    Beat,
    CallsMade,
    Evidence,
    GaveUp,
    Hello,
    Initialised,
    Initialising,
    InSections,
    RankNews,
    Returned,
    ScriptError,
    UnusualInit,
    Warned,
)
from safelaunch_agent.model.waits import Escape, WayOut

AT_ONCE = 1.0  # a command that ends this soon after a Python has ended because of it


class Claim(enum.IntEnum):
    """How sure it is that a Python is the one that trains."""

    NONE = 0
    HAS_TORCH = 1
    ACTS_AS_SCRIPT = 2  # it makes a group, or uses the script API
    JOINED = 3  # the job's process group


@dataclass(eq=False)
class Python:
    pid: int
    nested: bool
    order: int  # of equal claims, the latest wins
    claim: Claim = Claim.NONE
    beat: Beat | None = None
    asks_for_stop: bool = False
    earlier_groups: int | None = None
    groups: int = 0
    returned: Returned | None = None
    gone_at: float | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self.returned and self.returned.error)


class Pythons:
    def __init__(self, local_rank: int) -> None:
        self._local_rank = local_rank
        self._orders = itertools.count()
        self._groups = 0  # job-wide ones so far, which number the barriers
        self._last_failed: dict[bool, Python] = {}  # by whether it had joined
        self.own_pid: int | None = None  # the rank's own process
        self.alive: dict[int, Python] = {}
        self.speaker: Python | None = None
        self.has_heard_an_end = False  # of the Python that spoke last; then stderr adds nothing

    @property
    def asker(self) -> Python | None:
        """The one that gets the orders about `stop_requested()`."""
        return next((each for each in reversed(self.alive.values()) if each.asks_for_stop), None)

    def hear(self, pid: int, report: RankNews, now: float) -> list[RankEvent]:
        if isinstance(report, GaveUp):
            return self.forget(pid, now)
        if isinstance(report, Hello):
            claim = Claim.JOINED if report.nested else Claim.NONE
            self.alive[pid] = Python(pid, report.nested, next(self._orders), claim)
            self.has_heard_an_end = False
            self._forgive_the_gone()
        if not (python := self.alive.get(pid)):
            return []
        report = self._note(python, report, now)
        events = self._choose_speaker()
        concerns_stop = isinstance(report, AsksForStop | CallsMade | Warned)
        fails_rank = report is python.returned and python.has_failed and pid == self.own_pid
        if (python is self.speaker or concerns_stop or fails_rank) and not isinstance(
            report, Hello
        ):
            events.append(self._said(python, report))
        return events

    def forget(self, pid: int, now: float) -> list[RankEvent]:
        if not (python := self.alive.pop(pid, None)):
            return []
        python.gone_at = now
        if python is not self.speaker:
            return []
        left = SpeakerLeft(self._local_rank, self._groups, self.asker is not None)
        return [left, *self._choose_speaker()]

    def cause_of(self, exit_code: int, now: float) -> ScriptError | None:
        """The error that a wrapper or a driver passes on when it ends with this code."""
        candidates = []
        for joined, python in self._last_failed.items():
            assert python.returned and python.returned.error
            error = python.returned.error
            at_once = python.gone_at is None or now - python.gone_at <= AT_ONCE
            same_code = python.returned.status == exit_code
            if (at_once or same_code) if joined else (at_once and same_code):
                then = () if same_code else (f"its command then exited with code {exit_code}",)
                candidates.append(((at_once, joined), replace(error, details=error.details + then)))
        return max(candidates, key=lambda each: each[0])[1] if candidates else None

    def _note(self, python: Python, report: RankNews, now: float) -> RankNews:
        claim = Claim.NONE
        match report:
            case Beat():
                python.beat = report
                acts = report.calls_heartbeat or report.sections
                claim = Claim.ACTS_AS_SCRIPT if acts else Claim(report.has_torch)
            case Initialising() | UnusualInit() | InSections():
                claim = Claim.ACTS_AS_SCRIPT
            case AsksForStop():
                python.asks_for_stop, claim = True, Claim.ACTS_AS_SCRIPT
            case Initialised(job_wide):
                if python.earlier_groups is None:
                    python.earlier_groups = self._groups
                if job_wide:
                    python.groups, python.order = python.groups + 1, next(self._orders)
                    self._groups = max(self._groups, python.earlier_groups + python.groups)
                    self._last_failed.pop(True, None)
                claim = Claim.JOINED if job_wide else Claim.ACTS_AS_SCRIPT
            case Arrived():
                claim, python.order = Claim.JOINED, next(self._orders)
                self._groups = max(self._groups, report.barrier)
            case Evidence() if self._is_wrapped(python) and report.waits:
                report = replace(report, way_out=report.way_out or WayOut(Escape.WRAPPER))
            case Returned(error=error):
                if error and error.childs_code is not None:
                    report = replace(report, error=self.cause_of(error.childs_code, now) or error)
                python.returned, self.has_heard_an_end = report, True
                if error and self._is_wrapped(python):
                    self._last_failed[python.claim is Claim.JOINED] = python
        python.claim = max(python.claim, claim)
        return report

    def _forgive_the_gone(self) -> None:
        """The wrapper has gone on to its next Python."""
        if (failed := self._last_failed.get(False)) and failed.gone_at is not None:
            del self._last_failed[False]

    def _choose_speaker(self) -> list[RankEvent]:
        chosen = max(self.alive.values(), key=lambda each: (each.claim, each.order), default=None)
        changed, self.speaker = chosen is not self.speaker, chosen
        if not (changed and chosen):
            return []
        missed = Hello(), chosen.beat, chosen.returned
        return [self._said(chosen, each) for each in missed if each]

    def _said(self, python: Python, report: RankNews) -> RankSaid:
        return RankSaid(self._local_rank, report, self._is_wrapped(python))

    def _is_wrapped(self, python: Python) -> bool:
        return self.own_pid not in (None, python.pid)

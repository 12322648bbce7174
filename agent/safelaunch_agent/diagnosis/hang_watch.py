"""Watches one attempt for hangs: when to look, when to warn, and when to end it."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.diagnosis import limits, post_mortem
from safelaunch_agent.diagnosis.scene import Scene
from safelaunch_agent.diagnosis.stall_wording import warning_of
from safelaunch_agent.diagnosis.stalls import Stall, find_stalls
from safelaunch_agent.protocol.detective import Testimony
from safelaunch_agent.protocol.incidents import Incident
from safelaunch_agent.protocol.instructions import Say
from safelaunch_agent.protocol.messages import Survey
from safelaunch_agent.protocol.standings import Activity
from safelaunch_agent.protocol.timeouts import Timeouts
from safelaunch_agent.protocol.wording import SPARED

SILENT_BEATS = 3
SURVEY_LIMIT = 3.0
LONGEST_GAP = 3600.0
RECOVERED_AFTER = 3.0  # evidence may be missing for a moment while a rank holds the GIL


class HangWatch:
    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self.inquiring = False
        self.survey: Survey | None = None
        self._surveys = 0
        self._asked_at = 0.0
        self._breach: tuple[Incident, Sequence[Testimony], float] | None = None
        self._spared = False  # `--on-hang warn` has made a warning of the present breach
        self._excused = float("-inf")
        self._warned_of: float | None = None  # when the wait that we warned of began
        self._last_stalled = 0.0
        self._due_since: float | None = None
        self._next_warning = self._gap = 0.0

    @property
    def has_case(self) -> bool:
        return self.inquiring or self.survey is not None or self._warned_of is not None

    def review(self, nodes: Sequence[Testimony], now: float) -> Say | Incident | None:
        timeouts = self._timeouts
        scene = Scene(nodes, now, SILENT_BEATS * max(timeouts.beat_interval, 1.0))
        if self.survey and not self._is_answered(self.survey, nodes, scene):
            return None
        if self._breach:
            incident = self._convict(*self._breach, answers=nodes)
            return self._spare(incident, now) if timeouts.only_warns else incident
        self._excuse_suspension(scene)
        stalls = find_stalls(scene)
        # A rank that falls silent may still wait: NCCL's watchdog takes the GIL before it aborts.
        self.inquiring = any(
            each.waits or (self.inquiring and not each.answers)
            for node in nodes
            for each in node.status.standings
        )
        breach = limits.find_breach(scene, stalls, timeouts.hang, self._excused)
        if breach and self._spared:
            self._last_stalled = now
        elif breach:
            self._breach = breach, nodes, now
            self._ask(now, fatal=not timeouts.only_warns)
            return None
        return self._warn(scene, stalls)

    def explain(
        self, cause: Incident, known: Sequence[Incident], nodes: Sequence[Testimony], now: float
    ) -> Incident:
        return post_mortem.explain(cause, known, nodes, now)

    def _ask(self, now: float, fatal: bool) -> None:
        self._surveys += 1
        self.survey, self._asked_at = Survey(self._surveys, fatal), now

    def _is_answered(self, survey: Survey, nodes: Sequence[Testimony], scene: Scene) -> bool:
        audible = (node for node in nodes if node.heard >= self._asked_at - SURVEY_LIMIT)
        answered = all(node.status.surveyed == survey.number for node in audible)
        return answered or scene.now - self._asked_at >= SURVEY_LIMIT

    def _convict(
        self,
        breach: Incident,
        nodes: Sequence[Testimony],
        then: float,
        answers: Sequence[Testimony],
    ) -> Incident:
        """Judged as things stood before the survey, which continues a stopped rank."""
        scene = Scene(nodes, then, SILENT_BEATS * max(self._timeouts.beat_interval, 1.0))
        scene.stacks = Scene(answers, then).stacks
        found = limits.find_breach(scene, find_stalls(scene), self._timeouts.hang, self._excused)
        return found or breach

    def _spare(self, incident: Incident, now: float) -> Say:
        self._breach, self.survey, self._spared, self._last_stalled = None, None, True, now
        self._warned_of = self._asked_at if self._warned_of is None else self._warned_of
        self._gap = max(self._gap, self._timeouts.hang_warning)
        self._next_warning = now + min(self._gap, LONGEST_GAP)
        details = [re.sub("^ended ", "it would be ended ", each) for each in incident.details]
        return Say(f"warning: {replace(incident, details=(*details, SPARED)).in_full()}")

    def _excuse_suspension(self, scene: Scene) -> None:
        activities = {each.activity for each in scene.standings.values()}
        all_listed = len(scene.standings) == scene.world_size
        if all_listed and activities - {Activity.ENDED} == {Activity.FROZEN}:
            self._excused = scene.now

    def _warn(self, scene: Scene, stalls: list[Stall]) -> Say | None:
        now, timeouts = scene.now, self._timeouts
        surveyed, self.survey = self.survey is not None, None
        idlers, idle_since = limits.find_idlers(scene, stalls)
        notable = [
            stall
            for stall in stalls
            if stall.escapers
            or now - max(stall.since, self._excused) >= timeouts.hang_warning
            or now - max(limits.stalled_since(stall, scene), self._excused) >= timeouts.hang / 2
        ]
        idle = bool(idlers) and now - max(idle_since, self._excused) >= timeouts.hang / 2
        if not notable and not idle:
            self._due_since = None
            return self._note_recovery(now)
        self._last_stalled, since = now, notable[0].since if notable else idle_since
        if self._due_since is None and now >= self._next_warning:
            self._due_since = now
        if self._due_since is None:
            return None
        unmeasured = notable and scene.standing(notable[0].suspects[0]).activity is Activity.UNKNOWN
        if unmeasured and not surveyed and now - self._due_since < SURVEY_LIMIT:
            return None
        if not surveyed:
            self._ask(now, fatal=False)
            return None
        self._due_since = None
        first_gap = timeouts.hang_warning if notable and notable[0].escapers else 1.0
        self._gap = min(2 * self._gap or max(now - since, first_gap), LONGEST_GAP)
        if self._warned_of is None:
            self._warned_of = since
            if now + self._gap >= since + timeouts.hang - SURVEY_LIMIT:  # the verdict will do
                self._gap = max(self._gap, min(timeouts.hang, LONGEST_GAP))
        self._next_warning = now + self._gap
        if notable:
            return Say(warning_of(notable[0], scene))
        return Say(f"warning: for {now - since:.0f} s, {limits.describe_idlers(idlers, scene, '')}")

    def _note_recovery(self, now: float) -> Say | None:
        if self._warned_of is None or now - self._last_stalled < RECOVERED_AFTER:
            return None
        return self.conclude()

    def conclude(self) -> Say | None:
        if self._warned_of is None:
            return None
        waited, self._warned_of = self._last_stalled - self._warned_of, None
        self._next_warning = self._gap = 0.0
        self._spared = False
        return Say(f"the job has recovered, after a wait of {waited:.0f} s")

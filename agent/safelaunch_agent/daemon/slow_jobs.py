"""The head's part in a slow job: it has the summaries judged, and tells everyone who listens."""

from collections.abc import Sequence

from safelaunch_agent.daemon.announcer import Announcer
from safelaunch_agent.diagnosis.slowness.judgement import confirm, judge
from safelaunch_agent.diagnosis.slowness.watch import SlowWatch
from safelaunch_agent.head.job_state import JobState
from safelaunch_agent.head.set_up_review import describe_recent_links
from safelaunch_agent.model.job_history import FoundSlow
from safelaunch_agent.model.notices import Level, Say, Sayer
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.report import JobEvent
from safelaunch_agent.model.slowness import JobTimes, NodeTimes, SlowCause, Slowness
from safelaunch_agent.output.report_file import ReportFile
from safelaunch_agent.output.slow_notes import note_of

MAY_BE_A_LINK = (SlowCause.DATA, SlowCause.SAME_LINES, SlowCause.UNEVEN, SlowCause.SLOWER)


class SlowJobs:
    def __init__(
        self, state: JobState, announcer: Announcer, report: ReportFile, say: Sayer, evidence: float
    ):
        """`evidence` is `--slow-warning`."""
        self._evidence = evidence
        self._state = state
        self._announcer = announcer
        self._report = report
        self._say = say
        self._watch = SlowWatch()
        self.reminders: list[Say] = []  # for the last screen

    @property
    def times(self) -> JobTimes | None:
        return self._watch.times(self._state.attempt_number)

    @property
    def has_judged(self) -> bool:
        return self._watch.standing(self._state.attempt_number) is not None

    def standing(self, halves: Sequence[Sequence[NodeTimes]]) -> list[Slowness]:
        """In a job that is young or takes no steps, a status's own samples stand in for rounds."""
        if (standing := self._watch.standing(self._state.attempt_number)) is not None:
            return standing
        return confirm(*(judge([each[half] for each in halves if each]) for half in (0, 1)))

    def hear(self, summary: NodeTimes) -> None:
        state, attempt = self._state, self._state.attempt
        if not (attempt and state.phase is Phase.RUNNING and summary.attempt == attempt.number):
            return
        if not state.trusts(summary.node_id):
            return
        for finding in self._watch.hear(summary, len(attempt.nodes)):
            note = note_of(finding, attempt.number)
            if finding.cause in MAY_BE_A_LINK:
                named = [
                    e for e in attempt.nodes if e.node.host in (finding.hosts or [e.node.host])
                ]
                note.details += describe_recent_links(named, self._evidence)
            self._say(Say(note.in_full(), Level.SLOW))
            self.reminders.append(Say(note.summary, Level.SLOW))
            self._report.add_slow(note)
            self._announcer.record(FoundSlow(note.in_full()))
            self._announcer.announce(JobEvent("slow", note.summary, slow=note))

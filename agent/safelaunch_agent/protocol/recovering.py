"""Under `--recover`: follows each attempt, and has `recovery` judge those that fail."""

from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.diagnosis.failures import gpu_health
from safelaunch_agent.model.events import CheckpointsSeen, NodesUnfit, RecoveryEvent
from safelaunch_agent.model.incidents import EXIT_BAD_NODE, Cause, Incident
from safelaunch_agent.model.instructions import AddToHistory, LookForCheckpoints
from safelaunch_agent.model.job_history import AttemptBegan, AttemptEnded, since_last_end
from safelaunch_agent.model.job_spec import Check
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.model.wording import some_of
from safelaunch_agent.protocol.bad_nodes import BadNodes
from safelaunch_agent.protocol.curing import Curing
from safelaunch_agent.protocol.job_state import PLANNED, JobState, RecoveryTerms
from safelaunch_agent.protocol.membership import Membership
from safelaunch_agent.protocol.pause import Pause
from safelaunch_agent.protocol.roster import Member
from safelaunch_agent.recovery import blame, evidence
from safelaunch_agent.recovery.blame import Blame, Finding
from safelaunch_agent.recovery.progress import Progress
from safelaunch_agent.recovery.restarts import Restart

Step = Restart | Incident | None

# srun gives a step up if a node fails during its launch, even with --no-kill. Its code is then that
# of the killed tasks, or the low byte of SLURM's own error, such as 233 for a node out of reach.
STEP_ABORTED = range(129, 255)
MAY_HAVE_SAVED = 10.0  # seconds of training
NO_PROGRESS_SEEN = (
    "no checkpoint was seen to change; if the job does get on, say so with "
    "safelaunch.heartbeat(step)"
)


class Recovering:
    def __init__(self, state: JobState, terms: RecoveryTerms, membership: Membership) -> None:
        self._state = state
        self._terms = terms
        self.bad_nodes = BadNodes(state, terms, membership)
        self.curing = Curing(state, self.bad_nodes, terms.no_requeue)
        past = [each for each in since_last_end(terms.past) if isinstance(each, AttemptEnded)]
        self._failures = [each.failure for each in past if each.failure]
        self._progress = Progress(past)
        self._attempt = sum(isinstance(each, AttemptBegan) for each in terms.past) - 1
        self._began = self._last_judged = state.now
        self._is_trial = False
        self._noticed: float | None = None
        self._looks = 0  # for checkpoints, not yet answered
        self._newest_checkpoint = 0
        self._saved = False
        self._failed_at: float | None = None
        self._step_failed = False
        self._look_for_checkpoints()

    def hear(self, event: RecoveryEvent) -> None:
        state = self._state
        if isinstance(event, NodesUnfit):
            self.bad_nodes.hear_slurm(event.reasons)
        elif isinstance(event, CheckpointsSeen):
            self._looks -= 1
            self._saved |= event.newest > self._newest_checkpoint  # `begin_attempt` resets it
            self._newest_checkpoint = max(self._newest_checkpoint, event.newest)
        elif state.attempt < 0 and not state.verdict:
            self._step_failed = True
            what = f"srun exited with code {event.exit_code} before the job could start"
            # If no agent came and SLURM did its part, what is wrong is the same on all nodes.
            lost = state.roster.size or state.departed or event.exit_code in STEP_ABORTED
            cause = Cause.NODE_LOST if lost else Cause.BAD_INPUT
            failed = Incident(cause, state.job.head.host, what, event.exit_code or 1)
            state.incidents[state.job.head.id, None, cause] = failed

    def review(self) -> None:
        self.bad_nodes.review()
        self.pause.hear_signals()

    @property
    def pause(self) -> Pause:
        return self.curing.pause

    @property
    def awaits_evidence(self) -> bool:
        return self._looks > 0

    def lets_others_fail(self) -> bool:
        """A node that is about to be blamed may only be the first to reach what all reach."""
        state = self._state
        accuses_itself = any(each.exit_code == EXIT_BAD_NODE for each in state.incidents.values())
        is_at_stake = self._is_trial or accuses_itself
        if not is_at_stake or state.stop_signal or state.restart_is_planned:
            return False
        self._failed_at = state.now if self._failed_at is None else self._failed_at
        waited = state.now - self._failed_at
        running = any(not each.incidents and each.stage < Stage.REAPED for each in state.statuses())
        return running and waited < min(state.job.timeouts.heartbeat / 2, 30.0)

    def begin_attempt(self) -> None:
        state = self._state
        self._attempt += 1
        self._began, self._noticed, self._failed_at, self._saved = state.now, None, None, False
        places = {each.node.name: each.place or 0 for each in state.roster.placed}
        self._is_trial = blame.is_on_trial(self._failures, places)
        state.out.append(AddToHistory(AttemptBegan(state.checking)))

    def note_failure(self) -> None:
        """Now, since what a script saves while it is being stopped is no sign of progress."""
        self._noticed = self._state.now
        self._look_for_checkpoints()

    def after_attempt(self, cause: Incident | None, nodes: Sequence[Member], usual: Step) -> Step:
        """`usual` is what would follow without `--recover`."""
        state = self._state
        self.bad_nodes.review()
        snapshots = [each.snapshot() for each in nodes]
        ended = evidence.timing_of(snapshots, self._began, self._noticed, state.now)
        trained = state.now - self._began - ended.start_up - ended.detection - ended.stopping
        self._progress.note(ended.step, self._saved, trained, not (cause or state.checking))
        ended = replace(ended, saved=self._saved)
        out = [each for each in nodes if not self.bad_nodes.is_fit(each)]
        if cause is None or self._is_final(nodes) or (cause.cause in PLANNED and not out):
            step, cure = usual, usual.notice if cause and isinstance(usual, Restart) else ""
        else:
            if out:
                cause, finding = self._blame_losses(cause, out)
            else:
                finding = self._judge(cause, nodes)
                ended = replace(ended, failure=self._failures[-1])
            step, cure = self.curing.carry_out(self._attempt, cause, finding, nodes, ended.failure)
            is_unsure = finding.lacks_progress and self._progress.is_blind
            if is_unsure and trained > MAY_HAVE_SAVED and isinstance(step, Incident):
                step = replace(step, details=(*step.details, NO_PROGRESS_SEEN))
        self.bad_nodes.record()
        state.out.append(
            AddToHistory(
                replace(
                    ended,
                    cause=str(cause or ""),
                    cure=cure,
                    progressed=self._progress.since_last_failure,
                )
            )
        )
        if isinstance(step, Restart):
            self._look_for_checkpoints()  # as the next attempt finds them
        return step

    def after_gathering(self, cause: Incident) -> Incident:
        """Too few nodes have come or stayed, or too little time is left."""
        if self._is_final(()):
            return cause
        bad = self.bad_nodes
        if cause is self.pause.left_to_next_allocation:
            bad.record()
            return replace(cause, details=(*cause.details, self.curing.for_want_of_time()))
        cause = bad.find_common_cause() or cause
        if cause.cause is Cause.JOIN_TIMEOUT:
            if 2 * len(bad.missing) > len(self._terms.nodes):  # other nodes would fare no better
                return cause
            if not bad.may_be_cut_off or len(self._terms.nodes) <= 2:  # a survivor clears itself
                missing = dict.fromkeys(sorted(bad.missing), "its agent never joined")
                bad.reasons = missing | bad.reasons
        bad.record()
        cure = self.curing.for_want_of_nodes("running step" if self._step_failed else "spare")
        return replace(cause, details=(*cause.details, cure))

    def _is_final(self, nodes: Sequence[Member]) -> bool:
        state = self._state
        causes = {each.cause for each in state.incidents.values()}
        # Ranks that cannot start are their node's fault, if they have started elsewhere or before.
        ends = (end for each in nodes for end in each.snapshot().status.ends)
        can_start = state.attempt > 0 or any(end.returncode is not None for end in ends)
        only_checks = state.checking and state.job.check is Check.ONLY
        return (
            only_checks or Cause.SIGNAL in causes or (Cause.BAD_INPUT in causes and not can_start)
        )

    def _look_for_checkpoints(self) -> None:
        self._looks += 1
        self._state.out.append(LookForCheckpoints())

    def _blame_losses(self, cause: Incident, out: Sequence[Member]) -> tuple[Incident, Finding]:
        """Whatever else has failed beside a node that went, it says nothing about the code."""
        bad, first = self.bad_nodes, out[0].node
        if common := bad.find_common_cause():
            return common, Finding(Blame.NODE, "the nodes cannot be reached")
        if cause.cause not in (Cause.NODE_LOST, Cause.NODE_LEFT):
            cause = Incident(Cause.NODE_LOST, first.host, bad.reasons.get(first.name, "has left"))
        names = tuple(each.node.name for each in out)
        verb = "are" if len(names) > 1 else "is"
        return cause, Finding(Blame.NODE, f"{some_of(names)} {verb} out of service", names)

    def _judge(self, cause: Incident, nodes: Sequence[Member]) -> Finding:
        state, records = self._state, list(map(_record_of, nodes))
        elapsed, self._last_judged = state.now - self._last_judged, state.now
        progressed, self._progress.since_last_failure = self._progress.since_last_failure, False
        failure = evidence.failure_of(cause, records, state.checking, progressed, elapsed)
        self._failures.append(failure)
        finding = blame.judge(self._failures)
        if finding.blame is Blame.NODE:
            broken = (each for each in records if each.breakdown and each.name in finding.nodes)
            self.bad_nodes.reasons |= {each.name: each.breakdown for each in broken}
        return finding


def _record_of(member: Member) -> evidence.NodeRecord:
    snapshot = member.snapshot()
    answered = [gpu for gpu in snapshot.status.gpus if not gpu.silent]  # a slow driver is no proof
    return evidence.NodeRecord(
        member.node.name,
        member.place or 0,
        snapshot.ranks,
        snapshot.status.incidents,
        gpu_health.describe_breakdown(answered),
    )

"""SLURM preempts a simulated job or ends its step, and what must hold then."""

import signal

from safelaunch_agent.model import events
from safelaunch_agent.model.incidents import Cause
from safelaunch_agent.model.job_history import bad_nodes
from safelaunch_agent.model.phases import Phase

AFTER_TERM = 3.0  # KillWait, less the time for the verdict
GRACE = 15.0  # longer than a lease
LATEST_TERM = 5.0  # a busy slurmd passes it on late
TIME_TO_ANSWER = 1.0
TIME_TO_CONCLUDE = 4.0
KILLED, OUT_OF_REACH = 137, 233  # srun's exit codes


class Slurm:
    def __init__(self, world):
        self._world = world
        self.preempted_at = self.step_ended_at = None
        self.head_knows = False  # of the preemption
        self.job_had_started = False  # when the step ended
        self.is_out_of_reach = False  # for the head
        self.took_batch_host = False  # from an attempt that had ranks on it
        self._asked_on = None

    def answer(self):
        world = self._world
        if not self.is_out_of_reach:
            world.after(
                world.random.random() * TIME_TO_ANSWER, world.head.handle, events.SlurmAnswered()
            )
        elif world.head.running:
            world.after(1, self.answer)

    def hear_status(self, status):
        """As the daemon does, the head asks about the first SIGTERM of each kind."""
        world, state = self._world, self._world.head.machine.state
        occasion = state.attempt_number, state.signals.stop
        if status.stop_signal == signal.SIGTERM and occasion != self._asked_on:
            self._asked_on = occasion
            if self.preempted_at is not None:
                delay = world.random.random() * TIME_TO_ANSWER
                world.after(delay, world.head.handle, events.Preempted(GRACE))

    def set_batch_host_down(self):
        """The head lives on, until that node next registers."""
        head = self._world.head
        name = head.policy.batch_host
        self.took_batch_host |= head.phase is Phase.RUNNING and name in head.places
        head.handle(events.NodesUnfit({name: "it is down"}, taken=[name]))

    def end_step(self, exit_code):
        world = self._world
        if self.step_ended_at is None:
            self.step_ended_at = world.now
            self.job_had_started = world.head.machine.state.attempt_number >= 0
            world.after(world.moment(), world.head.handle, events.StepEnded(exit_code))

    def note_agents_end(self, exit_code):
        if self._world.recovers and not any(host.running for host in tasks(self._world)):
            self.end_step(exit_code)


def tasks(world):
    """Under --recover the head is the batch script, and no task of the step."""
    return list(world.hosts.values())[world.recovers :]


# Faults


def slurm_preempts(world, host):
    world.slurm.preempted_at, world.longest_save = world.now, GRACE
    first, lag = world.random.choice(tasks(world)), world.random.choice([0, LATEST_TERM - 0.2])
    for each in tasks(world):
        for rank in each.live_ranks:
            if rank.manner == "ignores":
                rank.outlast_leases()
        for _ in range(2):  # it sends two for one request
            delay = max(each.born - world.now, 0) + world.moment() + lag * (each is not first)
            world.after(delay, each.signal, events.Signalled(signal.SIGTERM))


def srun_gives_the_step_up(world, host):
    world.slurm.end_step(world.random.choice([KILLED, OUT_OF_REACH]))
    for each in tasks(world):
        each.kill(with_guard=True)
        each.killed = True  # also one that was yet to start


def no_agent_can_start(world, host):
    for each in tasks(world):
        each.killed = True
    world.slurm.end_step(2)


# Promises


def attempt_starts(world):
    assert not world.slurm.head_knows, "a job that is preempted starts again"


def rank_is_killed(rank):
    world = rank.world
    if world.only_fault("slurm_preempts") and not rank.returned:
        has_passed = world.now - world.slurm.preempted_at
        assert has_passed >= GRACE + AFTER_TERM, "a rank is killed within the preemption's grace"


def at_the_end(world):
    head, slurm = world.head, world.slurm
    if world.only_fault("slurm_preempts"):
        cause = head.verdict.root_cause
        assert not cause or cause.cause is Cause.SIGNAL, f"a preemption is reported as {cause}"
        assert not bad_nodes(head.history), "a preemption is blamed on a node"
        limit = slurm.preempted_at + LATEST_TERM + GRACE + AFTER_TERM + TIME_TO_CONCLUDE
        assert head.concluded_at < limit, "the verdict comes after SLURM's KILL"
    if world.only_fault("srun_gives_the_step_up", "no_agent_can_start"):
        _assert_step_is_missed(world, is_slurms_doing=world.faults[0][0] != "no_agent_can_start")


def _assert_step_is_missed(world, is_slurms_doing):
    head, slurm = world.head, world.slurm
    if not slurm.job_had_started:
        took = head.concluded_at - slurm.step_ended_at
        assert took < TIME_TO_CONCLUDE, "the head waits for a step that has ended"
    if head.verdict.root_cause:
        is_due = is_slurms_doing and not head.machine.state.terms.policy.no_requeue
        assert head.verdict.wants_requeue == is_due, "a step's end and the requeue do not agree"
    if len(tasks(world)) > 1:  # else nothing tells the step's end from the node's
        assert not bad_nodes(head.history), "a step's end is blamed on a node"

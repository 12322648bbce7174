"""The head's side: a real `Coordinator` and `TimeLimit`, wired as the daemon wires them."""

import signal
from dataclasses import replace

from safelaunch_agent.head import ctl_requests
from safelaunch_agent.head.coordinator import Coordinator
from safelaunch_agent.head.terms import JobTerms
from safelaunch_agent.model import events
from safelaunch_agent.model import instructions as do
from safelaunch_agent.model.ctl_messages import Verb
from safelaunch_agent.model.job_spec import SlurmJob
from safelaunch_agent.model.messages import AgentKilled, NodeStatus
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.signals import stops_job
from safelaunch_agent.recovery.policy import Policy
from safelaunch_agent.recovery.time_limit import TimeLimit
from simulation import fencing_promises, hang_promises, promises, recovery_promises, slurm

WARN_BEFORE = 4.0


class Store:
    def __init__(self, owner):
        self.owner = owner
        self.is_open, self.stopped_at = True, None

    @property
    def is_stopped(self):
        return self.is_open and self.stopped_at is not None

    def set_stopped(self, stopped):
        if self.is_open and stopped != self.is_stopped:
            self.stopped_at = self.owner.world.now if stopped else None
            self.owner.handle(events.StoreSeen(stopped))

    def end(self):
        if self.is_open:
            self.is_open = False
            self.owner.handle(events.StoreExited("ended"))


class Allocation:
    """Its end only brings the warning. SLURM's SIGTERM is a fault like any other."""

    name = "slurm"

    def __init__(self, head):
        self._head, self._world, random = head, head.world, head.world.random
        self.job = SlurmJob(
            "1", "1", None, WARN_BEFORE, random.choice([0, 1]), random.choice([None, 1, 2, 2])
        )
        self.limit = TimeLimit(self.job)
        self.ends_at = WARN_BEFORE - 1 + random.random() * 8
        self.warned = False
        self._world.after(0, self._look)

    def _look(self, _=None):
        world, host = self._world, self._head.host
        if host.running and not host.defer(self._look, None):
            step = self.limit.look(self.ends_at - world.now)
            if step.news and step.notice:
                promises.time_limit_warns(world)
                self.warned = True
                world.note_fault("the_time_limit", host)
                world.note_signal(signal.SIGUSR1)
            if step.news:
                self._head.handle(step.news)
            world.after(step.next_look, self._look)

    def settle(self, verdict):
        """SLURM takes its time, and may refuse."""
        world, host = self._world, self._head.host
        verdict = self.limit.after_job(verdict, host.has_seen_stop, world.now)
        world.log(self, "does", verdict)
        promises.requeue_is_decided(world, verdict)
        delay = world.random.choice([0.1, 2]) * verdict.wants_requeue
        if verdict.wants_requeue and world.random.random() < 0.3:
            verdict = verdict.not_requeued("SLURM refuses")
        world.after(delay, self._head.handle, events.RequeueSettled(verdict))


class Head:
    """It lives and dies with the first host's agent."""

    name = "head"

    def __init__(self, world, host):
        self.world, self.host = world, host
        policy, agents = Policy(world.least, world.size, world.restarts, world.check), None
        if world.recovers:
            nodes = tuple(f"node{n + 1}" for n in range(world.size + world.spares))
            no_requeue, agents = world.random.choice(["", "", "it is forbidden"]), len(nodes)
            policy = replace(
                policy, recovers=True, nodes=nodes, batch_host="node1", no_requeue=no_requeue
            )
        self.allocation = (
            Allocation(self) if world.random.random() < 0.15 and not world.recovers else None
        )
        if self.allocation:
            job = self.allocation.job
            policy = replace(
                policy,
                settles_requeue=job.max_requeues is not None,
                no_requeue=job.over_limit(has_saved=True),
                warn_before=job.warn_before,
            )
        policy = replace(
            policy,
            keeps_history=bool(world.recovers or self.allocation),
            prepares_restarts=world.prepares_restarts,
        )
        self.history, self.places = [], {}
        terms = JobTerms(
            *("head", "job", host.name, policy, world.timeouts, world.stop_signals),
            *("run", "node0:1"),
            beside=None if world.recovers else host.info.id,
            agents=agents,
            writes_report=world.ranks == 2,
            replaces_head=world.has_etcd,
            is_open=world.is_open,
        )
        self.machine = Coordinator(terms, host.clock())
        self.store = Store(host)  # the latest of any node's
        self.store.is_open = False
        self.exited = self.tick_is_due = self.is_preparing = False
        self.verdict = self.concluded_at = None
        self.notices = []
        self.checks = set()  # the attempts that ran the check
        self.stopped_at = {}  # by attempt
        self.restarted_by_ctl = None  # the attempt

    @property
    def running(self):
        return not (self.exited or self.host.killed)

    @property
    def phase(self):
        return self.machine.state.phase

    @property
    def policy(self):
        return self.machine.state.terms.policy

    def handle(self, event):
        if not self.running or self.host.defer(self.handle, event):
            return
        world, state = self.world, self.machine.state
        if isinstance(event, events.Signalled):
            self.host.has_seen_stop |= stops_job(event, world.stop_signals)
        self.tick_is_due &= not isinstance(event, events.Tick)
        world.log(self, "hears", event)
        if isinstance(event, AgentKilled):
            world.hosts[event.node_id].guard_was_heard = True
        if isinstance(event, NodeStatus):
            sender = world.hosts[event.node.id]
            if event.serial >= sender.newest_serial:  # the head ignores one that was overtaken
                sender.newest_serial = event.serial
                sender.note_contact(upward=True)
        was_running = state.phase is Phase.RUNNING
        for instruction in self.machine.handle(event, self.host.clock()):
            world.log(self, "does", instruction)
            self.perform(instruction)
        if isinstance(event, NodeStatus):
            world.slurm.hear_status(event)
        if self.allocation:
            self.allocation.limit.note_signals(state.signals.for_ranks, world.now)
        world.slurm.head_knows |= isinstance(event, events.Preempted)
        if was_running and state.phase is not Phase.RUNNING:
            self.stopped_at[state.attempt_number] = world.now
            hang_promises.attempt_ends(world, state.attempt_number, state.incidents.all)
        if self.machine.has_news and not self.tick_is_due:
            self.tick_is_due = True
            world.after(0.02, self.handle, events.Tick())

    def _end_preparing(self):
        self.is_preparing = False
        self.handle(events.RestartPrepared())

    def obey_ctl(self, request):
        if not self.running or self.host.defer(self.obey_ctl, request):
            return
        self.world.log(self, "hears", request)
        if ctl_requests.refusal(request, self.phase, self.machine.is_paused):
            assert request.verb is not Verb.STOP, "a stop is refused"
            return
        if request.verb is Verb.RESTART:
            self.restarted_by_ctl = self.machine.state.attempt_number
        elif request.verb is Verb.STOP or request.number in self.world.stop_signals:
            self.host.note_stop()
        else:
            self.world.note_signal(request.number)
        if event := ctl_requests.event_for(request, self.host.name):
            self.handle(event)

    def perform(self, instruction):
        world, state = self.world, self.machine.state
        match instruction:
            case do.SendDirective(node_id, directive):
                host = world.hosts[node_id]
                world.send(self.host, host, host.handle, directive)
            case do.Say():
                self.notices.append(str(instruction))
            case do.LendPort():
                assert not self.is_preparing, "an attempt starts beside --before-restart"
                promises.has_time_for_attempt(world)
                (recovery_promises if world.recovers else promises).attempt_starts(world)
                fencing_promises.attempt_starts(world)
                slurm.attempt_starts(world)
                self.checks |= {state.attempt_number} if state.checking else set()
            case do.AskSlurm():
                world.slurm.answer()
            case do.LookForCheckpoints():
                world.after(world.moment(), self.handle, world.checkpoints.look())
            case do.PrepareRestart():
                self.is_preparing = True
                world.after(world.moment(), self._end_preparing)
            case do.AddToHistory(entry):
                self.history.append(entry)
            case do.SettleRequeue(verdict):
                self.allocation.settle(verdict)
            case do.WriteReport(verdict):
                self.verdict, self.concluded_at = verdict, world.now
                promises.head_concludes(world, verdict)
                if state.terms.writes_report:
                    world.after(0.1, self.handle, events.ReportWritten())
            case do.Exit(verdict):
                self.exited = True
                if self.host.machine is None:
                    self.host.verdict = verdict
                world.head_is_gone()

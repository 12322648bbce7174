"""One simulated machine: a real `Node`, with made-up ranks and a made-up guard."""

from safelaunch_agent.model import events, signals
from safelaunch_agent.model import instructions as do
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.lease import GuardsLease
from safelaunch_agent.model.messages import AgentKilled, Directive
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.timeouts import IMPATIENT_SILENCE
from safelaunch_agent.node.node import Node
from safelaunch_agent.process.guard_process import LOOK_INTERVAL
from simulation import fencing_promises, promises, slurm
from simulation.head import Store
from simulation.rank import Rank
from simulation.training import Training, TrainingRank


class Host:
    def __init__(self, world, info, born):
        self.world, self.info, self.name, self.born = world, info, info.host, born
        self._asleep = born - world.random.random() * 1000  # no two clocks agree
        self._pauses, self._paused_at, self._deferred = 0, None, []
        head = "node0" if world.hosts else None
        self.machine = None  # if the head runs alone here
        if head or not world.recovers:
            now = born - self._asleep
            self.machine = Node(info, head, world.timeouts, world.stop_signals, now, world.recovers)
        self.ranks, self.placements = [], {}
        self.has_descendants = self.killed = False
        self.guard_was_heard = False
        self.verdict = None
        self.is_unfit = self.is_flaky = False
        self.store = None
        self.signalled = self.signalled_in_time = False  # somebody has really told it to stop
        self.has_seen_stop = False  # by the agent's own judgement
        self.out_of_touch = False  # for long enough that either side may give the other up
        self.missed_verdict = False
        self.newest_serial = 0  # of those that the head has heard
        self._last_contact = {True: born, False: born}  # by whether the head was the receiver
        self._sweep = None
        self._lease = GuardsLease()

    @property
    def running(self):
        return not (self.killed or self.verdict)

    @property
    def paused(self):
        return self._paused_at is not None

    @property
    def live_ranks(self):
        return [rank for rank in self.ranks if rank.alive]

    @property
    def runs_script(self):
        return bool(self.live_ranks or self.has_descendants) and not self.ranks[0].checking

    def clock(self):
        return self.world.now - self._asleep

    def defer(self, action, event):
        if self.paused:
            self._deferred.append((action, event))
        return self.paused

    def pause(self):
        self._pauses += 1
        if not self.paused:
            self._paused_at = self.world.now

    def _guard_looks(self, ranks):
        if ranks is not self.ranks or not self.has_descendants:
            return
        left = self._lease.end - self.world.time_awake
        if left <= 0 and self.world.suspended_at is None:
            if self.live_ranks:
                frozen = Incident(Cause.NODE_LOST, self.name, "the agent stood still for too long")
                self.world.after(0, self.handle, events.Fault(frozen))
            for rank in self.live_ranks:
                fencing_promises.rank_is_killed(rank)
                rank.vanish()
                rank.failed = True
                self.world.after(0, self.handle, events.RankExited(rank.local_rank, -9))
            self.has_descendants = False
        wait = min(max(left, LOOK_INTERVAL), self.world.timeouts.heartbeat)
        self.world.after(wait, self._guard_looks, ranks)

    def resume(self):
        self._pauses -= 1
        if not self._pauses:
            self._asleep += self.world.now - self._paused_at
            self._paused_at, deferred, self._deferred = None, self._deferred, []
            for action, event in deferred:
                action(event)

    def note_contact(self, upward):
        self.is_out_of_touch()
        self._last_contact[upward] = self.world.now

    def is_out_of_touch(self):
        silence = self.world.now - min(self._last_contact.values())
        self.out_of_touch |= silence > IMPATIENT_SILENCE and self is not self.world.head.host
        return self.out_of_touch

    def note_loss(self, message):
        self.missed_verdict |= getattr(message, "verdict", None) is not None

    def signal(self, event):
        if self.killed or self.world.now < self.born or self.defer(self.signal, event):
            return
        if event.number in self.world.stop_signals:
            self.note_stop()
        elif self.running:
            self.world.note_signal(event.number)
        self.handle(event)

    def note_stop(self):
        self.signalled = True
        self.signalled_in_time |= self.world.head.phase is Phase.RUNNING

    def handle(self, event):
        if self.world.now < self.born or self.defer(self.handle, event):
            return
        if isinstance(event, events.Signalled):  # even after its verdict
            self.has_seen_stop |= signals.stops_job(event, self.world.stop_signals)
            if self.machine is None:
                self.world.head.handle(event)
        if not (self.running and self.machine):
            return
        self.world.log(self, "hears", event)
        if isinstance(event, Directive):
            self.note_contact(upward=False)
        for instruction in self.machine.handle([event], self.clock()):
            self.world.log(self, "does", instruction)
            self.perform(instruction)

    def perform(self, instruction):
        world, head = self.world, self.world.head
        match instruction:
            case do.SendStatus(status):
                world.send(self, head.host, head.handle, status)
            case do.OpenStore():
                self.store = Store(self)
                if self.name in head.machine.state.roster.members:
                    head.store = self.store
            case do.CloseStore() | do.KillStore():
                if self.store is head.store:
                    is_killed = isinstance(instruction, do.KillStore)
                    (promises.store_is_killed if is_killed else promises.store_closes)(world)
                world.after(world.moment(), self.store.end)
            case do.RenewLease(clock, confirmed, length):
                self._lease.renew(clock, confirmed, length, world.time_awake)
            case do.CheckSpare() if self.is_unfit:
                unfit = Incident(Cause.NODE_BROKEN, self.name, "a GPU is lost")
                world.after(0, self.handle, events.Fault(unfit))
            case do.StartRanks(placement):
                promises.ranks_start(self, placement)
                self._start_ranks(placement)
                fencing_promises.ranks_have_started(self, placement)
            case do.SignalRank(local_rank, number, only_if_caught):
                self.ranks[local_rank].signal(number, only_if_caught)
            case do.NotifyRank(local_rank, number):
                self.ranks[local_rank].notify(number)
            case do.WarnRank(local_rank, warning):
                self.ranks[local_rank].warn(warning)
            case do.LookForSave(local_rank, _, again):
                self.ranks[local_rank].look_for_save(again)
            case do.OrderRank(local_rank, order, call):
                self.ranks[local_rank].obey(order, call)
            case do.Inspect(local_rank):
                self.ranks[local_rank].inspect()
            case do.MeasureWork(local_ranks):
                for local_rank in local_ranks:
                    self.ranks[local_rank].measure_work()
            case do.TakeStacks(local_rank):
                self.ranks[local_rank].take_stacks()
            case do.Release(local_rank):
                self.ranks[local_rank].release()
            case do.Sweep():
                self._sweep = instruction
                world.after(world.moment(), self._finish_sweep, instruction)
            case do.Exit(verdict):
                self.verdict = verdict
                promises.node_concludes(self, verdict)
                world.slurm.note_agents_end(0)
                if world.etcd:
                    world.etcd.node_concludes(self)
                if self is not head.host:
                    self._lose_store()
                    world.after(
                        world.slowest,
                        world.send,
                        self,
                        head.host,
                        head.handle,
                        events.HungUp(self.name),
                    )

    def _start_ranks(self, placement):
        world, numbers = self.world, range(self.info.ranks)
        if world.trains and not placement.checking:
            if placement.attempt not in world.trainings:
                world.trainings[placement.attempt] = Training(world, placement.world_size)
            training = world.trainings[placement.attempt]
            self.ranks = [TrainingRank(self, n, placement, training) for n in numbers]
        else:
            self.ranks = [Rank(self, n, placement) for n in numbers]
        self.placements[placement.attempt] = placement, self.ranks
        self.has_descendants = True
        for rank in self.ranks:
            rank.start()
        self._guard_looks(self.ranks)

    def _finish_sweep(self, sweep):
        if sweep is self._sweep:
            self.has_descendants = False
            self.handle(events.Swept())

    def kill(self, with_guard):
        """A guard that survives ends the ranks, and tells the head before and after."""
        world, head = self.world, self.world.head
        if (
            self.killed
            or world.now < self.born
            or not (self.running or (self is head.host and head.running))
        ):
            return
        self.killed = True
        world.slurm.note_agents_end(slurm.KILLED)
        for rank in self.live_ranks:
            rank.dying = True
        world.after(
            0 if with_guard else 0.2 if self._lease.applies else 1, self._end_ranks, with_guard
        )
        self._lose_store()
        if self is head.host:
            world.head_is_gone()
            return
        world.send(self, head.host, head.handle, events.HungUp(self.name))
        refusal = events.HungUp(self.name, refused=True)
        world.after(world.slowest, world.send, self, head.host, head.handle, refusal)
        if not with_guard:
            world.send(self, head.host, head.handle, AgentKilled(self.name, clear=False))

    def _lose_store(self):
        """SLURM ends all that an agent leaves."""
        if self.store:
            self.store.is_open = False

    def _end_ranks(self, with_guard):
        for rank in self.ranks:
            rank.vanish()
        self.has_descendants, head = False, self.world.head
        if not with_guard and self is not head.host:
            self.world.send(self, head.host, head.handle, AgentKilled(self.name, clear=True))

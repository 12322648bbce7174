"""What a beat says of the rank's progress. It is cheap, and never calls the GPU's driver."""

import contextlib
import ctypes
import time
from collections.abc import Hashable, Iterator

from safelaunch_agent.model.rank_messages import RankConfig
from safelaunch_agent.rank import background, gaps, torch_private
from safelaunch_agent.rank.evidence import positions
from safelaunch_agent.rank.evidence.positions import Position
from safelaunch_agent.rank.groups.default_group import Groups
from safelaunch_agent.rank.torch_private import Group, Status

SEMAPHORE_SIZE = 64
SPINNING_SHARE = 0.03  # of a core; a spinning wait gets little of a crowded one


class Motion:
    """Tells a main thread that stands in one native call from one that keeps coming back to it.

    Stacks cannot: a loop of graph replays is found in `synchronize()` at every look. So the
    interpreter is asked to post a semaphore from the main thread, which it does at its next
    bytecode. No Python code of ours runs there, so neither a profiler nor a trace function sees it.
    """

    def __init__(self, settling_time: float) -> None:
        self._settling_time = settling_time
        self._libc = ctypes.PyDLL(None)
        self._libc.malloc.restype = ctypes.c_void_p
        # Never freed: the last request may be carried out while the interpreter finalises.
        self._semaphore = ctypes.c_void_p(self._libc.malloc(SEMAPHORE_SIZE))
        self._libc.sem_init(self._semaphore, 0, 1)
        self._cpu_clock = time.pthread_getcpuclockid(background.main_ident)
        self._asked = True
        self._moved_at = self._cpu_then = 0.0
        self.stands_still = self.spins = False

    def poll(self) -> bool:
        """Whether the main thread has run any Python since the last call."""
        now, cpu = time.monotonic(), time.clock_gettime(self._cpu_clock)
        moved = not self._asked or self._libc.sem_trywait(self._semaphore) == 0
        if moved:
            self._asked = self._libc.Py_AddPendingCall(self._libc.sem_post, self._semaphore) == 0
            self._moved_at, self._cpu_then = now, cpu
        rest = now - self._moved_at
        self.stands_still = rest >= self._settling_time
        self.spins = self.stands_still and cpu - self._cpu_then > SPINNING_SHARE * rest
        return moved


class Meter:
    def __init__(self, config: RankConfig, groups: Groups) -> None:
        self._groups = groups
        self._world_size = config.world_size
        self._settling_time = config.beat_interval / 4
        self._motion: Motion | None = None  # only a rank that uses a GPU needs it
        self._gloo_status: Status = ()
        self._gloo_started = self._gloo_started_at_rest = 0
        self._nccl_status: Status | None = None  # None while the count of collectives moves
        self._nccl_started = self._nccl_steps = 0
        self._sees_every_step = True
        self._has_nccl = self._waited_for_gpu = False
        self._changed_at = 0.0
        self.broken = False  # torch's private parts are not as we know them
        self.gpu_waits_ended = 0
        self.waiting = self.has_subgroups = False

    @property
    def counts(self) -> Hashable:
        """While they stay the same, so do the recorder's entries."""
        gloo = self._gloo_started, self._gloo_status
        return self._groups.created_ns, gloo, self._nccl_steps, self._nccl_status

    @property
    def rested(self) -> bool:
        return time.monotonic() - self._changed_at >= self._settling_time

    @property
    def started(self) -> int:
        return self._gloo_started + self._nccl_started

    @property
    def progress(self) -> int:
        completed = sum(max(completed, 0) for _, completed in self._gloo_status)
        gloo = completed, self._gloo_started_at_rest
        nccl = self._nccl_steps, self._groups.graphs.replays_with_collectives
        return hash((gloo, nccl, self._groups.own_rank is None))

    @property
    def gloo_is_pending(self) -> bool:
        return any(enqueued > completed for enqueued, completed in self._gloo_status)

    @property
    def main_stands_still(self) -> bool:
        return self._motion is None or self._motion.stands_still

    @property
    def main_spins(self) -> bool:
        return self._motion is not None and self._motion.spins

    def measure(self) -> None:
        """Where the main thread stands matters only while the counts rest."""
        on_gpu = torch_private.cuda_is_in_use()
        if on_gpu and not self._motion:
            self._motion = Motion(self._settling_time)
        moved = self._motion is not None and self._motion.poll()
        before = self.progress
        if self._groups.lock.acquire(blocking=False):  # a destroy may hold it for long
            try:
                self.count()
            finally:
                self._groups.lock.release()
        may_wait = (on_gpu or self._groups.ever_tried) and self.progress == before
        main = positions.of_main() if may_wait else None

        waits_for_gpu = bool(on_gpu and main and main.waits_for_gpu)
        if moved and (waits_for_gpu or self._waited_for_gpu):
            self.gpu_waits_ended += 1
            self._nccl_steps += not self._sees_every_step
        self._waited_for_gpu = waits_for_gpu
        if moved and main and main.communicates and self._has_nccl:  # it has entered a call
            self._nccl_steps, self._nccl_status = self._nccl_steps + 1, None
            self._changed_at = time.monotonic()
        self.waiting = waits_for_gpu or self._seems_to_wait(main)

    def _seems_to_wait(self, main: Position | None) -> bool:
        # NCCL's two numbers mix sends with collectives, so this is a hint, and no more.
        pending = self.gloo_is_pending or any(a != b for a, b in self._nccl_status or ())
        completed = any(each > 0 for _, each in (*self._gloo_status, *(self._nccl_status or ())))
        unrecorded = bool(main and main.in_torch and self.started and not completed)
        seen = bool(main and (main.init_frame or main.c10d_call or main.calls_wait))
        return pending or seen or unrecorded or self.main_spins

    def count(self) -> list[Group]:
        """The caller holds the groups' lock."""
        before, groups = self.counts, []
        with self.shielded():
            if self._groups.own_rank is not None and not self.broken:
                groups = torch_private.list_groups()
            self._count_gloo([each for each in groups if each.backend == "gloo"])
            self._count_nccl([each for each in groups if each.on_device])
        self.has_subgroups = any(1 < len(each.members) < self._world_size for each in groups)
        if self.counts != before:
            self._changed_at = time.monotonic()
        return groups

    def _count_gloo(self, groups: list[Group]) -> None:
        self._gloo_started = sum(each.operations for each in groups)
        self._gloo_status = torch_private.read_status(groups)
        # Its sends and receives show only as they start. The hook's status may seem pending for
        # good, so a new wait would seem as old as that.
        if not self.gloo_is_pending or torch_private.hook_records_gloo():
            self._gloo_started_at_rest = self._gloo_started

    def _count_nccl(self, groups: list[Group]) -> None:
        """Only the status shows sends. But torch reads it with no lock, so a new group may race."""
        started = sum(each.operations for each in groups)
        self._has_nccl = bool(groups)
        recorded = all(each.backend == "nccl" for each in groups)
        self._sees_every_step = not groups or (
            recorded
            and torch_private.keeps_records(groups)
            and not self._groups.graphs.captured_groups
        )
        if started != self._nccl_started:
            self._nccl_started, self._nccl_status = started, None
            self._nccl_steps += 1
        elif not self._groups.creating:
            status = torch_private.read_status(groups)
            self._nccl_steps += self._nccl_status not in (None, status)
            self._nccl_status = status

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """The script must not suffer for what torch has changed. Stacks are evidence still."""
        try:
            yield
        except Exception as error:
            if not self.broken:
                gaps.note_error(error, torch_private.SEE_COLLECTIVES)
            self.broken, self._sees_every_step = True, False

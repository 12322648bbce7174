"""Reads NCCL's flight recorder, which may query the GPU, without disturbing the job."""

import ctypes
import threading
import time
from collections.abc import Callable, Hashable, Sequence

from msgspec import Struct

from safelaunch_agent.model.timeouts import TIME_FOR_GPU
from safelaunch_agent.model.waits import RecorderProblem
from safelaunch_agent.rank import background, torch_private
from safelaunch_agent.rank.evidence import gpu_marks
from safelaunch_agent.rank.evidence.group_waits import pending_on_device
from safelaunch_agent.rank.evidence.recorded_origins import RecordedOrigins
from safelaunch_agent.rank.groups.default_group import Groups
from safelaunch_agent.rank.torch_private import Group, Record

REFRESH_AFTER = 2.0
STALE_AFTER = 5.0
RELAXED_CAPTURE_MODE = 2
NO_TIMING = 2
PROMPT = 0.05
QUERIES = 3  # one slow answer may be the scheduler's doing


class Reading(Struct, frozen=True):
    records: tuple[Record, ...] = ()
    problem: RecorderProblem | None = None
    counts: Hashable = None  # the rank's, at the time
    time: float = 0.0


class NcclRecorder:
    """The driver may block for as long as the job hangs, so it is called on a thread of its own."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._latest = Reading()
        self._origins = RecordedOrigins("nccl")
        self._wanted: Hashable = None
        self._times_wanted_by: Callable[[Sequence[Record]], None] | None = None
        self._asked, self._answered = threading.Event(), threading.Event()
        self._started = self._dump_queries_gpu = False

    def read(self, groups: Sequence[Group], counts: Hashable, refresh: bool) -> Reading:
        """A reading holds until `counts` change. With `refresh`, one that shows a wait ages."""
        if problem := torch_private.nccl_recorder_problem(groups):
            return Reading(problem=problem)
        self._dump_queries_gpu = torch_private.recorder_queries_gpu(groups)
        if not self._holds(counts, REFRESH_AFTER if refresh else float("inf")):
            self._ask(counts)
            if not self._holds(counts, STALE_AFTER):
                return Reading(problem=self._latest.problem or RecorderProblem.TOO_SLOW)
        return self._latest

    def read_times(self, deliver: Callable[[Sequence[Record]], None]) -> None:
        """Returns at once. Unless a stall is being looked into, `deliver` is called soon."""
        if not torch_private.times_collectives():
            deliver(())
        elif not self._asked.is_set():
            self._times_wanted_by = deliver
            self._wake()

    @property
    def lags(self) -> bool:
        """Whether a record may show as pending for a moment after its end."""
        return not self._dump_queries_gpu

    def await_answer(self, seconds: float) -> None:
        self._answered.wait(seconds)

    def _holds(self, counts: Hashable, longest: float) -> bool:
        latest = self._latest
        final = all(record.done for record in latest.records)
        young = time.monotonic() - latest.time < longest
        return latest.counts == counts and not latest.problem and (final or young)

    def _ask(self, counts: Hashable) -> None:
        self._wanted = counts
        if not self._asked.is_set():
            self._wake()
            self._answered.wait(TIME_FOR_GPU)

    def _wake(self) -> None:
        if not self._started:
            background.start_thread(self._serve)
            self._started = True
        self._answered.clear()
        self._asked.set()

    def _serve(self) -> None:
        while self._asked.wait():
            deliver, self._times_wanted_by = self._times_wanted_by, None
            try:
                if deliver:
                    deliver(self._take_times())
                else:
                    self._latest = self._take(self._wanted)
            except Exception:  # such as the GPU's own, which is torch's to report
                self._latest = Reading(problem=RecorderProblem.RAISES)
            self._asked.clear()
            self._answered.set()

    def _take_times(self) -> Sequence[Record]:
        with self._groups.lock:
            has_groups = self._groups.own_rank is not None and not self._groups.creating
            on_nccl = [g for g in torch_private.list_groups() if g.on_device] if has_groups else []
        if not on_nccl or torch_private.nccl_recorder_problem(on_nccl):
            return ()
        self._dump_queries_gpu = torch_private.recorder_queries_gpu(on_nccl)
        return self._take(None, only_times=True).records

    def _take(self, counts: Hashable, only_times: bool = False) -> Reading:
        groups = self._groups
        if self._dump_queries_gpu or (gpu_marks.are_in_use() and not only_times):
            if not (torch_private.cuda_is_in_use() and _join_a_context()):
                return Reading(counts=counts)
            if not _driver_answers_promptly():
                return Reading(problem=RecorderProblem.TOO_SLOW)
        with groups.lock:
            in_the_making = self._dump_queries_gpu and (groups.creating or groups.graphs.capturing)
            if groups.own_rank is None or in_the_making:
                return Reading(problem=RecorderProblem.IN_THE_MAKING)
            records = torch_private.recorder_entries("nccl", groups.created_ns)
            if only_times:
                return Reading(tuple(records))
            self._origins.learn(_oldest_pending(records, groups.graphs.last_capture_ns))
        whole = tuple(gpu_marks.add_to(self._origins.add_to(each)) for each in records)
        return Reading(whole, counts=counts, time=time.monotonic())


def _oldest_pending(records: Sequence[Record], since_ns: int) -> list[Record]:
    """One collective of each group."""
    oldest = []
    for name in {each.group_name for each in records}:
        pending = pending_on_device([each for each in records if each.group_name == name], since_ns)
        oldest += [each for each in pending if not each.point_to_point][:1]
    return oldest


def _join_a_context() -> bool:
    """False if there is none. Left alone, a thread's first call would make one on GPU 0.

    ctypes releases the GIL, so a busy driver holds only us up.
    """
    driver, runtime = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    runtime.cudaGetDeviceCount(ctypes.byref(count))
    for device in range(count.value):
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        if active.value and runtime.cudaSetDevice(device) == 0:
            # In the default mode, our queries would spoil another thread's graph capture.
            mode = ctypes.c_int(RELAXED_CAPTURE_MODE)
            return bool(runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0)
    return False


def _driver_answers_promptly() -> bool:
    """Tries what torch's dump will do with the GIL held: to query an event."""
    runtime, event = ctypes.CDLL(None), ctypes.c_void_p()
    if runtime.cudaEventCreateWithFlags(ctypes.byref(event), NO_TIMING):
        return False
    try:
        for _ in range(QUERIES):
            began = time.monotonic()
            runtime.cudaEventQuery(event)
            if time.monotonic() - began < PROMPT:
                return True
        return False
    finally:
        runtime.cudaEventDestroy(event)

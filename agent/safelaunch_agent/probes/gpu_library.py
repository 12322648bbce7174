"""What the GPU watcher needs of a maker's library. Any of these calls may block for ever."""

from collections.abc import Sequence
from typing import Protocol

import psutil

from safelaunch_agent.model.gpus import Gpu, GpuUser


class Device(Protocol):
    identity: Gpu  # as far as it is known
    is_ours: bool  # else a cgroup keeps it for another job
    place: int | None  # the runtime numbers the GPUs in this order; None if unknown

    def identify(self) -> None:
        """Also begins to listen for its events."""

    def look(self) -> Gpu: ...

    def measure_load(self) -> tuple[float, float] | None:
        """The share of time since the last call in which it was busy, and its clock in MHz."""

    def with_events(self, gpu: Gpu) -> Gpu:
        """Adds those that have been collected. This one never blocks."""


class Library(Protocol):
    @property
    def devices(self) -> Sequence[Device]: ...

    def collect_events(self) -> None:
        """Takes those that are waiting."""


def user(pid: int, memory: int) -> GpuUser:
    try:
        return GpuUser(pid, memory, ascii(psutil.Process(pid).name())[1:-1])
    except psutil.Error:
        return GpuUser(pid, memory)

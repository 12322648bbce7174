"""The helper that asks the GPUs. It is sent how long each may take, and answers with all.

It gives them in the order in which the runtime numbers them.
"""

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from safelaunch_agent.model.gpus import Gpu, GpuLoad
from safelaunch_agent.model.timeouts import IDLE_POLL
from safelaunch_agent.probes.gpu_library import Device, Library
from safelaunch_agent.system import helpers


class WatchedGpu:
    """It has a thread of its own, so that one which hangs keeps no other from answering."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._answer: Gpu | None = None
        self._busy = _start(device.identify)
        self._load = GpuLoad()
        _start(self._keep_measuring, self._busy)

    def begin_look(self) -> None:
        self._answer = None
        self._busy = _start(self._look, self._busy)

    def end_look(self, deadline: float) -> Gpu:
        self._busy.join(max(deadline - time.monotonic(), 0))
        silent = self._busy.is_alive()
        gpu = self._answer or replace(self.device.identity, silent=silent)
        return self.device.with_events(replace(gpu, load=self._load))

    def _keep_measuring(self, identifying: threading.Thread) -> None:
        identifying.join()
        while self.device.is_ours:
            time.sleep(IDLE_POLL)
            if reading := self.device.measure_load():
                load, (busy, clock) = self._load, reading
                self._load = GpuLoad(load.readings + 1, load.busy + busy, load.clock + clock)

    def _look(self, earlier: threading.Thread) -> None:
        earlier.join()
        self._answer = self.device.look()


def _start(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _keep_collecting(library: Library) -> None:
    while True:  # the driver keeps only a few
        library.collect_events()
        time.sleep(IDLE_POLL)


def _open(is_rocm: bool) -> Library:
    if is_rocm:
        from safelaunch_agent.probes.gpus_amd import AmdSmi

        return AmdSmi()
    from safelaunch_agent.probes.gpus_nvidia import Nvml

    return Nvml()


def main() -> None:
    is_rocm, link = helpers.connect(bool, float, die_with_parent=True)
    library = _open(is_rocm)
    watched = [WatchedGpu(device) for device in library.devices]
    _start(_keep_collecting, library)
    while True:
        patience = link.receive()
        deadline = time.monotonic() + patience
        for each in watched:
            each.begin_look()
        _start(library.collect_events).join(patience / 2)
        answers = [(each.end_look(deadline), each.device) for each in watched]
        ours = [(gpu, device.place) for gpu, device in answers if device.is_ours]
        if all(place is not None for _, place in ours):
            ours.sort(key=lambda pair: pair[1] or 0)
        link.send([gpu for gpu, _ in ours])

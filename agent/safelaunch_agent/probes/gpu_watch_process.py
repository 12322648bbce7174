"""The helper that asks NVML. It is sent how long each GPU may take, and answers with all."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
import pynvml
from msgspec.structs import replace

from safelaunch_agent.model.gpus import Gpu, GpuUser
from safelaunch_agent.system import helpers

RECOVERY_ACTION = 230  # the field's number, which older bindings lack
RESETS = (1, 2, 4, 6, 7)  # those of its values that ask for a reset or a reboot
SLOWDOWNS = {0x08: "its hardware", 0x20: "heat", 0x40: "heat", 0x80: "its power supply"}
EVENT_POLL = 1.0
MOST_XIDS = 8


class WatchedGpu:
    def __init__(self, index: int, events: Any) -> None:
        self._identity = Gpu(index)
        self.handle: Any = None
        self.xids: dict[int, None] = {}
        self.is_ours = True
        self._errors: set[int] = set()
        self._answer = self._identity
        self._busy = _start(self._identify, events)

    def _identify(self, events: Any) -> None:
        index = self._identity.index
        try:
            self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:
            self.is_ours = (
                error.value != pynvml.NVML_ERROR_NO_PERMISSION
            )  # another job's, by cgroup
            return
        place, uuid = self._ask(pynvml.nvmlDeviceGetPciInfo), self._ask(pynvml.nvmlDeviceGetUUID)
        self._identity = Gpu(index, place.busId[-12:] if place else "", uuid or "")
        self._ask(pynvml.nvmlDeviceRegisterEvents, pynvml.nvmlEventTypeXidCriticalError, events)

    def begin_look(self) -> None:
        self._answer = self._identity
        self._busy = _start(self._look, self._busy)

    def end_look(self, deadline: float) -> Gpu:
        self._busy.join(max(deadline - time.monotonic(), 0))
        gpu = replace(self._identity, silent=True) if self._busy.is_alive() else self._answer
        return replace(gpu, xids=tuple(self.xids)[:MOST_XIDS])

    def _look(self, earlier: threading.Thread) -> None:
        earlier.join()
        if self.handle is None:
            self._answer = replace(self._identity, lost=True)
            return
        fields = self._ask(pynvml.nvmlDeviceGetFieldValues, [RECOVERY_ACTION]) or ()
        wants_reset = any(not each.nvmlReturn and each.value.uiVal in RESETS for each in fields)
        *_, remap_pending, remap_failed = self._ask(pynvml.nvmlDeviceGetRemappedRows) or (0, 0)
        uncorrected = self._ask(
            pynvml.nvmlDeviceGetTotalEccErrors,
            pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            pynvml.NVML_VOLATILE_ECC,
        )
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        users = self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()
        refuses = pynvml.NVML_ERROR_RESET_REQUIRED in self._errors
        self._answer = replace(
            self._identity,
            lost=pynvml.NVML_ERROR_GPU_IS_LOST in self._errors,
            needs_reset=wants_reset or bool(remap_pending) or refuses,
            remap_failed=bool(remap_failed),
            uncorrected_errors=uncorrected or 0,
            slowdowns=tuple({why: None for bit, why in SLOWDOWNS.items() if reasons & bit}),
            users=tuple(GpuUser(u.pid, u.usedGpuMemory or 0, _name_of(u.pid)) for u in users),
        )

    def _ask(self, question: Callable[..., Any], *arguments: object) -> Any:
        """None if it fails. No GPU supports every question."""
        try:
            return question(self.handle, *arguments)
        except pynvml.NVMLError as error:
            self._errors.add(error.value)
            return None


def _name_of(pid: int) -> str:
    try:
        return ascii(psutil.Process(pid).name())[1:-1]
    except psutil.Error:
        return ""


def _start(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _collect_xids(events: Any, devices: list[WatchedGpu]) -> None:
    """Takes those that are waiting."""
    with contextlib.suppress(pynvml.NVMLError):
        while event := pynvml.nvmlEventSetWait(events, 0):
            for device in devices:
                if device.handle and bytes(device.handle) == bytes(event.device):
                    device.xids[event.eventData] = None


def _keep_collecting(events: Any, devices: list[WatchedGpu]) -> None:
    while True:  # the driver keeps only a few
        _collect_xids(events, devices)
        time.sleep(EVENT_POLL)


def main() -> None:
    _, link = helpers.connect(type(None), float, die_with_parent=True)
    pynvml.nvmlInit()
    events = None
    with contextlib.suppress(pynvml.NVMLError):
        events = pynvml.nvmlEventSetCreate()
    devices = [WatchedGpu(index, events) for index in range(pynvml.nvmlDeviceGetCount())]
    _start(_keep_collecting, events, devices)
    while True:
        patience = link.receive()
        deadline = time.monotonic() + patience
        for device in devices:
            device.begin_look()
        _start(_collect_xids, events, devices).join(patience / 2)
        gpus = [device.end_look(deadline) for device in devices]
        ours = [gpu for gpu, device in zip(gpus, devices, strict=True) if device.is_ours]
        link.send(ours)

"""NVIDIA's GPUs, through NVML. See `gpu_library.py`."""

import contextlib
from collections.abc import Callable
from typing import Any

import pynvml
from msgspec.structs import replace

from safelaunch_agent.model.gpus import Gpu
from safelaunch_agent.probes.gpu_library import user

RECOVERY_ACTION = 230  # the field's number, which older bindings lack
RESETS = (1, 2, 4, 6, 7)  # those of its values that ask for a reset or a reboot
SLOWDOWNS = {0x08: "its hardware", 0x20: "heat", 0x40: "heat", 0x80: "its power supply"}
MOST_XIDS = 8


class NvidiaDevice:
    def __init__(self, index: int, events: Any) -> None:
        self.identity = Gpu(index)
        self.is_ours = True
        self.place: int | None = index
        self.handle: Any = None
        self.xids: dict[int, None] = {}
        self._events = events
        self._errors: set[int] = set()
        self._last_sample = 0  # its time

    def identify(self) -> None:
        index = self.identity.index
        try:
            self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:
            self.is_ours = error.value != pynvml.NVML_ERROR_NO_PERMISSION
            return
        place, uuid = self._ask(pynvml.nvmlDeviceGetPciInfo), self._ask(pynvml.nvmlDeviceGetUUID)
        self.identity = Gpu(index, place.busId[-12:] if place else "", uuid or "")
        xids = pynvml.nvmlEventTypeXidCriticalError
        self._ask(pynvml.nvmlDeviceRegisterEvents, xids, self._events)

    def look(self) -> Gpu:
        if self.handle is None:
            return replace(self.identity, lost=True)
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
        return replace(
            self.identity,
            lost=pynvml.NVML_ERROR_GPU_IS_LOST in self._errors,
            needs_reset=wants_reset or pynvml.NVML_ERROR_RESET_REQUIRED in self._errors,
            remap_failed=bool(remap_failed),
            remap_pending=bool(remap_pending),
            uncorrected_errors=uncorrected or 0,
            slowdowns=tuple({why: None for bit, why in SLOWDOWNS.items() if reasons & bit}),
            users=tuple(user(each.pid, each.usedGpuMemory or 0) for each in users),
        )

    def measure_load(self) -> tuple[float, float] | None:
        """The driver's own samples cover all of the time, where its rate covers the last moment."""
        kind, since = pynvml.NVML_GPU_UTILIZATION_SAMPLES, self._last_sample
        _, samples = (self.handle and self._ask(pynvml.nvmlDeviceGetSamples, kind, since)) or (
            0,
            (),
        )
        if not (samples := [each for each in samples if each.timeStamp > since]):
            return None
        self._last_sample = max(each.timeStamp for each in samples)
        busy = sum(each.sampleValue.uiVal for each in samples) / len(samples) / 100
        return busy, self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM) or 0

    def with_events(self, gpu: Gpu) -> Gpu:
        return replace(gpu, xids=tuple(self.xids)[:MOST_XIDS])

    def _ask(self, question: Callable[..., Any], *arguments: object) -> Any:
        """None if it fails. No GPU supports every question."""
        try:
            return question(self.handle, *arguments)
        except pynvml.NVMLError as error:
            self._errors.add(error.value)
            return None


class Nvml:
    def __init__(self) -> None:
        pynvml.nvmlInit()
        self._events = None
        with contextlib.suppress(pynvml.NVMLError):
            self._events = pynvml.nvmlEventSetCreate()
        count = pynvml.nvmlDeviceGetCount()
        self.devices = [NvidiaDevice(index, self._events) for index in range(count)]

    def collect_events(self) -> None:
        with contextlib.suppress(pynvml.NVMLError):
            while event := pynvml.nvmlEventSetWait(self._events, 0):
                for device in self.devices:
                    if device.handle and bytes(device.handle) == bytes(event.device):
                        device.xids[event.eventData] = None

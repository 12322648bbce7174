"""AMD's GPUs, through the `amdsmi` that comes with ROCm. See `gpu_library.py`.

The links' error status is not asked for, since reading it clears it for the site's monitor too.
"""

import contextlib
import os
import threading
from typing import Any

import amdsmi
from msgspec.structs import replace

from safelaunch_agent.model.gpus import Gpu
from safelaunch_agent.probes.gpu_library import user

PAGE_FAULT, HEAT, RESET = "VMFAULT", "THERMAL_THROTTLE", "GPU_PRE_RESET"


class AmdDevice:
    def __init__(self, index: int, handle: Any) -> None:
        self.identity = Gpu(index, is_amds=True)
        self.is_ours = True
        self.place: int | None = None
        self.handle = handle
        self.reader: Any = None
        self.events: set[str] = set()
        self._errors_before: int | None = None

    def identify(self) -> None:
        # amdsmi goes by the PCI bus, and ROCm by the driver's nodes. The orders often differ.
        node = (self._ask("amdsmi_get_gpu_kfd_info") or {}).get("node_id", "")
        self.place = node if isinstance(node, int) else None
        self.is_ours = self.place is not None or not hasattr(amdsmi, "amdsmi_get_gpu_kfd_info")
        uuid = (self._ask("amdsmi_get_gpu_enumeration_info") or {}).get("hip_uuid", "")
        bus_id = self._ask("amdsmi_get_gpu_device_bdf") or ""
        self.identity = replace(self.identity, bus_id=bus_id, uuid=uuid)
        self._errors_before = self._count_errors()
        kinds = [amdsmi.AmdSmiEvtNotificationType[each] for each in (PAGE_FAULT, HEAT, RESET)]
        self.reader = self._ask("AmdSmiEventReader", kinds)

    def look(self) -> Gpu:
        errors, before = self._count_errors() or 0, self._errors_before
        pages = self._ask("amdsmi_get_gpu_bad_page_info")
        retired = len(pages) if isinstance(pages, list) else 0  # older releases give a sentence
        limit = self._ask("amdsmi_get_gpu_bad_page_threshold")  # only root may ask
        links = (self._ask("amdsmi_get_gpu_xgmi_link_status") or {}).get("status", [])
        held = {
            each["pid"]: each["memory_usage"]["vram_mem"]
            for each in self._ask("amdsmi_get_gpu_process_list") or ()
            if isinstance(each, dict)
        }
        return replace(
            self.identity,
            remap_failed=bool(limit) and retired >= limit,
            uncorrected_errors=errors,
            new_errors=0 if before is None else max(errors - before, 0),
            retired_pages=retired,
            links_down=links.count("D"),
            # A monitor, this process included, has the GPU open too, but holds no memory.
            users=tuple(user(pid, memory) for pid, memory in held.items() if memory),
        )

    def measure_load(self) -> tuple[float, float] | None:
        busy = (self._ask("amdsmi_get_gpu_activity") or {}).get("gfx_activity")
        return (busy / 100, 0.0) if isinstance(busy, int) else None

    def with_events(self, gpu: Gpu) -> Gpu:
        return replace(
            gpu,
            page_fault=PAGE_FAULT in self.events,
            was_reset=RESET in self.events,
            slowdowns=("heat",) if HEAT in self.events else (),
        )

    def _count_errors(self) -> int | None:
        counts = self._ask("amdsmi_get_gpu_total_ecc_count")
        return counts["uncorrectable_count"] if counts else None

    def _ask(self, question: str, *arguments: object) -> Any:
        """None if it fails. No GPU supports every question, and no release has them all."""
        try:
            return getattr(amdsmi, question)(self.handle, *arguments)
        except (amdsmi.AmdSmiException, AttributeError):
            return None


class AmdSmi:
    def __init__(self) -> None:
        # Or older releases lock through /dev/shm, and would hold up the job's own calls.
        os.environ["RSMI_MUTEX_THREAD_ONLY"] = "1"
        amdsmi.amdsmi_init()
        handles = amdsmi.amdsmi_get_processor_handles()
        self.devices = [AmdDevice(index, handle) for index, handle in enumerate(handles)]
        self._reading = threading.Lock()

    def collect_events(self) -> None:
        """Any reader gives those of all GPUs."""
        reader = next((each.reader for each in self.devices if each.reader), None)
        with self._reading, contextlib.suppress(amdsmi.AmdSmiException):
            while reader and (events := reader.read(0)):
                for event in events:
                    handle = event["processor_handle"]  # in older releases, a plain number
                    for device in self.devices:
                        if device.handle.value == getattr(handle, "value", handle):
                            device.events.add(event["event"])

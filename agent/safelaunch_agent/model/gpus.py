"""What NVML or amdsmi says of a GPU."""

from msgspec import Struct


class GpuUser(Struct, frozen=True):
    pid: int
    memory: int = 0
    name: str = ""


class GpuLoad(Struct, frozen=True):
    """Sums since the attempt began, so that two looks give the means between them."""

    readings: int = 0
    busy: float = 0.0  # each reading's share of time in which a kernel ran
    clock: float = 0.0  # in MHz


class Gpu(Struct, frozen=True, omit_defaults=True):
    index: int  # as nvidia-smi or amd-smi numbers it
    bus_id: str = ""
    uuid: str = ""
    is_amds: bool = False
    lost: bool = False
    silent: bool = False  # a call has not returned
    needs_reset: bool = False
    remap_failed: bool = False  # its memory has run out of spare rows or pages
    remap_pending: bool = False  # until the next reset, the faulty page is merely kept out of use
    uncorrected_errors: int = 0  # since the driver was loaded
    retired_pages: int = 0
    links_down: int = 0
    slowdowns: tuple[str, ...] = ()
    # Since the attempt began. AMD has no Xids, and the three fields after them take their place.
    xids: tuple[int, ...] = ()
    new_errors: int = 0  # of the uncorrected ones
    page_fault: bool = False
    was_reset: bool = False
    load: GpuLoad = GpuLoad()
    users: tuple[GpuUser, ...] = ()
    ranks: tuple[int, ...] = ()

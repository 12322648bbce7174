"""What NVML says of a GPU."""

from msgspec import Struct


class GpuUser(Struct, frozen=True):
    pid: int
    memory: int = 0
    name: str = ""


class Gpu(Struct, frozen=True, omit_defaults=True):
    index: int  # as nvidia-smi numbers it
    bus_id: str = ""
    uuid: str = ""
    lost: bool = False
    silent: bool = False  # a call has not returned
    needs_reset: bool = False
    remap_failed: bool = False  # its memory has run out of spare rows
    uncorrected_errors: int = 0  # since the driver was loaded
    xids: tuple[int, ...] = ()  # since the attempt began
    slowdowns: tuple[str, ...] = ()
    users: tuple[GpuUser, ...] = ()
    ranks: tuple[int, ...] = ()

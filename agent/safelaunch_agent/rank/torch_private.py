"""Every use of torch's private parts, but for the hooks. What is missing gets a notice."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from safelaunch_agent.rank.hooks import C10D

_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_BUFFER_SIZE = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")  # the first one counts
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_TIMING = ("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING")
_ERROR_HANDLING = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING")
CLEAN_UP_ONLY = "2"

Status = tuple[tuple[int, int], ...]  # for each group, the last number enqueued and completed


@dataclass(frozen=True)
class Group:
    """One backend of one process group."""

    name: str
    backend: str
    members: tuple[int, ...]
    timeout: float | None
    operations: int  # on gloo this counts sends and receives too, so it is only an upper bound

    @property
    def on_device(self) -> bool:
        return self.backend != "gloo"


class Record(NamedTuple):
    """One entry of the flight recorder."""

    group_name: str
    sequence: int
    message_sequence: int  # sends and receives are numbered apart
    operation: str
    point_to_point: bool
    done: bool
    queued: bool  # it is known that the GPU has not come to it
    created_ns: int
    inputs: tuple[tuple[str, list[int]], ...]  # each tensor's type and shape
    timeout: float | None
    thread: str = ""  # the caller's ident, in decimal


@contextlib.contextmanager
def registry_preserved() -> Iterator[None]:
    """Put torch's table of groups back, so that `get_rank()` and its kin still answer."""
    world = sys.modules[C10D]._world
    default = world.default_pg
    names = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "tags_to_pg")
    tables = {name: dict(getattr(world, name)) for name in names if hasattr(world, name)}
    try:
        yield
    finally:
        world.default_pg = default
        for name, table in tables.items():
            getattr(world, name).update(table)


def destroy_waits() -> bool:
    """Until torch had an abort of its own, its destroy was one."""
    return hasattr(sys.modules[C10D], "_abort_process_group")


def withhold_nccl() -> list[Any]:
    """Makes the destroy that follows pass NCCL's backends over, and returns them."""
    withheld = {pg: each for pg, kind, each in _backends() if kind == "nccl" and destroy_waits()}
    for group in withheld:
        del sys.modules[C10D]._world.pg_names[group]
    return list(withheld.values())


def abort(backends: list[Any]) -> None:
    """As one NCCL call, or freeing one communicator would wait for the next one's kernel."""
    if backends:
        backends[0]._group_start()
        for backend in reversed(backends):
            backend.abort()
        backends[0]._group_end()


def shut_down(backends: list[Any]) -> None:
    for backend in reversed(backends):
        (getattr(backend, "shutdown", None) or backend._shutdown)()


def _backends() -> Iterator[tuple[Any, str, Any]]:
    """Each group's, by kind. That of a GPU may be one that we do not know."""
    for group in list(sys.modules[C10D]._world.pg_names):
        kinds = {}
        for device in group._device_types:
            backend = group._get_backend(device)
            kind = backend.name().lower()
            if kind in _DUMPS or (device.type != "cpu" and not kind.startswith("fake")):
                kinds[kind] = backend
        yield from ((group, kind, backend) for kind, backend in kinds.items())


def list_groups() -> list[Group]:
    world, groups = sys.modules[C10D]._world, []
    for group, kind, backend in _backends():
        timeout = getattr(getattr(backend, "options", None), "_timeout", None)
        seconds = timeout.total_seconds() if timeout else None
        members, count = tuple(world.pg_group_ranks.get(group, ())), 0
        if kind in _DUMPS:
            count = backend._get_sequence_number_for_group()
        groups.append(Group(world.pg_names[group], kind, members, seconds, count))
    return groups


def name_of(group: Any) -> str | None:
    """None stands for the default group, as in torch's own functions."""
    world = sys.modules[C10D]._world
    name: str | None = world.pg_names.get(world.default_pg if group is None else group)
    return name


def cuda_is_in_use() -> bool:
    return getattr(sys.modules.get("torch.cuda"), "_initialized", False) is True


def turn_recorder_on() -> None:
    """torch reads the size when it first makes a group. Up to 2.10 the default is 0."""
    version = sys.modules["torch"].__version__
    if version < "2.11.0a0" and not any(name in os.environ for name in _BUFFER_SIZE):
        os.environ[_BUFFER_SIZE[version < "2.8.0a0"]] = "2000"  # the other name gets a warning


def nccl_keeps_records() -> bool:
    has_dump = hasattr(sys.modules["torch"]._C._distributed_c10d, _DUMPS["nccl"])
    return has_dump and _setting(_BUFFER_SIZE) != "0"


def nccl_recorder_problem() -> str:
    """Why its entries are of no use, if they are not."""
    torch = sys.modules["torch"]
    for problem, applies in [
        ("is absent from this torch", not hasattr(torch._C._distributed_c10d, _DUMPS["nccl"])),
        ("is off", not nccl_keeps_records()),
        ("is not kept up under TORCH_NCCL_BLOCKING_WAIT", _is_on(_BLOCKING_WAIT)),
        ("is not read on ROCm, where that may hang", torch.version.hip),
    ]:
        if applies:
            return problem
    return ""


def after_nccl_timeout() -> str:
    """What torch does to a rank whose collective times out: "raises", "goes on" or "aborts"."""
    if _is_on(_BLOCKING_WAIT):
        return "raises"
    return "goes on" if _setting(_ERROR_HANDLING) == CLEAN_UP_ONLY else "aborts"


def _setting(names: tuple[str, ...]) -> str | None:
    return next((os.environ[name].strip() for name in names if name in os.environ), None)


def _is_on(names: tuple[str, ...]) -> bool:
    return (_setting(names) or "").lower() in ("1", "y", "yes", "t", "true")


def read_status(backend: str) -> Status:
    """Cheap, and free of CUDA calls."""
    if backend == "nccl" and sys.modules["torch"].version.hip:
        return ()
    return tuple(
        (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for status in _dump(backend, entries=False).get("pg_status", {}).values()
    )


def recorder_entries(backend: str) -> list[Record]:
    """Slow, and on NCCL it queries CUDA events with the GIL held."""
    on_device = backend == "nccl"
    sees_starts = on_device and _is_on(_TIMING)
    entries = _dump(backend, entries=True).get("entries", [])
    if not on_device:
        renumber_overlaps(entries)
    return [
        Record(
            entry["process_group"][0],
            entry["collective_seq_id"],
            entry["p2p_seq_id"],
            entry["profiling_name"].partition(":")[2],
            entry["is_p2p"],
            entry["retired"] or (on_device and entry["state"] == "completed"),
            sees_starts and entry["state"] == "scheduled",
            entry["time_created_ns"],
            tuple(zip(entry.get("input_dtypes", ()), entry["input_sizes"], strict=False)),
            entry.get("timeout_ms", 0) / 1000 or None,
            entry.get("thread_id", ""),
        )
        for entry in entries
    ]


def renumber_overlaps(entries: list[dict[str, Any]]) -> None:
    """Gives gloo's collectives the numbers and the order that their peers match them by.

    gloo records its group's count as it is at the end of a call, by when another thread may have
    raised it. `op_id` has the order of the calls, but counts sends and receives too.
    """
    places: dict[int, list[int]] = {}
    for place, entry in enumerate(entries):
        if not entry["is_p2p"]:
            places.setdefault(entry["pg_id"], []).append(place)
    number = "collective_seq_id"
    for own in places.values():
        calls = sorted((entries[place] for place in own), key=lambda each: each["op_id"])
        for later, earlier in pairwise(reversed(calls)):
            if earlier.get("thread_id") != later.get("thread_id"):
                earlier[number] = min(earlier[number], later[number] - 1)
        for place, entry in zip(own, calls, strict=True):
            entries[place] = entry


def _dump(backend: str, entries: bool) -> dict[str, Any]:
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, _DUMPS[backend], None)
    return dict(json.loads(dump(entries, False))) if dump else {}

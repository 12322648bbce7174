"""Every use of torch's private parts. Each is probed for, and its absence gets a notice."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

C10D = "torch.distributed.distributed_c10d"
RENDEZVOUS = "torch.distributed.rendezvous"
CUDA_GRAPHS = "torch.cuda.graphs"

_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}


@dataclass(frozen=True)
class Group:
    """One backend of one process group."""

    name: str
    backend: str
    members: tuple[int, ...]
    operations: int  # on gloo this counts sends and receives too, so it is only an upper bound


@dataclass(frozen=True)
class Record:
    """One entry of the flight recorder."""

    group_name: str
    sequence: int
    operation: str
    point_to_point: bool
    retired: bool
    created_ns: int


def _wrap(owner: Any, name: str, loss: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of `owner.name` through `wrapper`, which gets the original first."""
    original = getattr(owner, name, None)
    if original is None:
        sys.stderr.write(f"safelaunch: this torch has no {name}, so {loss}\n")
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def wrap_destroy(wrapper: Callable[..., Any]) -> None:
    _wrap(sys.modules[C10D], "destroy_process_group", "there is no barrier", wrapper)


def wrap_default_group_change(wrapper: Callable[..., Any]) -> None:
    _wrap(sys.modules[C10D], "_update_default_pg", "there is no barrier", wrapper)


def wrap_init_rendezvous(wrapper: Callable[..., Any]) -> None:
    _wrap(sys.modules[C10D], "rendezvous", "a second init may read stale keys", wrapper)


def wrap_store_creation(wrapper: Callable[..., Any]) -> None:
    loss = "an init on the script's own address may hang"
    _wrap(sys.modules[RENDEZVOUS], "_create_c10d_store", loss, wrapper)


def wrap_graph_capture(wrapper: Callable[..., Any]) -> None:
    loss = "captured graphs go unnoticed"
    _wrap(sys.modules[CUDA_GRAPHS].CUDAGraph, "capture_begin", loss, wrapper)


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


def list_groups() -> list[Group]:
    world = sys.modules[C10D]._world
    groups = {}
    for group, name in list(world.pg_names.items()):
        members = tuple(world.pg_group_ranks.get(group, ()))
        for device in group._device_types:
            backend = group._get_backend(device)
            if (kind := backend.name().lower()) in _DUMPS:
                count = backend._get_sequence_number_for_group()
                groups[name, kind] = Group(name, kind, members, count)
    return list(groups.values())


def recorder_counters(backend: str) -> str:
    """Cheap, and free of CUDA calls. It changes whenever a collective starts or ends."""
    return str(_dump(backend, entries=False).get("pg_status"))


def recorder_entries(backend: str) -> list[Record]:
    """Slow, and on NCCL it queries CUDA events, which would break a graph capture."""
    return [
        Record(
            entry["process_group"][0],
            entry["collective_seq_id"],
            entry["profiling_name"].partition(":")[2],
            entry["is_p2p"],
            entry["retired"],
            entry["time_created_ns"],
        )
        for entry in _dump(backend, entries=True).get("entries", ())
    ]


def _dump(backend: str, entries: bool) -> dict[str, Any]:
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, _DUMPS[backend], None)
    return dict(json.loads(dump(entries, False))) if dump else {}

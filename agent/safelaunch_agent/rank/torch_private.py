"""Every use of torch's private parts. Each is probed for, and its absence gets a notice."""

import contextlib
import enum
import functools
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from safelaunch_agent.import_hooks import after_import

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
    timeout: float | None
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
    inputs: tuple[tuple[str, list[int]], ...]  # each tensor's type and shape
    timeout: float | None


@dataclass(frozen=True)
class Counters:
    """Totals over all groups."""

    started: int = 0
    completed: int = 0
    pending: bool = False


class Hook(enum.Enum):
    """A function of torch that we stand in front of, and what is lost if it is missing."""

    DESTROY = C10D, "destroy_process_group", "there is no barrier"
    DEFAULT_GROUP_CHANGE = C10D, "_update_default_pg", "there is no barrier"
    INIT_RENDEZVOUS = C10D, "rendezvous", "a second init may read stale keys"
    STORE_CREATION = (
        RENDEZVOUS,
        "_create_c10d_store",
        "an init on the script's own address may hang",
    )
    GRAPH_CAPTURE = CUDA_GRAPHS, "CUDAGraph.capture_begin", "captured graphs go unnoticed"


# Each gets the original function first. They are looked up late: with `--preload`, other modules
# have bound our stand-ins before there is a rank to speak for.
wrappers: dict[Hook, Callable[..., Any]] = {}


def install_hooks() -> None:
    def hook_module(module: ModuleType) -> None:
        for hook in Hook:
            if hook.value[0] == module.__name__:
                _wrap(module, hook)

    for name in (C10D, RENDEZVOUS, CUDA_GRAPHS):
        after_import(name, hook_module)


def _wrap(module: ModuleType, hook: Hook) -> None:
    _, path, loss = hook.value
    class_name, _, name = path.rpartition(".")
    owner = getattr(module, class_name, None) if class_name else module
    original = getattr(owner, name, None)
    table = wrappers  # our globals may go before the last call
    if original is None:
        sys.stderr.write(f"safelaunch: this torch has no {path}, so {loss}\n")
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        wrapper = table.get(hook)
        return wrapper(original, *args, **kwargs) if wrapper else original(*args, **kwargs)

    setattr(owner, name, wrapped)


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


def _backends() -> dict[tuple[str, str], tuple[Any, Any]]:
    found = {}
    for group, name in list(sys.modules[C10D]._world.pg_names.items()):
        for device in group._device_types:
            backend = group._get_backend(device)
            if (kind := backend.name().lower()) in _DUMPS:
                found[name, kind] = group, backend
    return found


def list_groups() -> list[Group]:
    members = sys.modules[C10D]._world.pg_group_ranks
    groups = []
    for (name, kind), (group, backend) in _backends().items():
        timeout = getattr(getattr(backend, "options", None), "_timeout", None)
        seconds = timeout.total_seconds() if timeout else None
        count = backend._get_sequence_number_for_group()
        groups.append(Group(name, kind, tuple(members.get(group, ())), seconds, count))
    return groups


def name_of(group: Any) -> str | None:
    """None stands for the default group, as in torch's own functions."""
    world = sys.modules[C10D]._world
    name: str | None = world.pg_names.get(world.default_pg if group is None else group)
    return name


def read_counters() -> Counters:
    """Cheap, and free of CUDA calls."""
    backends = _backends()
    kinds = {kind for _, kind in backends}
    statuses = [
        (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for kind in kinds
        for status in _dump(kind, entries=False).get("pg_status", {}).values()
    ]
    return Counters(
        started=sum(each._get_sequence_number_for_group() for _, each in backends.values()),
        completed=sum(max(completed, 0) for _, completed in statuses),
        pending=any(enqueued > completed for enqueued, completed in statuses),
    )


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
            tuple(zip(entry.get("input_dtypes", ()), entry["input_sizes"], strict=False)),
            entry.get("timeout_ms", 0) / 1000 or None,
        )
        for entry in _dump(backend, entries=True).get("entries", ())
    ]


def _dump(backend: str, entries: bool) -> dict[str, Any]:
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, _DUMPS[backend], None)
    return dict(json.loads(dump(entries, False))) if dump else {}

"""Every use of torch's private parts, but for the hooks. What is missing gets a notice.

NCCL has two classes. The old one has a flight recorder of its own, as gloo used to. From torch 2.16
a hook on the process group records for all backends, each in a recorder that has its name.
"""

import contextlib
import enum
import functools
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from types import FrameType
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from safelaunch_agent.model.origins import Origin
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.waits import RecorderProblem
from safelaunch_agent.rank import gaps
from safelaunch_agent.rank.evidence import live_frames
from safelaunch_agent.rank.hooks import C10D

SEE_COLLECTIVES = "see its collectives"
END_GROUPS = "end its groups at the exit"

_OLD_NCCL, _NEW_NCCL = "nccl", ("nccl2", "nccl-lazy")  # as the backends name themselves
_KINDS = {"gloo": "gloo", **dict.fromkeys((_OLD_NCCL, *_NEW_NCCL), "nccl")}
_BUFFER_SIZE = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")  # the first one counts
_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_TIMING = ("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING")
_CPP_STACKS = ("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")
_ERROR_HANDLING = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING")
_DUMP_WAIT = ("TORCH_FR_WAIT_TIMEOUT_DUMP_MILSEC", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC")
NO_HANDLING, CLEAN_UP_ONLY = "0", "2"

Status = tuple[tuple[int, int], ...]  # for each group, the last number enqueued and completed


class Group(Struct, frozen=True):
    """One backend of one process group."""

    name: str
    backend: str
    members: tuple[int, ...]
    timeout: float | None
    operations: int  # on gloo this counts sends and receives too, so it is only an upper bound
    counted: bool = True  # if not, that is 0, and only the records tell
    recorder: str = ""
    revocable: bool = False  # after a timeout it can be made anew, so the process lives on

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
    operation_id: int = 0  # within its group
    seconds: float = 0.0  # on the GPU, if timing is on
    origin: Origin | None = None


@contextlib.contextmanager
def registry_preserved() -> Iterator[None]:
    """Put torch's table of groups back, so that `get_rank()` and its kin still answer."""
    world = sys.modules[C10D]._world
    default = world.default_pg
    names = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "tags_to_pg")
    tables = {}
    for name in names:
        with gaps.costing("keep its groups known after our destroy"):
            tables[name] = dict(getattr(world, name))
    try:
        yield
    finally:
        world.default_pg = default
        for name, table in tables.items():
            getattr(world, name).update(table)


def destroy_waits() -> bool:
    """Until NCCL's class had an abort of its own, its destroy was one."""
    nccl = getattr(sys.modules[C10D], "ProcessGroupNCCL", None)
    return nccl is None or hasattr(nccl, "abort")


def withhold_nccl() -> list[Any]:
    """Makes the destroy that follows pass NCCL's backends over, and returns them."""
    withheld = {pg: each for pg, name, each in _backends() if _KINDS.get(name) == "nccl"}
    if not destroy_waits():
        return []
    for group in withheld:
        del sys.modules[C10D]._world.pg_names[group]
    return list(withheld.values())


def abort(backends: list[Any]) -> None:
    """As torch does. The old class needs one NCCL call for all, or freeing one communicator would
    wait for the next one's kernel."""
    old = next((each for each in backends if each.name() == _OLD_NCCL), None)
    with contextlib.ExitStack() as stack:
        with gaps.costing("abort its groups in one call"):
            if old:
                start, end = old._group_start, old._group_end
                start()
                stack.callback(end)
        for backend in reversed(backends):
            backend.abort()


def shut_down(backends: list[Any]) -> None:
    for backend in reversed(backends):
        (getattr(backend, "shutdown", None) or backend._shutdown)()


def _backends() -> Iterator[tuple[Any, str, Any]]:
    for group in list(sys.modules[C10D]._world.pg_names):
        yield from ((group, name, backend) for name, backend in _backends_of(group).items())


def _backends_of(group: Any) -> dict[str, Any]:
    """By name. That of a GPU may be one that we do not know."""
    backends = {}
    for device in group._device_types:
        backend = group._get_backend(device)
        name = backend.name().lower()
        if name in _KINDS or (device.type != "cpu" and not name.startswith("fake")):
            backends[name] = backend
    return backends


def list_groups() -> list[Group]:
    world, groups = sys.modules[C10D]._world, []
    for group, name, backend in _backends():
        options, seconds = getattr(backend, "options", None), None
        if options and name in _KINDS:
            with gaps.costing("see the groups' timeouts"):
                seconds = options._timeout.total_seconds() or None
        count = _count(backend) if name in _KINDS else None
        groups.append(
            Group(
                world.pg_names[group],
                _KINDS.get(name, name),
                tuple(world.pg_group_ranks.get(group, ())),
                seconds,
                count or 0,
                counted=count is not None,
                recorder=name if name in _KINDS else "",
                revocable=getattr(options, "enable_reconfigure", False),
            )
        )
    return groups


def _count(backend: Any) -> int | None:
    try:
        return int(backend._get_sequence_number_for_group())
    except RuntimeError:  # as that of "nccl-lazy" does
        return None


def name_of(group: Any) -> str | None:
    """None stands for the default group, as in torch's own functions."""
    with gaps.costing(SEE_COLLECTIVES):
        world = sys.modules[C10D]._world
        name: str | None = world.pg_names.get(world.default_pg if group is None else group)
        return name
    return None


def group_in_making(frames: Iterable[FrameType]) -> dict[str, Sequence[int]]:
    """Its name and its ranks, if these frames are inside `new_group()`."""
    for frame in frames:
        if frame.f_code.co_name == "_new_process_group_helper":
            name, ranks = map(
                live_frames.variables_of(frame).get, ("group_name", "global_ranks_in_group")
            )
            return {str(name): ranks} if name and ranks else {}
    return {}


def cuda_is_in_use() -> bool:
    return getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)() is True


def turn_recorder_on() -> None:
    """torch reads the size when it first makes a group. Up to 2.10 the default is 0."""
    version = sys.modules["torch"].__version__
    if version < "2.11.0a0" and not any(name in os.environ for name in _BUFFER_SIZE):
        os.environ[_BUFFER_SIZE[version < "2.8.0a0"]] = "2000"  # the other name gets a warning


def have_nccl_name_its_threads() -> None:
    """Only by its name can the agent tell the spinning proxy thread from the script's work."""
    if hasattr(sys.modules[C10D], "ProcessGroupNCCL"):
        os.environ.setdefault("NCCL_SET_THREAD_NAME", "1")


def shorten_pause_before_abort() -> None:
    """After an error and its dump, the new class sleeps for 15 s, while the whole job stands still.

    Peers that wait with it have timed out too within a second. The sleep reads only the variable's
    older name, and the dump's own limit prefers the newer.
    """
    nccl = getattr(sys.modules[C10D], "ProcessGroupNCCL", None)
    is_new = nccl is not None and nccl is getattr(sys.modules[C10D], "ProcessGroupNCCL2", None)
    if is_new and _setting(_DUMP_WAIT) is None:
        os.environ.update(zip(_DUMP_WAIT, ("15000", "2000"), strict=True))


def keeps_records(groups: Sequence[Group]) -> bool:
    return _setting(_BUFFER_SIZE) != "0" and all(_dumper(each.recorder) for each in groups)


def nccl_recorder_problem(groups: Sequence[Group]) -> RecorderProblem | None:
    on_rocm = sys.modules["torch"].version.hip
    for problem, applies in [
        (RecorderProblem.ABSENT, not all(_dumper(each.recorder) for each in groups)),
        (RecorderProblem.OFF, not keeps_records(groups)),
        (RecorderProblem.BLOCKING_WAIT, _is_on(_BLOCKING_WAIT)),
        # We know how to make a query harmless only with CUDA's driver.
        (RecorderProblem.ON_ROCM, on_rocm and recorder_queries_gpu(groups)),
    ]:
        if applies:
            return problem
    return None


def recorder_queries_gpu(groups: Sequence[Group]) -> bool:
    """The old class's does, with the GIL held. The hook's learns of an end within a second."""
    return any(each.recorder == _OLD_NCCL for each in groups)


def times_collectives() -> bool:
    return _is_on(_TIMING)


def hides_starts(group: Any) -> bool:
    """Whether timing is on, and yet its records will not show which operations have started."""
    wanted = _is_on(_TIMING) and _setting(_BUFFER_SIZE) != "0"
    with gaps.costing(SEE_COLLECTIVES):
        if wanted and not sys.modules["torch"].version.hip:
            return any(name in _NEW_NCCL and _dumper(name) for name in _backends_of(group))
    return False


def hook_records_gloo() -> bool:
    exempt = getattr(sys.modules[C10D], "_FR_SELF_RECORDING_BACKENDS", ())
    return "gloo" not in exempt and _takes_backend(_dumper("gloo"))


class AfterTimeout(enum.Enum):
    """What torch does to a rank whose collective times out."""

    RAISES = enum.auto()
    GOES_ON = enum.auto()
    ABORTS = enum.auto()


def after_nccl_timeout(groups: Sequence[Group]) -> AfterTimeout:
    handling = _setting(_ERROR_HANDLING)
    has_new_class = any(each.recorder in _NEW_NCCL for each in groups)
    if any(each.revocable for each in groups):
        return AfterTimeout.GOES_ON
    if _is_on(_BLOCKING_WAIT) or (handling == NO_HANDLING and has_new_class):
        return AfterTimeout.RAISES
    return AfterTimeout.GOES_ON if handling == CLEAN_UP_ONLY else AfterTimeout.ABORTS


def _setting(names: tuple[str, ...]) -> str | None:
    return next((os.environ[name].strip() for name in names if name in os.environ), None)


def _is_on(names: tuple[str, ...]) -> bool:
    return (_setting(names) or "").lower() in ("1", "y", "yes", "t", "true")


def read_status(groups: Sequence[Group]) -> Status:
    """Cheap, and free of CUDA calls."""
    return tuple(
        (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for recorder in _recorders(groups)
        for status in _dump(recorder, entries=False).get("pg_status", {}).values()
    )


def recorder_entries(backend: str, since_ns: int = 0) -> list[Record]:
    """Slow. See also `recorder_queries_gpu`."""
    groups, on_device = list_groups(), backend == "nccl"
    own = [each for each in groups if each.backend == backend]
    entries = _entries(own, since_ns)
    if hook_records_gloo():
        # Its sends and receives end only once they are waited for, so stacks tell more.
        entries = [each for each in entries if on_device or not each["is_p2p"]]
        names = Counter(each.name for each in groups if each.recorder in ("gloo", *_NEW_NCCL))
        mixed = [each for each in groups if names[each.name] > 1]
        both = entries + _entries((each for each in mixed if each not in own), since_ns)
        for group in (each for each in mixed if each.on_device and each.counted):
            number_apart(both, group)
    elif not on_device:
        renumber_overlaps(entries)
    sees_starts = recorder_queries_gpu(own) and _is_on(_TIMING)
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
            entry.get("op_id", 0),
            entry.get("duration_ms", 0) / 1000,
        )
        for entry in entries
    ]


def recorded_stacks(backend: str, times: Collection[int]) -> dict[int, tuple[list[Frame], bool]]:
    """Of the records made at those times: the stack, and whether a GPU's backward thread made it.

    Slow. The dump would import Inductor, which takes seconds; but DDP, FSDP and the trainers have
    done so already. For C++ stacks it would run addr2line.
    """
    stacks = {}
    if "_inductor" in vars(sys.modules["torch"]) and not _is_on(_CPP_STACKS):
        for recorder in _recorders(each for each in list_groups() if each.backend == backend):
            dump = _dumper(recorder, as_json=False)
            whole = sys.modules["pickle"].loads(dump(True, True, False)) if dump else {}
            for entry in whole.get("entries", ()):
                if (time := entry["time_created_ns"]) in times:
                    frames = [Frame(f["filename"], f["line"], f["name"]) for f in entry["frames"]]
                    stacks[time] = frames[::-1], "pt_autograd" in entry.get("thread_name", "")
    return stacks


def left_out_of_backward(ddp: Any) -> list[int] | None:
    """The parameters' indices, or None if its last reduction is complete. Never amid a backward."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError as error:
        listed = re.search(r"indices which did not receive grad[^:]*:([\d ]*)", str(error))
        return list(map(int, listed[1].split())) if listed else []
    return None


def number_apart(entries: list[dict[str, Any]], nccl: Group) -> None:
    """Numbers the collectives of each backend of a mixed group by themselves.

    The hook numbers them together, in an order that differs between ranks once a thread saves a
    checkpoint on gloo. Early entries may be gone, so this goes back from NCCL's count.
    """
    own = [each for each in entries if each["process_group"][0] == nccl.name]
    own.sort(key=lambda each: each["op_id"])
    number = "collective_seq_id"
    left = {False: nccl.operations, True: own[-1][number] - nccl.operations if own else 0}
    for entry in reversed(own):
        on_gloo = entry["profiling_name"].startswith("gloo:")
        entry[number] = max(left[on_gloo], 0)
        left[on_gloo] -= not entry["is_p2p"]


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


def _recorders(groups: Iterable[Group]) -> list[str]:
    return sorted({each.recorder for each in groups if each.recorder})


def _entries(groups: Iterable[Group], since_ns: int) -> list[dict[str, Any]]:
    dumps = (_dump(recorder, entries=True) for recorder in _recorders(groups))
    entries = (entry for dump in dumps for entry in dump.get("entries", []))
    return [entry for entry in entries if entry["time_created_ns"] >= since_ns]


def _dump(recorder: str, entries: bool) -> dict[str, Any]:
    dump = _dumper(recorder)
    return dict(msgspec.json.decode(dump(entries, False))) if dump else {}


def _dumper(recorder: str, as_json: bool = True) -> Callable[..., bytes] | None:
    torch = sys.modules["torch"]
    name = "_dump_nccl_trace" if recorder == _OLD_NCCL else "_dump_fr_trace"
    name = f"{name}_json" if as_json else name
    dump: Callable[..., bytes] | None = getattr(torch._C._distributed_c10d, name, None)
    if dump is None and torch.__version__ >= "2.8.0a0":  # before that it is known to be absent
        gaps.note(f"has no {name}", "read the flight recorder")
    if dump is None or recorder not in _NEW_NCCL:
        return dump
    return functools.partial(dump, backend=recorder) if _takes_backend(dump) else None


def _takes_backend(dump: object) -> bool:
    """As it does in a torch that has the hook. Only the docstring has a native signature."""
    return "backend" in (dump.__doc__ or "")

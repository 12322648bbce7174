"""Finds out what this rank is waiting to get from its peers."""

import contextlib
import datetime
import math
import re
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from types import TracebackType

from safelaunch_agent.protocol.rank_messages import Evidence, GroupProgress, RankConfig
from safelaunch_agent.protocol.standings import Wait, WaitKind, to_spans
from safelaunch_agent.protocol.wording import numbered
from safelaunch_agent.rank import background, torch_private
from safelaunch_agent.rank.groups import Groups
from safelaunch_agent.rank.positions import Position
from safelaunch_agent.rank.torch_private import Counters, Group, Record

EQUAL_INPUTS = re.compile(r"_?(all_?reduce|broadcast|reduce|all_?gather|reduce_scatter)(_base)?")
ITEM_SIZES = {
    **dict.fromkeys(("Bool", "Byte", "Char"), 1),
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("Double", "Long"), 8),
}
TENSORS_SHOWN = 3


class WaitFinder:
    """A wait is what has not moved between two looks."""

    def __init__(self, config: RankConfig, groups: Groups) -> None:
        self._config = config
        self._groups = groups
        self._counters = Counters()
        self._changed_at = 0.0
        self._started = 0
        self._blind = False
        self._spots: set[tuple[int, tuple[int, int]]] = set()
        self._records: dict[str, list[Record]] | None = None

    @property
    def started(self) -> int:
        """How many operations it had started at the last pulse."""
        return self._counters.started

    def pulse(self) -> tuple[int, bool]:
        """A number that changes with progress, and whether the rank seems to wait."""
        with self._shielded():
            if not self._blind:
                return self._pulse()
        return 0, False

    def look(
        self, at_barrier: bool, now: bool = False, failure: TracebackType | None = None
    ) -> Evidence:
        """Unless it must be `now`, the slow recorder is read only once the counters have rested."""
        with self._shielded():
            if not self._blind:
                return self._look(at_barrier, now, failure)
        return Evidence()

    @contextlib.contextmanager
    def _shielded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # from torch's private parts; the script must not suffer
            self._blind = True
            background.warn(
                self._config.rank, f"cannot see its collectives in this torch: {error!r}"
            )

    def _pulse(self) -> tuple[int, bool]:
        if self._groups.lock.acquire(blocking=False):  # a destroy may hold it for long
            try:
                self._count()
            finally:
                self._groups.lock.release()
        counters, main = self._counters, _positions().get(_main_ident())
        if not counters.pending:  # gloo's sends and receives show only as they start
            self._started = counters.started
        unrecorded = bool(main and main.in_torch and counters.started and not counters.completed)
        seen = bool(main and (main.init_frame or main.c10d_call or main.calls_wait))
        progress = hash((counters.completed, self._started, self._groups.own_rank is None))
        return progress, counters.pending or seen or unrecorded

    def _count(self) -> None:
        counters = Counters() if self._groups.own_rank is None else torch_private.read_counters()
        if counters != self._counters:
            self._counters, self._changed_at, self._records = counters, time.monotonic(), None

    def _look(self, at_barrier: bool, now: bool, failure: TracebackType | None) -> Evidence:
        positions = _positions()
        if failure:
            positions = {_main_ident(): Position.of_traceback(failure)}
        earlier = self._spots
        self._spots = {(ident, each.spot) for ident, each in positions.items()}
        parked = {ident for ident, _ in self._spots & earlier}
        main = positions.pop(_main_ident(), None)
        progress: dict[str, GroupProgress] = {}
        waits: list[Wait] = []
        with self._groups.lock:
            self._count()
            rested = time.monotonic() - self._changed_at >= self._config.beat_interval / 4
            if main and main.init_frame:
                waits = [self._wait_in_init(main)]
            elif self._groups.own_rank is not None and (rested or now):
                others = [each for ident, each in positions.items() if ident in parked]
                progress, waits = self._weigh(main, _main_ident() in parked or now, others)
            last_call = self._last_call() if now and self._groups.own_rank is not None else None
        # A collective that has failed is retired like any other.
        broken = failure and main and main.in_torch and main.c10d_call not in ("send", "recv")
        if broken and last_call and all(each.kind is WaitKind.UNKNOWN for each in waits):
            waits = [last_call]
        on_device = any(wait.spins for wait in waits)
        in_wait = bool(
            main and waits and (failure or main.init_frame or main.waits_for_good(on_device))
        )
        return Evidence(
            at_barrier,
            self._groups.own_rank if self._groups.job_wide else None,
            progress,
            tuple(waits),
            last_call,
            parked=_main_ident() in parked,
            in_wait=in_wait,
            blocked=in_wait and all(each.is_housekeeping for each in positions.values()),
            in_debugger=any(each and each.in_debugger for each in (main, *positions.values())),
        )

    def _wait_in_init(self, main: Position) -> Wait:
        assert main.init_frame
        timeout = main.init_frame.f_locals.get("timeout")
        return Wait(
            WaitKind.INIT,
            "init_process_group",
            members=((0, self._config.world_size, 1),) if self._groups.joins_whole_job else (),
            timeout=timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else None,
        )

    def _weigh(
        self, main: Position | None, main_is_parked: bool, others: list[Position]
    ) -> tuple[dict[str, GroupProgress], list[Wait]]:
        groups = torch_private.list_groups()
        if self._records is None or self._records_lag():
            self._records = {
                kind: self._read_recorder(kind) for kind in {g.backend for g in groups}
            }
        progress, waits = {}, []
        for group in groups:
            if group.backend == "nccl" and self._groups.graph_captured:
                continue
            own = [
                each
                for each in self._records.get(group.backend, ())
                if each.group_name == group.name
            ]
            collectives = [record for record in own if not record.point_to_point]
            pending = [record for record in own if not record.retired]
            enqueued = max((record.sequence for record in collectives), default=group.operations)
            if self._groups.job_wide:  # two private groups could not be told apart
                progress[self._key(group)] = GroupProgress(
                    enqueued, bool(pending), group.backend == "gloo"
                )
            if pending:
                waits.append(self._recorded_wait(group, pending))

        recorded = any(self._records.values())
        # A collective's own frame adds nothing to its record.
        if main and not (waits and main.in_torch and main.c10d_call not in ("send", "recv")):
            waits += self._guess(main, groups, blind=main_is_parked and not recorded)
        for position in others if not waits else ():
            waits += self._guess(position, groups, blind=not recorded)
        return progress, waits

    def _records_lag(self) -> bool:
        """torch counts a collective as completed a moment before it retires the record."""
        records = (record for each in (self._records or {}).values() for record in each)
        return not self._counters.pending and not all(record.retired for record in records)

    def _last_call(self) -> Wait | None:
        calls = [
            (record, group)
            for group in torch_private.list_groups()
            for record in (self._records or {}).get(group.backend, [])[-1:]
            if record.group_name == group.name
        ]
        record, group = max(calls, key=lambda call: call[0].created_ns, default=(None, None))
        return self._recorded_wait(group, [record]) if record and group else None

    def _read_recorder(self, backend: str) -> list[Record]:
        # A capture may be under way, and replays are not recorded, so the counts prove nothing.
        if backend == "nccl" and self._groups.graph_captured:
            return []
        records = torch_private.recorder_entries(backend)
        return [record for record in records if record.created_ns >= self._groups.created_ns]

    def _recorded_wait(self, group: Group, pending: list[Record]) -> Wait:
        oldest, spins = pending[0], group.backend == "nccl"
        operation = oldest.operation.partition(" ")[0]
        timeout = max(oldest.timeout or 0, group.timeout or 0) or None
        if not self._groups.job_wide:
            return Wait(WaitKind.UNKNOWN, operation, timeout=timeout, spins=spins)
        if oldest.point_to_point:  # NCCL names them "send 0->1" and "recv 0<-1"
            seat = re.search(r"[>-](\d+)$", oldest.operation)
            peer = (
                group.members[int(seat[1])] if seat and int(seat[1]) < len(group.members) else None
            )
            return Wait(WaitKind.PEER, operation, peer=peer, timeout=timeout, spins=spins)
        default = len(group.members) == self._config.world_size and group.name == "0"
        return Wait(
            WaitKind.COLLECTIVE,
            operation,
            self._key(group),
            "the default group" if default else f"the group of {numbered('rank', group.members)}",
            to_spans(group.members),
            oldest.sequence,
            pending[-1].sequence,
            ", ".join(f"{kind}{shape}" for kind, shape in oldest.inputs[:TENSORS_SHOWN]),
            _size(oldest) if EQUAL_INPUTS.fullmatch(operation) else None,
            timeout=timeout,
            spins=spins,
        )

    def _key(self, group: Group) -> str:
        members = zlib.crc32(repr(group.members).encode())
        return f"{self._groups.generation}/{group.backend}/{group.name}/{members:08x}"

    def _guess(self, position: Position, groups: list[Group], blind: bool) -> list[Wait]:
        """A wait that the recorder does not show, such as gloo's `recv`, by where it stands."""
        if position.peer is not None and self._groups.job_wide:
            frame = position.frames[0]
            name = torch_private.name_of(frame.f_locals.get("group"))
            timeout = next((group.timeout for group in groups if group.name == name), None)
            return [Wait(WaitKind.PEER, frame.f_code.co_name, peer=position.peer, timeout=timeout)]
        if position.c10d_call or position.calls_wait or (blind and position.in_torch):
            return [Wait(WaitKind.UNKNOWN, position.c10d_call or "wait()")]
        return []


def _main_ident() -> int:
    return threading.main_thread().ident or 0


def _positions() -> dict[int, Position]:
    frames = sys._current_frames().items()
    return {
        ident: Position.of_frame(each) for ident, each in frames if ident not in background.idents
    }


def _size(record: Record) -> int | None:
    if not record.inputs or any(kind not in ITEM_SIZES for kind, _ in record.inputs):
        return None
    return sum(ITEM_SIZES[kind] * math.prod(shape) for kind, shape in record.inputs)

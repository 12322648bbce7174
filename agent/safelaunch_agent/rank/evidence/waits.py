"""Finds out what this rank is waiting to get from its peers.

Where its threads stand says whether it waits; the flight recorder says for what. On gloo a thread
waits in the collective's own call. On NCCL that call only enqueues: the thread waits later, for
its GPU, or goes on with an operation pending.
"""

import contextlib
import datetime
import math
import time
from collections.abc import Hashable, Iterator, Sequence
from types import TracebackType

from msgspec import Struct
from msgspec.structs import replace

from safelaunch_agent.model.rank_messages import Evidence, GroupProgress, RankConfig
from safelaunch_agent.model.waits import RecorderProblem, Spans, Wait, WaitKind, to_spans
from safelaunch_agent.rank import background, torch_private
from safelaunch_agent.rank.evidence import live_frames, positions, ways_out
from safelaunch_agent.rank.evidence.group_waits import GroupWaits, pending_on_device
from safelaunch_agent.rank.evidence.meter import Meter
from safelaunch_agent.rank.evidence.nccl_recorder import NcclRecorder, Reading
from safelaunch_agent.rank.evidence.positions import Position
from safelaunch_agent.rank.evidence.recorded_origins import RecordedOrigins
from safelaunch_agent.rank.groups.default_group import Groups
from safelaunch_agent.rank.torch_private import Group, Record

LOCK_PATIENCE = 0.2
LAST_LOOKS = 3
NEWEST_SUBGROUPS = 4
RETIRED_WITHIN, RETIREMENT_POLL = 1.5, 0.05  # the new class's watchdog looks once a second


class _Findings(Struct):
    groups: Sequence[Group] = ()
    progress: dict[str, GroupProgress] = {}
    waits: list[Wait] = []
    unrecorded: list[GroupWaits] = []  # as to their latest collective
    last_call: Wait | None = None
    has_records: bool = False
    recorder_problem: RecorderProblem | None = None


class WaitFinder:
    def __init__(self, config: RankConfig, groups: Groups, meter: Meter) -> None:
        self._config = config
        self._groups = groups
        self._meter = meter
        self.nccl = NcclRecorder(groups)
        self._spots: set[tuple[int, tuple[int, int]]] = set()
        self._gloo_records: list[Record] = []
        self._gloo_read_at: Hashable = None
        self._gloo_origins = RecordedOrigins("gloo")
        self._before_destroy = _Findings()

    def look(
        self, at_barrier: bool, now: bool = False, failure: TracebackType | None = None
    ) -> Evidence:
        """Unless it must be `now`, the slow recorder is read only once the counts have rested."""
        threads = positions.of_threads()
        if failure:
            threads = {background.main_ident: Position.of_traceback(failure)}
        earlier = self._spots
        self._spots = {(ident, each.spot) for ident, each in threads.items()}
        parked = {ident for ident, _ in self._spots & earlier}
        main = threads.pop(background.main_ident, None)
        main_is_parked = background.main_ident in parked and self._meter.main_stands_still
        others = [each for ident, each in threads.items() if ident in parked]

        found = _Findings()
        if main and main.init_frame:
            found.waits = [self._wait_in_init(main)]
        elif self._groups.own_rank is not None and self._read_records(found, now):
            self._add_unrecorded(found, main, main_is_parked or now, others)
        waits = found.waits
        # A collective that has failed is no longer among the pending.
        broken = failure and main and main.has_own_record
        if broken and found.last_call and all(each.kind is WaitKind.UNKNOWN for each in waits):
            waits = [found.last_call]

        on_device = any(wait.on_device for wait in waits)
        settled = self._meter.main_stands_still or now
        syncs = bool(settled and main and main.waits_for_gpu and torch_private.cuda_is_in_use())
        stands_in_wait = main and (main.init_frame or main.waits_for_good) and waits
        in_wait = bool(waits and failure) or bool(stands_in_wait and (settled or not on_device))
        in_wait |= syncs and on_device
        is_alone = all(each.is_housekeeping for each in threads.values())
        # `item()` waits for one stream, which may be busy with something else than the collective.
        awaits_all = not on_device or bool(main and (main.c10d_call or main.waits_for_whole_gpu))
        sure = bool(main and (main.init_frame or main.waits_for_peers or syncs))
        evidence = Evidence(
            at_barrier,
            self._groups.own_rank if self._groups.job_wide else None,
            found.progress,
            tuple(waits),
            _newest_subgroups(found.groups, main) if self._groups.job_wide else {},
            found.last_call,
            parked=main_is_parked,
            in_wait=in_wait,
            blocked=in_wait and awaits_all and sure and is_alone,
            on_gpu=syncs or (on_device and self._spins_for_gpu(others)),
            in_debugger=any(each and each.in_debugger for each in (main, *threads.values())),
            recorder_problem=found.recorder_problem,
        )
        if not (main and waits and evidence.is_held):
            return evidence
        sure |= evidence.on_gpu
        return ways_out.add_to(evidence, main, list(threads.values()), sure, found.groups)

    def what_destroy_waits_for(self) -> Evidence | None:
        """None unless NCCL has operations pending, in a torch whose destroy lets them finish."""
        if not (torch_private.cuda_is_in_use() and torch_private.destroy_waits()):
            return None
        deadline = time.monotonic() + RETIRED_WITHIN
        while True:
            evidence = self._last_look()
            if not any(each.on_device and each.recorded for each in evidence.waits):
                return None
            if not self.nccl.lags or time.monotonic() > deadline:
                return evidence
            time.sleep(RETIREMENT_POLL)

    def _last_look(self) -> Evidence:
        """Inside the destroy nothing can be read, so a moment's delay must not cost us this one."""
        for _ in range(LAST_LOOKS):
            evidence = self.look(True, now=True)
            if evidence.recorder_problem is not RecorderProblem.TOO_SLOW:
                break
            self.nccl.await_answer(0.5)
        return evidence

    @contextlib.contextmanager
    def destroying_subgroup(self, name: str | None) -> Iterator[None]:
        """NCCL's destroy waits for the group's collectives, and meanwhile nothing can be read."""
        found = _Findings()
        if self._groups.own_rank is not None and torch_private.cuda_is_in_use():
            self._read_records(found, now=True)
        own = [
            self._view(each).key for each in found.groups if each.name == name and each.on_device
        ]
        found.waits = [each for each in found.waits if each.group in own]
        self._before_destroy = found
        try:
            yield
        finally:
            self._before_destroy = _Findings()

    def _spins_for_gpu(self, others: list[Position]) -> bool:
        """Nearly any operation on a tensor may wait for the GPU, so no list of calls would do."""
        return self._meter.main_spins or any(each.waits_for_gpu for each in others)

    def _wait_in_init(self, main: Position) -> Wait:
        assert main.init_frame
        timeout = live_frames.variables_of(main.init_frame).get("timeout")
        return Wait(
            WaitKind.INIT,
            "init_process_group",
            members=((0, self._config.world_size, 1),) if self._groups.joins_whole_job else (),
            timeout=timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else None,
        )

    # What the records show

    def _read_records(self, found: _Findings, now: bool) -> bool:
        """False while the rank makes progress."""
        meter = self._meter
        if not self._groups.lock.acquire(timeout=LOCK_PATIENCE):  # a subgroup's destroy has it
            if (before := self._before_destroy).waits:
                found.groups, found.progress = before.groups, before.progress
                found.waits = list(before.waits)
            return True
        try:
            found.groups = meter.count()
            if not (meter.rested or now):
                return False
            with meter.shielded():
                self._read_gloo(found, now)
        finally:
            self._groups.lock.release()
        with meter.shielded():
            self._read_nccl(found, refresh=meter.main_stands_still or now)
        if meter.broken:
            found.recorder_problem = RecorderProblem.OTHER_FORMAT
        return True

    def _read_gloo(self, found: _Findings, now: bool) -> None:
        groups = [each for each in found.groups if each.backend == "gloo"]
        # torch counts a collective as completed a moment before it retires the record.
        lags = not self._meter.gloo_is_pending and not all(r.done for r in self._gloo_records)
        if groups and (self._gloo_read_at != self._meter.counts or lags):
            self._gloo_records = torch_private.recorder_entries("gloo", self._groups.created_ns)
            self._gloo_read_at = self._meter.counts
        for group in groups:
            own = [each for each in self._gloo_records if each.group_name == group.name]
            numbers = (record.sequence for record in own if not record.point_to_point)
            pending = _pending_on_gloo(own, group)
            last = own[-1:] if now and own and own[-1] is self._gloo_records[-1] else []
            self._gloo_origins.learn(pending[:1] + last)
            pending = list(map(self._gloo_origins.add_to, pending))
            view = self._note(found, group, max(numbers, default=group.operations), pending)
            found.has_records |= bool(own)
            if last and self._groups.job_wide:
                found.last_call = view.of_collective(self._gloo_origins.add_to(last[0]))

    def _read_nccl(self, found: _Findings, refresh: bool) -> None:
        groups, graphs = [each for each in found.groups if each.on_device], self._groups.graphs
        reading = Reading()
        if any(each.backend != "nccl" for each in groups):
            reading = Reading(problem=RecorderProblem.OTHER_BACKEND)
        elif groups:
            reading = self.nccl.read(groups, self._meter.counts, refresh)
        found.recorder_problem = reading.problem
        for group in self._groups.destroyed:
            self._note(found, group, group.operations, [])
        by_group: dict[str, list[Record]] = {}
        for record in reading.records:
            by_group.setdefault(record.group_name, []).append(record)
        for group in groups:
            own = by_group.get(group.name, [])
            pending = pending_on_device(own, graphs.last_capture_ns)
            found.has_records |= bool(own)
            if graphs.captured_groups:  # what is queued may be queued behind a replay's collective
                pending = [each._replace(queued=False) for each in pending]
            if group.name in graphs.captured_groups:  # replays are not counted, and captures are
                self._note(found, group, None, [each._replace(sequence=0) for each in pending])
                continue
            recorded = max((each.sequence for each in own if not each.point_to_point), default=0)
            enqueued = max(group.operations, recorded) if group.counted or own else None
            view = self._note(found, group, enqueued, pending)
            if group.operations > recorded and self._groups.job_wide:
                found.unrecorded.append(view)

    def _note(
        self, found: _Findings, group: Group, enqueued: int | None, pending: list[Record]
    ) -> GroupWaits:
        view = self._view(group)
        waits = view.of_records(pending)
        if not self._groups.job_wide:  # two private groups could not be told apart
            waits = [
                Wait(WaitKind.UNKNOWN, w.operation, timeout=w.timeout, on_device=w.on_device)
                for w in waits[:1]
            ]
        elif enqueued is not None:
            found.progress[view.key] = GroupProgress(enqueued, bool(pending), not group.on_device)
        found.waits += waits
        return view

    def _view(self, group: Group) -> GroupWaits:
        return GroupWaits(group, self._groups.generation, self._config.world_size)

    # What only the stacks show

    def _add_unrecorded(
        self, found: _Findings, main: Position | None, settled: bool, others: list[Position]
    ) -> None:
        recorded = bool(found.waits)
        # A collective's own frame adds nothing to its record.
        if main and not (recorded and main.has_own_record):
            found.waits += self._guess(main, found, blind=settled and not found.has_records)
        for position in others if not found.waits else ():
            found.waits += self._guess(position, found, blind=not found.has_records)
        if not (main and settled):
            return
        # A communicator's creation has no record, and with no recorder nothing has.
        held = main.waits_for_gpu if found.recorder_problem else self._meter.main_spins
        if held or main.in_torch:
            operation = main.c10d_call or "collective"
            found.waits += [view.of_count(operation) for view in found.unrecorded]
        if self._groups.graphs.captured_groups and main.waits_for_gpu and not found.waits:
            found.waits.append(Wait(WaitKind.UNKNOWN, "CUDAGraph.replay", on_device=True))

    def _guess(self, position: Position, found: _Findings, blind: bool) -> list[Wait]:
        """A wait that the recorder does not show, such as gloo's `recv`, by where it stands."""
        if position.peer is not None and self._groups.job_wide:
            frame = position.frames[0]
            name = torch_private.name_of(live_frames.variables_of(frame).get("group"))
            groups = [group for group in found.groups if group.name == name]
            wait = Wait(WaitKind.PEER, frame.f_code.co_name.lstrip("i"), peer=position.peer)
            # The call in which it waits is `irecv` only while NCCL connects the two ranks.
            if frame.f_code.co_name.startswith("i") or _all_on_device(groups):
                return [replace(wait, on_device=True)] if any(g.on_device for g in groups) else []
            return [replace(wait, timeout=next((group.timeout for group in groups), None))]
        if position.c10d_call or position.calls_wait or (blind and position.in_torch):
            operation = position.c10d_call or "wait()"
            # gloo never spins. NCCL does, while it makes the communicator of a new group.
            spins = self._meter.main_spins and any(group.on_device for group in found.groups)
            on_device = spins or _all_on_device(found.groups)
            return [Wait(WaitKind.UNKNOWN, operation, on_device=on_device)]
        return []


def _newest_subgroups(groups: Sequence[Group], main: Position | None) -> dict[str, Spans]:
    ranks: dict[str, Sequence[int]] = {each.name: each.members for each in groups}
    ranks |= torch_private.group_in_making(main.frames) if main else {}
    return {name: to_spans(each) for name, each in list(ranks.items())[1:][-NEWEST_SUBGROUPS:]}


def _pending_on_gloo(records: list[Record], group: Group) -> list[Record]:
    """The hook never retires a call that was refused or has timed out, which a script may catch."""
    if torch_private.hook_records_gloo():
        last_done = max((record.sequence for record in records if record.done), default=0)
        oldest = time.time_ns() - (group.timeout or math.inf) * 1e9
        records = [r for r in records if r.sequence >= last_done and r.created_ns > oldest]
    return [record for record in records if not record.done]


def _all_on_device(groups: Sequence[Group]) -> bool:
    return bool(groups) and all(group.on_device for group in groups)

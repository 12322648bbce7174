"""Finds out what this rank is waiting to get from its peers."""

import dis
import sys
import threading
import zlib
from types import FrameType

from safelaunch_agent.protocol.messages import Demand
from safelaunch_agent.protocol.rank_messages import Evidence, GroupProgress
from safelaunch_agent.rank import torch_private
from safelaunch_agent.rank.groups import Groups
from safelaunch_agent.rank.torch_private import Group, Record


class WaitFinder:
    """A wait is what has not moved between two looks."""

    def __init__(self, rank: int, groups: Groups) -> None:
        self._rank = rank
        self._groups = groups
        self._counters: object = None
        self._positions: set[tuple[int, int, int]] = set()
        self._records: dict[str, list[Record]] | None = None

    def look(self, at_barrier: bool) -> Evidence:
        with self._groups.lock:
            if self._groups.own_rank is None:
                return Evidence()
            groups = torch_private.list_groups()
            backends = sorted({group.backend for group in groups})
            counters = (groups, [torch_private.recorder_counters(each) for each in backends])
            parked = self._parked_frames()
            if counters != self._counters:
                self._counters, self._records = counters, None
                return Evidence(at_barrier, self._groups.own_rank)
            if self._records is None:
                self._records = {backend: self._read_recorder(backend) for backend in backends}
            return self._weigh(groups, self._records, parked, at_barrier)

    def _read_recorder(self, backend: str) -> list[Record]:
        # A capture may be under way, and replays are not recorded, so the counts prove nothing.
        if backend == "nccl" and self._groups.graph_captured:
            return []
        records = torch_private.recorder_entries(backend)
        return [record for record in records if record.created_ns >= self._groups.created_ns]

    def _weigh(
        self,
        groups: list[Group],
        records: dict[str, list[Record]],
        parked: dict[int, FrameType],
        at_barrier: bool,
    ) -> Evidence:
        stuck = at_barrier or threading.main_thread().ident in parked
        progress, demands = {}, []
        for group in groups:
            if group.backend == "nccl" and self._groups.graph_captured:
                continue
            own = [record for record in records[group.backend] if record.group_name == group.name]
            collectives = [record for record in own if not record.point_to_point]
            pending = [record for record in collectives if not record.retired]
            key = self._key(group)
            enqueued = max((record.sequence for record in collectives), default=group.operations)
            progress[key] = GroupProgress(enqueued, bool(pending), group.backend == "gloo")
            if pending:
                last = pending[-1]
                demands.append(Demand(self._rank, last.operation, key, last.sequence, stuck=stuck))
        if not demands:
            recorded = any(records.values())
            guesses = (self._guess(frame, recorded) for frame in parked.values())
            demands = list(filter(None, guesses))
        return Evidence(at_barrier, self._groups.own_rank, progress, tuple(demands))

    def _key(self, group: Group) -> str:
        members = zlib.crc32(repr(group.members).encode())
        return f"{self._groups.generation}/{group.backend}/{group.name}/{members:08x}"

    def _parked_frames(self) -> dict[int, FrameType]:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        earlier = self._positions
        self._positions = {(ident, id(each.f_code), each.f_lasti) for ident, each in frames.items()}
        return {ident: frames[ident] for ident, _, _ in self._positions & earlier}

    def _guess(self, frame: FrameType, recorded: bool) -> Demand | None:
        """A wait that the recorder does not show, such as gloo's `recv`, by where it stands."""
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module == torch_private.C10D:
            return Demand(self._rank, function, peer=_peer(frame))
        in_torch = module.startswith(("torch.autograd", "torch.distributed", "torch.nn.parallel"))
        if _calls_wait(frame) or (in_torch and not recorded):
            return Demand(self._rank, "wait()")
        return None


def _peer(frame: FrameType) -> int | None:
    argument = {"recv": "src", "send": "dst"}.get(frame.f_code.co_name)
    peer = frame.f_locals.get(argument) if argument else None
    return peer if isinstance(peer, int) else None


def _calls_wait(frame: FrameType) -> bool:
    """Whether the frame is in a native method called `wait`, as `irecv(...).wait()` is."""
    line, last_name = None, None
    line_starts = dict(dis.findlinestarts(frame.f_code))
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > frame.f_lasti:
            break
        line = line_starts.get(instruction.offset, line)
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and line == frame.f_lineno:
            last_name = instruction.argval
    return last_name == "wait"

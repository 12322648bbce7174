"""Turns one group's records into the waits that the head can match with other ranks'."""

import math
import re
import threading
import zlib
from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from safelaunch_agent.model.patterns import lazy
from safelaunch_agent.model.waits import Wait, WaitKind, to_spans
from safelaunch_agent.model.wording import numbered, printable
from safelaunch_agent.rank.torch_private import Group, Record

EQUAL_INPUTS = lazy(r"_?(all_?reduce|broadcast|reduce|all_?gather|reduce_scatter)(_base)?")
ITEM_SIZES = {
    **dict.fromkeys(("Bool", "Byte", "Char"), 1),
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("Double", "Long"), 8),
}
TENSORS_SHOWN = 3
MOST_PEERS = 16


class GroupWaits:
    def __init__(self, group: Group, generation: int, world_size: int) -> None:
        self._group = group
        self._is_default = len(group.members) == world_size and group.name == "0"
        members = zlib.crc32(repr(group.members).encode())
        self.key = f"{generation}/{group.backend}/{group.name}/{members:08x}"

    def of_records(self, pending: Sequence[Record]) -> list[Wait]:
        """The oldest collective, which holds up the later ones, and each peer once."""
        collectives = [record for record in pending if not record.point_to_point]
        to_peers = (self._of_message(each) for each in pending[::-1] if each.point_to_point)
        waits = list({wait.peer: wait for wait in to_peers}.values())[:MOST_PEERS]
        if collectives:
            oldest = self.of_collective(collectives[0])
            waits.insert(0, replace(oldest, last_sequence=collectives[-1].sequence))
        return waits

    def of_collective(self, record: Record) -> Wait:
        return replace(
            self._collective(record.operation, record.sequence),
            payload=", ".join(f"{kind}{shape}" for kind, shape in record.inputs[:TENSORS_SHOWN]),
            payload_size=_size(record) if EQUAL_INPUTS.fullmatch(record.operation) else None,
            timeout=max(record.timeout or 0, self._group.timeout or 0) or None,
            queued=record.queued,
            thread=_name_of_other_thread(record.thread),
            origin=record.origin,
        )

    def of_count(self, operation: str) -> Wait:
        """The latest collective that the rank has started, where no record shows it."""
        return replace(self._collective(operation, self._group.operations), recorded=False)

    def _collective(self, operation: str, sequence: int) -> Wait:
        members = self._group.members
        return Wait(
            WaitKind.COLLECTIVE,
            operation,
            self.key,
            "the default group"
            if self._is_default
            else f"the group of {numbered('rank', members)}",
            to_spans(members),
            sequence,
            sequence,
            timeout=self._group.timeout,
            on_device=self._group.on_device,
        )

    def _of_message(self, record: Record) -> Wait:
        """NCCL names them "send 0->1" and "recv 0<-1", by their places in the group."""
        members, place = self._group.members, re.search(r"[>-](\d+)$", record.operation)
        return Wait(
            WaitKind.PEER,
            record.operation.partition(" ")[0],
            peer=members[int(place[1])] if place and int(place[1]) < len(members) else None,
            timeout=record.timeout,
            on_device=self._group.on_device,
            queued=record.queued,
        )


def pending_on_device(records: Sequence[Record], since_ns: int) -> list[Record]:
    """Of one group's records, those that the GPU has still to complete.

    A batch has a record for each part, and only its last one ever ends. What was recorded during a
    graph's capture never ran, so all before `since_ns` is left out.
    """
    pending: list[Record] = []
    for _, batch in groupby(records, key=lambda each: (each.sequence, each.message_sequence)):
        *parts, last = batch
        messages = [each for each in parts if each.point_to_point]
        if last.point_to_point:
            messages.append(last)
        if not last.done and last.created_ns >= since_ns:
            pending += [each._replace(queued=last.queued) for each in messages] or [last]
        elif last.done and not messages:  # a group's collectives run in order
            pending = [each for each in pending if each.point_to_point]
    return pending


def _name_of_other_thread(ident: str) -> str:
    others = (each for each in threading.enumerate() if each is not threading.main_thread())
    return next((printable(each.name) for each in others if str(each.ident) == ident), "")


def _size(record: Record) -> int | None:
    if not record.inputs or any(kind not in ITEM_SIZES for kind, _ in record.inputs):
        return None
    return sum(ITEM_SIZES[kind] * math.prod(shape) for kind, shape in record.inputs)

"""Finds who has started a collective. On NCCL that call has long left the rank's stack."""

from collections.abc import Sequence

from safelaunch_agent.model.origins import Origin, origin_of
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.wording import printable
from safelaunch_agent.rank import gaps, torch_private
from safelaunch_agent.rank.torch_private import Record

MOST_KEPT = 1000


class RecordedOrigins:
    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._known: dict[int, Origin | None] = {}  # by the record's time

    def learn(self, records: Sequence[Record]) -> None:
        """Once for each, since torch holds the GIL while it dumps the stacks of all records."""
        if all(each.created_ns in self._known for each in records):
            return
        wanted, stacks = {each.created_ns: each.operation for each in records}, {}
        with gaps.costing("tell who has started a collective"):
            stacks = torch_private.recorded_stacks(self._backend, wanted)
        known = self._known if len(self._known) < MOST_KEPT else {}
        self._known = known | dict.fromkeys(wanted)
        for time, (frames, on_backward_thread) in stacks.items():
            self._known[time] = origin_of(_visible(frames), wanted[time], on_backward_thread)

    def add_to(self, record: Record) -> Record:
        origin = self._known.get(record.created_ns)
        return record._replace(origin=origin) if origin else record


def _visible(frames: Sequence[Frame]) -> list[Frame]:
    scripts = (each for each in frames if "/safelaunch_agent/" not in each.file)
    return [Frame(printable(each.file), each.line, printable(each.function)) for each in scripts]

"""Which environment variables an import reads and sets."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from safelaunch_agent.process.preload.authors import Objections, own_line

# Without them a module takes itself for rank 0, on every node, and may act on that.
IDENTITY = (b"RANK", b"LOCAL_RANK", b"GROUP_RANK", b"ROLE_RANK", b"WORLD_SIZE")


class Variables:
    def __init__(self, objections: Objections) -> None:
        self._objections = objections
        self.before = dict(os.environb)
        self._read: set[bytes] = set()
        self._set: set[bytes] = set()
        self._listed: dict[int, object] = {}  # names by their ids, which this keeps taken

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        plain: Any = type(os.environ)
        watcher = self

        class Watched(plain):  # type: ignore[misc]
            def __getitem__(self, name: Any) -> Any:
                watcher._note_read(name)
                return super().__getitem__(name)

            def __iter__(self) -> Iterator[Any]:
                watcher._objections.to_own("reads all variables")
                names = list(super().__iter__())
                watcher._listed |= {id(name): name for name in names}
                return iter(names)

        os.environ.__class__ = os.environb.__class__ = Watched
        try:
            yield
        finally:
            os.environ.__class__ = os.environb.__class__ = plain

    def note_set(self, name: bytes) -> None:
        self._set.add(name)

    def _note_read(self, asked: str | bytes) -> None:
        # A library that walks through them all looks for its own, or copies them for a child.
        if id(asked) in self._listed or (name := os.fsencode(asked)) in self._set:
            return
        self._read.add(name)
        if name in IDENTITY:
            self._objections.to(f"reads {name.decode()}", own_line())

    def differences(self, ranks: Mapping[bytes, bytes]) -> Iterator[str]:
        for name in sorted(self._read & ranks.keys()):
            if ranks[name] != self.before.get(name):
                yield f"the import has read {os.fsdecode(name)}, and a rank has its own"

    def give(self, ranks: Mapping[bytes, bytes]) -> None:
        """In a fork. Its own import would have come later, and so has the last word."""
        os.environb.update({name: ranks[name] for name in ranks.keys() - self._set})

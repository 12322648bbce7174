"""Saves what an exit that skips the script's own clean-up would lose."""

import contextlib
import gc
import io
import os
import stat
import sys


def open_files() -> None:
    for candidate in gc.get_objects():
        if _is_stream(candidate):
            with contextlib.suppress(Exception):
                if _writes_to_file(candidate):
                    candidate.flush()


def close_archives() -> None:
    """A gzip or zip file is whole only once closed. Plain files stay open, for the destructors."""
    open_files()
    objects = gc.get_objects()
    kinds = {id(type(each)): type(each) for each in objects}  # a class need not be hashable
    wrappers = {key for key, kind in kinds.items() if _wraps_a_file(kind)}
    writers = [each for each in objects if id(type(each)) in wrappers]
    for writer in sorted(writers, key=_is_stream):  # an archive may write through a compressor
        with contextlib.suppress(Exception):
            is_output = writer is sys.stdout or writer is sys.stderr
            if not is_output and (not _is_stream(writer) or _writes_to_file(writer)):
                writer.close()
    open_files()


def _is_stream(candidate: object) -> bool:
    """Not isinstance(), which would wake lazy proxies by asking for their `__class__`."""
    return issubclass(type(candidate), io.IOBase)


def _writes_to_file(stream: io.IOBase) -> bool:
    """A pipe's buffer may be locked by the very thread that is stuck."""
    return stream.writable() and stat.S_ISREG(os.fstat(stream.fileno()).st_mode)


def _wraps_a_file(kind: type) -> bool:
    names = {name for each in kind.__mro__ for name in vars(each)}
    writes = not names.isdisjoint(("write", "flush", "addfile"))
    return writes and {"close", "__exit__"} <= names and kind.__module__ != "_io"

"""Saves what an exit that skips the script's own clean-up would lose."""

import contextlib
import gc
import io
import os
import stat


def open_files() -> None:
    for candidate in gc.get_objects():
        # Not isinstance(), which would wake lazy proxies by asking for their `__class__`.
        if issubclass(type(candidate), io.IOBase):
            with contextlib.suppress(Exception):
                # A pipe's buffer may be locked by the very thread that is stuck.
                if candidate.writable() and stat.S_ISREG(os.fstat(candidate.fileno()).st_mode):
                    candidate.flush()

"""Makes up for the pipes that stand in for a rank's stdout and stderr: for `fsync`, and for pdb."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable
from typing import Any

from safelaunch_agent.rank import descriptors, hooks


def allow_fsync() -> None:
    """Under torchrun, stdout is SLURM's file."""
    streams = {descriptors.identity(number) for number in (1, 2)}

    def sync(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except OSError as error:
            (file,) = *args, *kwargs.values()
            number = file if isinstance(file, int) else file.fileno()
            if error.errno != errno.EINVAL or descriptors.identity(number) not in streams:
                raise

    hooks.add(hooks.Hook.FSYNC, sync)
    hooks.add(hooks.Hook.FDATASYNC, sync)


def serve_debugger(console: tuple[int, tuple[int, int]] | None) -> None:
    """`console` is for a rank whose output is filtered out or sent to a file."""

    def open_console() -> int | None:
        return console[0] if console and descriptors.identity(console[0]) == console[1] else None

    def initialise(original: Callable[..., None], pdb: Any, /, *args: Any, **kwargs: Any) -> None:
        original(pdb, *args, **kwargs)
        if not pdb.use_rawinput:  # pdb turns it off when it is given streams
            return
        if descriptor := open_console():
            pdb.stdout = os.fdopen(descriptor, "w", buffering=1, closefd=False)
            pdb.use_rawinput = False
        elif type(pdb).__module__.startswith("torch."):
            _keep_readline(pdb)

    if descriptor := open_console():
        os.set_inheritable(descriptor, False)
    hooks.add(hooks.Hook.DEBUGGER, initialise)


def _keep_readline(pdb: Any) -> None:
    """torch opens stdin again, and `input()` edits lines only on descriptor 0."""
    prepare = pdb.preloop

    def prepare_with_first_stdin() -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            first: Any = sys.__stdin__
            if first.isatty() and os.path.sameopenfile(first.fileno(), sys.stdin.fileno()):
                sys.stdin = first
        prepare()

    pdb.preloop = prepare_with_first_stdin

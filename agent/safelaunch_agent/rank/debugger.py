"""Makes pdb in a rank work as it does in plain Python."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from safelaunch_agent.rank import descriptors, hooks


def install(console: tuple[int, tuple[int, int]] | None) -> None:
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

"""Shows pdb's prompt on a rank whose output is filtered out or sent to a file."""

import os
from collections.abc import Callable
from typing import Any

from safelaunch_agent.rank import descriptors, hooks


def connect_to(console_fd: int, identity: tuple[int, int]) -> None:
    def is_open() -> bool:
        return descriptors.identity(console_fd) == identity

    def initialise(original: Callable[..., None], pdb: Any, /, *args: Any, **kwargs: Any) -> None:
        original(pdb, *args, **kwargs)
        if pdb.use_rawinput and is_open():  # pdb turns it off when it is given streams
            pdb.stdout = os.fdopen(console_fd, "w", buffering=1, closefd=False)
            pdb.use_rawinput = False

    if is_open():
        os.set_inheritable(console_fd, False)
        hooks.add(hooks.Hook.DEBUGGER, initialise)

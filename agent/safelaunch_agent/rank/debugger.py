"""Shows pdb's prompt on a rank whose output is filtered out or sent to a file."""

import functools
import os
from types import ModuleType
from typing import Any

from safelaunch_agent.import_hooks import after_import


def connect_to(console_fd: int) -> None:
    try:
        os.set_inheritable(console_fd, False)
    except OSError:  # a wrapper has closed it
        return

    def hook(pdb: ModuleType) -> None:
        initialise = pdb.Pdb.__init__

        @functools.wraps(initialise)
        def initialise_on_console(self: Any, *args: Any, **kwargs: Any) -> None:
            initialise(self, *args, **kwargs)
            if self.use_rawinput:  # which pdb turns off when it is given streams
                self.stdout = os.fdopen(console_fd, "w", buffering=1, closefd=False)
                self.use_rawinput = False

        pdb.Pdb.__init__ = initialise_on_console

    after_import("pdb", hook)

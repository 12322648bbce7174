"""Lets a loader's worker show its stack, in its rank's files."""

import contextlib
import faulthandler
import os
from collections.abc import Callable


def set_handlers(config: str, set_torchs: Callable[[], None]) -> None:
    """torch's own handlers for a crash show no stack. Ours go on top, and pass the signal on."""
    import json  # torch has loaded it

    own, flags = json.loads(config), os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC
    faulthandler.disable()
    set_torchs()
    with contextlib.suppress(OSError):  # the worker may have outlived its job
        faulthandler.enable(os.open(own["crash_file"], flags))
        faulthandler.register(own["stack_signal"], os.open(own["stack_file"], flags))

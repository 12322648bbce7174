"""Lets a script `fsync` its stdout, which is SLURM's file under torchrun and a pipe under us."""

import errno
from collections.abc import Callable
from typing import Any

from safelaunch_agent.rank import descriptors, hooks


def allow() -> None:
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

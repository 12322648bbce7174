"""A drop-in replacement for torchrun whose jobs always end cleanly.

No script needs to import this. What it offers a rank does nothing under torchrun or plain Python.
"""

import contextlib
import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsIndex

from safelaunch_agent.rank import progress as _progress

__all__ = [
    "elastic_launch",
    "heartbeat",
    "lightning_callback",
    "section",
    "stop_requested",
    "trainer_callback",
]
__version__ = "0.1.0"


def heartbeat(step: SupportsIndex | None = None) -> None:
    """Tell `--hang-timeout` of progress that no collective shows. Reports name the last `step`."""
    if step is not None and (number := operator.index(step)) != _progress.step:
        _progress.step = number
        _progress.note_step(source=0)
    _progress.beats += 1


@contextlib.contextmanager
def section(name: str, timeout: float | None = None) -> Iterator[None]:
    """A phase that reports name, and that ends the job if it takes over `timeout` seconds.

    Inside, `timeout` takes the place of `--hang-timeout`. With 0, neither applies.
    """
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"timeout is {timeout!r}; give a number of seconds, 0 or more")
    number = _progress.enter_section(
        str(name), None if timeout is None else float(timeout or math.inf)
    )
    try:
        yield
    finally:
        _progress.leave_section(number)


def stop_requested() -> bool:
    """Whether to save and end, because the time limit is near or the job is being stopped.

    It turns true on the same call on every rank, so call it equally often on all: once a step.
    """
    return _progress.poll_stop is not None and _progress.poll_stop()


def trainer_callback() -> Any:
    """For Hugging Face's `Trainer`: once `stop_requested()`, it saves and ends the script."""
    from safelaunch import callbacks

    return callbacks.for_transformers()


def lightning_callback(path: str | os.PathLike[str] | None = None) -> Any:
    """For Lightning's `Trainer`: once `stop_requested()`, it saves and ends the script.

    It saves to `path`, or else to `last.ckpt` in the folder of the trainer's `ModelCheckpoint`.
    """
    from safelaunch import callbacks

    return callbacks.for_lightning(path)


def elastic_launch(
    config: Any, entrypoint: Callable[..., Any] | str, *, options: Sequence[str] = ()
) -> Callable[..., dict[int, Any]]:
    """Stands in for torch's, and takes its `LaunchConfig`. `options` are safelaunch's own.

    Call the result with the entry point's arguments. That returns each rank's value by its rank, or
    raises `ChildFailedError`.
    """
    if isinstance(options, str):
        raise TypeError(f"options is a string; give a list, such as {options.split()}")

    def run(*args: Any) -> dict[int, Any]:
        from safelaunch.torch_api.launch import launch

        return launch(config, entrypoint, args, list(map(str, options)), os.environ)

    return run

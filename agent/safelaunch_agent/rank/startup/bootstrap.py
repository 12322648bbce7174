"""Decides when a Python begins to speak for its rank, and starts our part in it.

A rank is a tree of processes. A Python with no other above it starts at once. One beneath it, as a
subprocess or a fork, is mostly a helper such as a loader's worker, and starts only if it joins the
job's process group. Until then it pays for this file, which therefore imports next to nothing.
"""

import atexit
import os
import sys
from collections.abc import Callable
from functools import partial

from safelaunch_agent.rank.startup.import_hooks import after_import

_at_exit: list[Callable[[], None]] = []


def _run_at_exit() -> None:
    if _at_exit:
        _at_exit[-1]()  # a fork has its parent's too


atexit.register(_run_at_exit)  # exit handlers run last to first, so this follows all the script's


def prepare() -> None:
    """What must come before any of the script's imports, also those of `--preload`."""
    from safelaunch_agent.rank import hooks
    from safelaunch_agent.rank.ending import exit_status

    exit_status.watch()
    for hook in hooks.IN_TORCH:
        hooks.install(hook)


def start_now(config: str, modules_before: set[str]) -> None:
    _start(config, modules_before, nested=False)
    os.register_at_fork(after_in_child=lambda: _start_on_joining(config))


def start_if_it_joins(config: str, modules_before: set[str]) -> None:
    from safelaunch_agent.rank.startup import own_imports

    after_import("torch.distributed.distributed_c10d", lambda _: _start_on_joining(config))
    own_imports.hide(modules_before)


def _start_on_joining(config: str) -> None:
    from safelaunch_agent.rank import hooks
    from safelaunch_agent.rank.evidence import dump_files

    inherited = hooks.handlers.get(hooks.Hook.RENDEZVOUS)

    def rendezvous(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        from safelaunch_agent.rank.startup import joining

        handler = inherited
        if joining.is_for_job(config, *args, **kwargs):
            try:
                _start(config, set(sys.modules), nested=True)
                handler = hooks.handlers[hooks.Hook.RENDEZVOUS]
            except Exception:  # the variables may have outlived their job, or left its machine
                pass
        return handler(original, *args, **kwargs) if handler else original(*args, **kwargs)

    hooks.handlers[hooks.Hook.RENDEZVOUS] = rendezvous
    hooks.handlers[hooks.Hook.WORKER_START] = partial(dump_files.set_workers_handlers, config)
    for hook in hooks.IN_TORCH:
        hooks.install(hook)


def _start(config: str, modules_before: set[str], nested: bool) -> None:
    from safelaunch_agent.rank.startup import own_imports

    try:
        from safelaunch_agent.rank.startup import parts

        _at_exit.append(parts.start(config, nested))
        prepare()
    finally:
        own_imports.hide(modules_before)

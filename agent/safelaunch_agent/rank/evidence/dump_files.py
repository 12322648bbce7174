"""faulthandler's files, for when our thread cannot answer: the GIL is held, or the rank crashes."""

import contextlib
import faulthandler
import os
from collections.abc import Callable

from safelaunch_agent.model.rank_messages import RankConfig
from safelaunch_agent.rank.descriptors import OwnDescriptor
from safelaunch_agent.rank.timing import loader_workers


class DumpFiles:
    def __init__(self, config: RankConfig) -> None:
        self._config = config
        self._files: dict[str, OwnDescriptor] = {}
        with contextlib.suppress(OSError):  # a full disk costs only these stacks
            faulthandler.register(config.stack_signal, self._open(config.stack_file))
            if not faulthandler.is_enabled():  # else the user wants the crash on stderr
                faulthandler.enable(self._open(config.crash_file))

    def reopen_if_closed(self) -> None:
        """Under the same number, since the script may have given faulthandler a file of its own."""
        for path, file in list(self._files.items()):
            if file.is_intact:
                continue
            with contextlib.suppress(OSError):
                if self._open(path, file.number) == file.number:
                    continue
            del self._files[path]  # a dump would now land in one of the script's files
            if path == self._config.stack_file:
                faulthandler.unregister(self._config.stack_signal)
            else:
                faulthandler.disable()

    def _open(self, path: str, number: int | None = None) -> int:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_CLOEXEC
        self._files[path] = OwnDescriptor(os.open(path, flags, 0o600), number)
        return self._files[path].number


def set_workers_handlers(config: str, set_torchs: Callable[[], None]) -> None:
    """In a loader's worker. torch's show no stack, so ours go on top, and pass the signal on."""
    import json  # torch has loaded it

    own, flags = json.loads(config), os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC
    faulthandler.disable()
    set_torchs()
    with contextlib.suppress(OSError):  # the worker may have outlived its job
        faulthandler.enable(os.open(own["crash_file"], flags))
        faulthandler.register(own["stack_signal"], os.open(own["stack_file"], flags))
    loader_workers.serve(*own["workers_files"])

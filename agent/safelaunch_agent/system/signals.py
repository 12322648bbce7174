"""For our processes that have no asyncio: they wait for children, and pass signals on."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from safelaunch_agent.system import linux


class CaughtSignals:
    """To be selected on, beside other descriptors. It is also ready when a child has changed."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self._pipe, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        # A handler, since children would inherit an "ignore".
        self._earlier = {
            number: signal.signal(number, lambda *_: None)
            for number in (signal.SIGCHLD, *linux.not_ignored(numbers))
        }
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD, *numbers])

    def fileno(self) -> int:
        return self._pipe

    def take(self) -> list[int]:
        """Once it is ready."""
        return [number for number in os.read(self._pipe, 256) if number != signal.SIGCHLD]

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        os.close(self._pipe)
        os.close(self._wakeup)


def start_child(
    command: Sequence[str], variables: Mapping[str, str], at_our_death: int, close_fds: bool = True
) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that Ctrl-C reaches it once, through us."""
    parent = os.getpid()
    return subprocess.Popen(
        command,
        env=variables,
        close_fds=close_fds,
        start_new_session=True,
        preexec_fn=lambda: linux.signal_at_parents_death(at_our_death, parent),
    )

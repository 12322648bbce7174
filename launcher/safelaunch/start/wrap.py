"""`--wrap`: runs a command beneath which torchrun is safelaunch, and passes signals on.

We stay, and do not exec, to say so if it never launches. Each launch connects to a socket of ours
for as long as it lasts.
"""

import contextlib
import json
import os
import secrets
import select
import signal
import socket
import struct
import subprocess
from collections.abc import Sequence

from safelaunch.cli import parser, recovery_settings, settings
from safelaunch.cli.options import Options
from safelaunch.torch_api import wrapped
from safelaunch_agent.model.job_spec import FORWARDED_SIGNALS
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import warning
from safelaunch_agent.model.wording import exit_code
from safelaunch_agent.output.console import say_now
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.slurm.step import Step
from safelaunch_agent.system.signals import CaughtSignals, start_child

CREDENTIALS = struct.Struct("3i")  # pid, uid and gid


class Launches:
    def __init__(self) -> None:
        self.address = f"\0safelaunch-wrap-{secrets.token_hex(8)}"  # no file, so none is left
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._callers: dict[socket.socket, int] = {}
        self.any_came = False

    def running(self) -> list[int]:
        """The pids of their callers."""
        with contextlib.suppress(BlockingIOError):
            while True:
                caller, _ = self._listener.accept()
                credentials = caller.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size
                )
                pid, uid, _ = CREDENTIALS.unpack(credentials)
                if uid == os.geteuid():
                    self._callers[caller], self.any_came = pid, True
        for ended in select.select(list(self._callers), [], [], 0)[0]:
            del self._callers[ended]
        return list(self._callers.values())

    def descriptors(self) -> list[int]:
        return [each.fileno() for each in (self._listener, *self._callers)]


def run(options: Options, arguments: Sequence[str]) -> int:
    if not (command := options.command):
        raise LaunchError(
            "--wrap needs a command; try: safelaunch --wrap accelerate launch train.py"
        )
    own = list(arguments[: -len(command)])
    del own[-2 if own[-1] == "--" else -1 :]
    parser.parse_own(own)
    if options.recover:
        allocation, step = (
            Allocation.from_environment(os.environ),
            Step.from_environment(os.environ),
        )
        recovery_settings.check(options, allocation, step)

    launches, stop_signals = Launches(), settings.stop_signals(options)
    signals = CaughtSignals([*stop_signals, *FORWARDED_SIGNALS])
    process, was_stopped = _start(command, launches.address, own), False
    # A shell dies of a signal at once, while the ranks beneath it still save.
    while any([process.poll() is None, launches.running()]):
        ready, _, _ = select.select([signals.fileno(), *launches.descriptors()], [], [])
        if signals.fileno() in ready:
            for number in signals.take():
                was_stopped |= number in stop_signals
                _pass_on(number, process.pid, launches.running(), number in stop_signals)
    if not (launches.any_came or was_stopped):
        say_now(
            warning(
                f"{command[0]} has ended without calling torchrun here, so safelaunch had no "
                "part in it; it may have run a single process, or a Python that lacks safelaunch"
            )
        )
    return exit_code(process.returncode)


def _start(command: Sequence[str], address: str, own: Sequence[str]) -> "subprocess.Popen[bytes]":
    path = os.pathsep.join(filter(None, [wrapped.SITE_FOLDER, os.environ.get("PYTHONPATH")]))
    variables = {wrapped.VARIABLE: json.dumps([address, own]), "PYTHONPATH": path}
    try:
        return start_child(command, os.environ | variables, signal.SIGTERM, close_fds=False)
    except OSError as error:
        mend = "our own options go before --wrap" if command[0].startswith("-") else "check PATH"
        raise LaunchError(f"cannot run {command[0]}: {error.strerror}; {mend}") from None


def _pass_on(number: int, command: int, callers: Sequence[int], stops: bool) -> None:
    """A stop goes to the whole group, as from a terminal. USR1 would kill a shell on its way."""
    for pid in callers:
        with contextlib.suppress(ProcessLookupError):
            if not stops or os.getpgid(pid) != command:
                os.kill(pid, number)
    with contextlib.suppress(ProcessLookupError):
        if stops:
            os.killpg(command, number)
        elif not callers:
            os.kill(command, number)

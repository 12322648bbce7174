"""Starts one agent on each node of a SLURM allocation, through srun."""

import contextlib
import hmac
import secrets
import selectors
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from safelaunch.cli import settings
from safelaunch.start import srun_plan
from safelaunch.start.request import Request
from safelaunch.start.srun_plan import Srun
from safelaunch_agent.model.job_spec import FORWARDED_SIGNALS, Rendezvous
from safelaunch_agent.model.notices import warning
from safelaunch_agent.model.timeouts import LAST_MOMENT
from safelaunch_agent.model.wording import exit_code, signal_name
from safelaunch_agent.net import ip, slurm_proxy
from safelaunch_agent.output.console import say_now
from safelaunch_agent.slurm import commands
from safelaunch_agent.slurm.allocation import Allocation
from safelaunch_agent.system.signals import CaughtSignals, start_child

MOST_STRANGERS = 64


class HeadLink:
    """The launcher's end of `net.launcher_link`, and the loop in which it waits for srun."""

    def __init__(self, signals: Sequence[int]) -> None:
        self._listener = ip.listen(0)
        self._listener.setblocking(False)
        self.port = ip.port_of(self._listener)
        self.token = secrets.token_hex(16)
        self.exit_code: int | None = None
        self._head: socket.socket | None = None
        self._is_in_haste = False
        self._strangers: dict[socket.socket, bytes] = {}
        self._signals = CaughtSignals(signals)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._signals, selectors.EVENT_READ)
        self._selector.register(self._listener, selectors.EVENT_READ)

    def signals_until_exit_of(
        self, srun: "subprocess.Popen[bytes]", patience: float
    ) -> Iterator[int]:
        """The head leaves last, so an agent that stays for `patience` after it must be frozen."""
        while srun.poll() is None:
            head_has_left = self.exit_code is not None and not self._head
            wait = LAST_MOMENT if self._is_in_haste else min(patience, 3600)
            if not (ready := self._selector.select(wait if head_has_left else None)):
                srun.terminate()
            for key, _ in ready:
                if key.fileobj is self._signals:
                    yield from self._signals.take()
                elif key.fileobj is self._listener and self._listener.fileno() >= 0:
                    self._accept()
                elif isinstance(key.fileobj, socket.socket) and key.fileobj.fileno() >= 0:
                    self._read(key.fileobj)
        if self._head:
            self._read(self._head)

    def note_stop(self) -> None:
        """After the verdict, it ends the wait for a frozen agent."""
        self._is_in_haste |= self.exit_code is not None

    def pass_on(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            if self._head:
                return bool(self._head.send(bytes([number])))
        return self.exit_code is not None

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ)
            self._strangers[connection] = b""
            if len(self._strangers) > MOST_STRANGERS:
                self._drop(next(iter(self._strangers)))

    def _read(self, connection: socket.socket) -> None:
        known = self._strangers.get(connection, b"")
        try:
            data = connection.recv(len(self.token) - len(known))
        except OSError:
            data = b""
        if not data:
            self._drop(connection)
        elif connection is self._head:
            self.exit_code = data[0]
        elif hmac.compare_digest(known + data, self.token.encode()):
            del self._strangers[connection]
            self._head = connection
            for other in (self._listener, *self._strangers):  # so the token is good only once
                self._drop(other)
        else:
            self._strangers[connection] = known + data

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        connection.close()
        self._strangers.pop(connection, None)
        if connection is self._head:
            self._head = None


def run(request: Request, allocation: Allocation) -> int:
    planned, size, name = srun_plan.plan(request, allocation), request.size, request.options.rdzv_id
    if request.options.dry_run:
        spec = request.spec(Rendezvous(size.least, size.most, name, name), planned.options)
        return request.show(spec, f"the agents are started with:\n  {planned.describe()}")

    stop_signals = settings.stop_signals(request.options)
    link = HeadLink([*stop_signals, *FORWARDED_SIGNALS])
    process = _start(planned, link, allocation.job_id)
    for number in link.signals_until_exit_of(process, request.timeouts.last_straggler):
        if number in stop_signals:
            link.note_stop()
        passed_on = link.pass_on(number) or commands.signal_step(
            allocation.plain_id, planned.step_name, number
        )
        if not passed_on and number in stop_signals:
            say_now(f"stopped: received {signal_name(number)} while no step was running")
            process.terminate()
            process.wait()
            return 128 + number
    if request.options.agent_prefix and link.exit_code is None and not process.returncode:
        say_now(warning("no agent has reported; check that --agent-prefix runs its arguments"))
    # srun gives the highest code of all, which may be that of a node that the job did without.
    return exit_code(process.returncode) if link.exit_code is None else link.exit_code


def _start(planned: Srun, link: HeadLink, job: str) -> "subprocess.Popen[bytes]":
    may_be_contained = planned.options.srun_args or planned.options.agent_prefix
    for_proxy = ip.listen(0) if may_be_contained else None
    proxy_port = ip.port_of(for_proxy) if for_proxy else None
    handed = replace(planned.handover, port=link.port, token=link.token, proxy_port=proxy_port)
    process = start_child(planned.command, planned.environment(handed), signal.SIGTERM)
    if for_proxy:
        slurm_proxy.serve(for_proxy, handed.secret, job)
    return process

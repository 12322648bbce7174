"""Becomes the head, or finds it."""

import asyncio
import contextlib
import os
import socket
from dataclasses import dataclass, replace

from safelaunch_agent.model.greeting import Greeting, Secret
from safelaunch_agent.model.incidents import EXIT_FAILURE
from safelaunch_agent.model.job_spec import Rendezvous
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import Reminder, Sayer, warning
from safelaunch_agent.model.wording import host_and_port
from safelaunch_agent.net import ip, named_port, tunnel
from safelaunch_agent.slurm import config
from safelaunch_agent.slurm.step import launch_node_address
from safelaunch_agent.system import clock
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import in_thread

SHORTEST_PAUSE, LONGEST_PAUSE = 0.02, 0.5
OTHER_PORT = "choose another with --master-port or --rdzv-endpoint"
IS_HOST = "if no node does, as behind NAT or a service, one needs --rdzv-conf is_host=1"
STORES_PORT = (
    "the store needs another port too, unless you give --master-port in place of --rdzv-endpoint"
)


@dataclass(frozen=True)
class HeadHere:
    listener: socket.socket | None  # None for a job that nobody can join, and that names no port


@dataclass(frozen=True)
class HeadThere:
    address: str
    port: int
    greeting: Greeting
    tunnel: tuple[str, int] | None = None

    @property
    def control(self) -> tuple[str, int]:
        return self.tunnel or (self.address, self.greeting.control_port)


class Mismatch(LaunchError):
    """There is a head, but we cannot join it. `why` is for that head's log."""

    def __init__(self, head: HeadThere, text: str, why: str) -> None:
        super().__init__(text, EXIT_FAILURE)
        self.head, self.why = head, why


class _Unresolved(OSError):
    pass


class HeadSearch:
    def __init__(
        self,
        rendezvous: Rendezvous,
        timeout: float,
        say: Sayer,
        secret: Secret,
    ) -> None:
        self._secret = secret
        self._rendezvous = rendezvous
        self._timeout = timeout
        self._say = say
        self._where = host_and_port(rendezvous.host, rendezvous.ports[0])
        self._answers: dict[str, OSError] = {}
        self._from_slurm: list[str] | None = None
        self._is_elsewhere = False  # this node would host, if the address were its own

    async def find_head(self) -> HeadHere | HeadThere:
        rendezvous = self._rendezvous
        if rendezvous.listener_fd is not None:
            return HeadHere(socket.socket(fileno=rendezvous.listener_fd))
        if rendezvous.max_nodes == 1 and not rendezvous.head_runs_alone:
            return HeadHere(self._listen_or_fail() if rendezvous.static else None)
        if rendezvous.is_head and len(rendezvous.ports) > 1:
            return HeadHere(self._listen_or_fail())
        search = asyncio.ensure_future(self._search())
        reminder = Reminder(clock.now())
        try:
            while not (await asyncio.wait([search], timeout=LONGEST_PAUSE))[0]:
                waited = clock.now() - reminder.since
                if waited >= self._timeout:
                    text = f"gave up {self._describe_wait(waited)}\n  try: {self._advise()}"
                    raise LaunchError(text, EXIT_FAILURE)
                if reminder.due(clock.now()):
                    self._say(self._describe_wait(waited))
            found = search.result()
        finally:
            search.cancel()
        return await self._find_way_to(found) if isinstance(found, HeadThere) else found

    async def find_rival(self, own_id: str) -> HeadThere | None:
        """Node rank 0 hosts whatever the address says, so another node rank 0 may be there."""
        pause = SHORTEST_PAUSE
        while not any(map(ip.is_local, addresses := await self._resolve())):
            try:
                head = await self._ask_everywhere(addresses)
            except LaunchError:
                return None
            if head:
                return await self._find_way_to(head) if head.greeting.head_id != own_id else None
            await asyncio.sleep(pause := min(2 * pause, 10 * LONGEST_PAUSE))
        return None

    async def _search(self) -> HeadHere | HeadThere:
        rendezvous, pause, failed_binds = self._rendezvous, SHORTEST_PAUSE, 0
        while True:
            addresses = [] if rendezvous.is_head else await self._resolve()
            here = rendezvous.host == HOST or any(map(ip.is_local, addresses))
            self._is_elsewhere = rendezvous.is_head is None and not here
            if rendezvous.is_head or (rendezvous.is_head is None and here):
                if listener := self._listen():
                    return HeadHere(listener)
                failed_binds += 1
                addresses = await self._resolve()
            if head := await self._ask_everywhere(addresses):
                return head
            # A refusal may mean that the port's owner has just left, or is about to listen.
            if failed_binds > (5 if self._all_refuse() else 0):
                raise self._busy()
            await asyncio.sleep(pause := min(1.5 * pause, LONGEST_PAUSE))

    def _listen(self) -> socket.socket | None:
        rendezvous = self._rendezvous
        only_on = ip.loopback_for(rendezvous.host) if rendezvous.loopback_only else None
        for port in rendezvous.ports:
            try:
                return ip.listen(port, only_on)
            except OSError as error:
                if not ip.is_busy(error):
                    reason = os.strerror(error.errno or 0)
                    text = f"cannot listen on port {port} ({reason}); {OTHER_PORT}"
                    raise LaunchError(text, EXIT_FAILURE) from None
        return None

    def _listen_or_fail(self) -> socket.socket:
        if listener := self._listen():
            return listener
        raise self._busy()

    def _busy(self) -> LaunchError:
        port = self._rendezvous.ports[0]
        return LaunchError(f"port {port} is already in use on {HOST}; {OTHER_PORT}", EXIT_FAILURE)

    async def _resolve(self) -> list[str]:
        host = self._rendezvous.host
        try:
            addresses = await in_thread(ip.resolve, host)
        except (OSError, UnicodeError) as error:
            self._answers.setdefault(host, _Unresolved(f"the name does not resolve: {error}"))
            return await self._ask_slurm()
        self._answers.pop(host, None)
        return addresses

    async def _ask_slurm(self) -> list[str]:
        if self._from_slurm is None and self._rendezvous.host_is_slurms:
            self._from_slurm = list(filter(None, [launch_node_address()]))
            if address := await in_thread(config.address_of, self._rendezvous.host):
                with contextlib.suppress(OSError):
                    self._from_slurm = await in_thread(ip.resolve, address)
        return self._from_slurm or []

    async def _ask_everywhere(self, addresses: list[str]) -> HeadThere | None:
        questions = [
            asyncio.ensure_future(self._ask(address, port))
            for address in addresses
            for port in self._rendezvous.ports
        ]
        rendezvous, mismatch = self._rendezvous, None
        try:
            for question in asyncio.as_completed(questions):
                answer = await question
                if isinstance(answer, HeadThere):
                    return answer
                if answer and len(rendezvous.ports) == 1:
                    raise answer
                # Among several ports, one that belongs to another job is just not the one. One that
                # claims to be ours may be a stranger's, so the others are heard first.
                if isinstance(answer, Mismatch) and answer.head.greeting.is_of(rendezvous.job_id):
                    mismatch = answer
        finally:
            for pending in questions:
                pending.cancel()
        if mismatch:
            raise mismatch
        return None

    async def _ask(self, address: str, port: int) -> HeadThere | LaunchError | None:
        """The head; or why this port will never lead to it; or None for not yet."""
        try:
            greeting = await named_port.fetch_greeting(address, port)
        except named_port.ForeignStore:
            text = f"{self._where} is already in use by another job's store; {OTHER_PORT}"
            return LaunchError(text, EXIT_FAILURE)
        except OSError as error:
            if port == self._rendezvous.ports[0]:
                self._answers[address] = error
            return None
        job_id = self._rendezvous.job_id
        if objection := greeting.objection(job_id, self._secret, self._where):
            return Mismatch(HeadThere(address, port, greeting), *objection)
        return HeadThere(address, port, greeting)

    async def _find_way_to(self, head: HeadThere) -> HeadThere:
        """The name may be that of a proxy or a Kubernetes Service, which passes one port on."""
        control_port, error = head.greeting.control_port, None
        for address in dict.fromkeys([head.greeting.address or head.address, head.address]):
            if (error := await named_port.try_connecting(address, control_port)) is None:
                return replace(head, address=address)
        assert error
        blocked = f"{HOST} cannot reach port {control_port} of {head.address} ({_reason(error)})"
        notice = f"{blocked}, so it talks to the head through port {head.port}"
        self._say(notice if self._rendezvous.static else warning(f"{notice}; {STORES_PORT}"))
        way = tunnel.open_to((head.address, head.port), named_port.TUNNEL_REQUEST)
        return replace(head, tunnel=way)

    def _all_refuse(self) -> bool:
        return all(isinstance(each, ConnectionRefusedError) for each in self._answers.values())

    def _describe_wait(self, waited: float) -> str:
        answers = "; ".join(
            f"{address}: {_reason(each)}" for address, each in self._answers.items()
        )
        wait = f"waiting for the head at {self._where} for {waited:.0f} s"
        wait += f" ({answers or 'no answer yet'})"
        if self._is_elsewhere:
            wait += f"; {HOST} does not take that address for its own, and {IS_HOST}"
        return wait

    def _advise(self) -> str:
        if any(isinstance(each, _Unresolved) for each in self._answers.values()):
            return f"correct the name, or give an address that {HOST} can reach"
        if self._answers and self._all_refuse():
            return "nothing listens there, so read the head's log, and compare its address and port"
        return f"check that the address is the head's, and that {HOST} may reach its port"


def _reason(error: OSError) -> str:
    return os.strerror(error.errno).lower() if error.errno else str(error)

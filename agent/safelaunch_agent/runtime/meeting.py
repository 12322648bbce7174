"""Becomes the head, or finds it."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass

from safelaunch_agent.protocol.incidents import EXIT_FAILURE
from safelaunch_agent.protocol.messages import PROTOCOL_VERSION, Greeting
from safelaunch_agent.protocol.reminder import Reminder
from safelaunch_agent.protocol.wording import host_and_port
from safelaunch_agent.runtime import door, network, slurm_commands
from safelaunch_agent.runtime.spec import LaunchError, Rendezvous
from safelaunch_agent.runtime.tasks import in_thread

SHORTEST_PAUSE, LONGEST_PAUSE = 0.02, 0.5
OTHER_PORT = "choose another with --master-port or --rdzv-endpoint"


@dataclass(frozen=True)
class HeadHere:
    listener: socket.socket | None  # None for a job that nobody can join, and that names no port


@dataclass(frozen=True)
class HeadThere:
    address: str
    port: int
    greeting: Greeting


class Mismatch(LaunchError):
    """There is a head, but we cannot join it. `why` is for that head's log."""

    def __init__(self, head: HeadThere, text: str, why: str) -> None:
        super().__init__(text, EXIT_FAILURE)
        self.head, self.why = head, why


class Meeting:
    def __init__(
        self,
        rendezvous: Rendezvous,
        timeout: float,
        say: Callable[[str], None],
        clock: Callable[[], float],
        secured: bool,
    ) -> None:
        self._secured = secured
        self._rendezvous = rendezvous
        self._timeout = timeout
        self._say = say
        self._clock = clock
        self._where = host_and_port(rendezvous.host, rendezvous.ports[0])
        self._answers: dict[str, str] = {}
        self._from_slurm: list[str] | None = None

    async def find_head(self) -> HeadHere | HeadThere:
        rendezvous = self._rendezvous
        if rendezvous.listener_fd is not None:
            return HeadHere(socket.socket(fileno=rendezvous.listener_fd))
        if rendezvous.max_nodes == 1:
            return HeadHere(self._listen_or_fail() if rendezvous.static else None)
        if rendezvous.is_head and len(rendezvous.ports) > 1:
            return HeadHere(self._listen_or_fail())
        search = asyncio.ensure_future(self._search())
        reminder = Reminder(self._clock())
        try:
            while not (await asyncio.wait([search], timeout=LONGEST_PAUSE))[0]:
                waited = self._clock() - reminder.since
                if waited >= self._timeout:
                    raise LaunchError(f"gave up {self._describe_wait(waited)}", EXIT_FAILURE)
                if reminder.due(self._clock()):
                    self._say(self._describe_wait(waited))
            return search.result()
        finally:
            search.cancel()

    async def find_rival(self, own_id: str) -> HeadThere | None:
        """Node rank 0 hosts whatever the address says, so another node rank 0 may be there."""
        pause = SHORTEST_PAUSE
        while not any(map(network.is_local, addresses := await self._resolve())):
            try:
                head = await self._knock_everywhere(addresses)
            except LaunchError:
                return None
            if head:
                return head if head.greeting.head_id != own_id else None
            await asyncio.sleep(pause := min(2 * pause, 10 * LONGEST_PAUSE))
        return None

    async def _search(self) -> HeadHere | HeadThere:
        rendezvous, pause, failed_binds = self._rendezvous, SHORTEST_PAUSE, 0
        while True:
            addresses = [] if rendezvous.is_head else await self._resolve()
            here = rendezvous.host == socket.gethostname() or any(map(network.is_local, addresses))
            if rendezvous.is_head or (rendezvous.is_head is None and here):
                if listener := self._listen():
                    return HeadHere(listener)
                failed_binds += 1
                addresses = await self._resolve()
            if head := await self._knock_everywhere(addresses):
                return head
            # A refusal may mean that the port's owner has just left, or is about to listen.
            refused = all("refused" in answer for answer in self._answers.values())
            if failed_binds > (5 if refused else 0):
                raise self._busy()
            await asyncio.sleep(pause := min(1.5 * pause, LONGEST_PAUSE))

    def _listen(self) -> socket.socket | None:
        rendezvous = self._rendezvous
        only_on = network.loopback_for(rendezvous.host) if rendezvous.loopback_only else None
        for port in rendezvous.ports:
            try:
                return network.listen(port, only_on)
            except OSError as error:
                if not network.is_busy(error):
                    reason = os.strerror(error.errno or 0)
                    text = f"cannot listen on port {port} ({reason}); {OTHER_PORT}"
                    raise LaunchError(text, EXIT_FAILURE) from None
        return None

    def _listen_or_fail(self) -> socket.socket:
        if listener := self._listen():
            return listener
        raise self._busy()

    def _busy(self) -> LaunchError:
        port, host = self._rendezvous.ports[0], socket.gethostname()
        return LaunchError(f"port {port} is already in use on {host}; {OTHER_PORT}", EXIT_FAILURE)

    async def _resolve(self) -> list[str]:
        host = self._rendezvous.host
        try:
            addresses = await in_thread(network.resolve, host)
        except (OSError, UnicodeError) as error:
            self._answers.setdefault(host, f"the name does not resolve: {error}")
            return await self._ask_slurm()
        self._answers.pop(host, None)
        return addresses

    async def _ask_slurm(self) -> list[str]:
        if self._from_slurm is None and self._rendezvous.host_is_slurms:
            self._from_slurm = list(filter(None, [os.environ.get("SLURM_LAUNCH_NODE_IPADDR")]))
            if address := await in_thread(slurm_commands.address_of, self._rendezvous.host):
                with contextlib.suppress(OSError):
                    self._from_slurm = await in_thread(network.resolve, address)
        return self._from_slurm or []

    async def _knock_everywhere(self, addresses: list[str]) -> HeadThere | None:
        knocks = [
            asyncio.ensure_future(self._knock(address, port))
            for address in addresses
            for port in self._rendezvous.ports
        ]
        try:
            for knock in asyncio.as_completed(knocks):
                answer = await knock
                if isinstance(answer, HeadThere):
                    return answer
                # Among several ports, one that belongs to a stranger is just not the one.
                if answer and len(self._rendezvous.ports) == 1:
                    raise answer
        finally:
            for pending in knocks:
                pending.cancel()
        return None

    async def _knock(self, address: str, port: int) -> HeadThere | LaunchError | None:
        """The head; or why this port will never lead to it; or None for not yet."""
        try:
            greeting = await door.knock(address, port)
        except door.ForeignStore:
            text = f"{self._where} is already in use by another job's store; {OTHER_PORT}"
            return LaunchError(text, EXIT_FAILURE)
        except OSError as error:
            if port == self._rendezvous.ports[0]:
                reason = os.strerror(error.errno).lower() if error.errno else str(error)
                self._answers[address] = reason
            return None
        if mismatch := self._compare(HeadThere(address, port, greeting)):
            if greeting.job_id == self._rendezvous.job_id:  # then no other port will do
                raise mismatch
            return mismatch
        # The name may be that of a proxy or a Kubernetes Service, which passes only this port on.
        own = greeting.address or address
        reachable = own == address or not await door.try_connecting(own, greeting.control_port)
        return HeadThere(own if reachable else address, port, greeting)

    def _compare(self, head: HeadThere) -> Mismatch | None:
        greeting, ours = head.greeting, self._rendezvous.job_id
        if greeting.job_id != ours:
            text = (
                f"{self._where} is already in use by the job with --rdzv-id {greeting.job_id!r}, "
                f"and ours is {ours!r}; give each job a port of its own"
            )
            return Mismatch(head, text, f"it belongs to the job with --rdzv-id {ours[:200]!r}")
        if greeting.version != PROTOCOL_VERSION:
            versions = f"protocol {PROTOCOL_VERSION}, and the head {greeting.version}"
            text = f"this safelaunch speaks {versions}; install the same on every node"
            return Mismatch(head, text, f"its safelaunch speaks {versions}")
        if greeting.secured != self._secured:
            who = (
                "the head has a secret and this node has none"
                if greeting.secured
                else "this node has a secret and the head has none"
            )
            text = f"{who}; give all nodes the same SAFELAUNCH_SECRET or --secret-file"
            return Mismatch(head, text, "it has a secret, and the head has none")
        return None

    def _describe_wait(self, waited: float) -> str:
        answers = "; ".join(f"{address}: {answer}" for address, answer in self._answers.items())
        return (
            f"waiting for the head at {self._where} for {waited:.0f} s "
            f"({answers or 'no answer yet'})"
        )

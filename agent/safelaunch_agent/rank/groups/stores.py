"""Makes the script's init find a store, and find it free of stale keys."""

import contextlib
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from safelaunch_agent.model.incidents import FRAMES_SHOWN
from safelaunch_agent.model.rank_messages import RankConfig, UnusualInit
from safelaunch_agent.model.stacks import users_frames
from safelaunch_agent.model.wording import host_and_port, printable
from safelaunch_agent.rank.evidence.stacks import to_frames
from safelaunch_agent.rank.link.agent_link import AgentLink

NOT_THE_HOST = 1  # a rank; torch has rank 0 host the store, unless it is told of an agent's


class Stores:
    def __init__(self, config: RankConfig, link: AgentLink) -> None:
        self._config = config
        self._link = link
        self._in_rendezvous = False  # the init's; an RPC agent's comes here too
        self._address: str | None = None  # of the init's store
        self._hosted: dict[int, Any] = {}
        self._store: Any = None  # the one on which the present group was made
        self._agents_store: Any = None
        self._for_clients: Any = None  # a task's script may expect its init's store at MASTER_PORT
        self._slot = self._attendance = ""
        self.is_for_whole_job = False

    def create(
        self, create: Callable[..., Any], hostname: str, port: int, *args: Any, **kwargs: Any
    ) -> Any:
        """torch takes any address for the agent's store, so nobody would host the script's own."""
        config = self._config
        if config.tasks_port is None:
            is_agents = self._means_agents_store(hostname, port)
        else:
            is_agents = port == config.tasks_port and args[1:2] == (config.world_size,)
        if self._in_rendezvous:
            self._address = host_and_port(*(config.store if is_agents else (hostname, port)))
            self.report_if_unusual(*args[:2], has_store=False)
        if is_agents:
            if config.tasks_port is not None:
                if args[0] == 0 and self._in_rendezvous:
                    self._for_clients = _try_hosting(port)
                args = (NOT_THE_HOST, *args[1:])
            self._agents_store = create(*config.store, *args, **kwargs)
            return self._agents_store
        self._host(port, *args, **kwargs)
        return create(hostname, port, *args, **kwargs)

    def report_if_unusual(self, rank: Any = None, size: Any = None, *, has_store: bool) -> None:
        """So that an init which never ends can be explained."""
        config, jobs_address = self._config, host_and_port(*self._config.store)
        if not all(type(each) is int and 0 <= each < 2**63 for each in (rank, size)):
            return  # torch will complain, or MPI will choose
        usual = config.rank, config.world_size, jobs_address
        if (rank, size, self._address or jobs_address) != usual:
            with self._link.giving_up_on_error():
                stack = reversed(list(traceback.walk_stack(sys._getframe())))
                frames = users_frames(to_frames(stack))[-FRAMES_SHOWN:]
                address = self._address and printable(self._address)
                self._link.call(UnusualInit(rank, size, address, jobs_address, has_store, frames))

    def _host(self, port: int, rank: int, *_: Any, **__: Any) -> None:
        # It lives as long as the process, or a second init would race with its closing.
        if rank == 0 and self._hosted.get(port) is None:
            self._hosted[port] = _try_hosting(port)

    def _means_agents_store(self, hostname: str, port: int) -> bool:
        """Under torchrun the rendezvous endpoint is a store too, and scripts rely on that."""
        known = [address for address in (self._config.store, self._config.endpoint) if address]
        if (hostname, port) in known:
            return True
        if all(port != known_port for _, known_port in known):
            return False
        addresses = _resolve(hostname)
        if self._config.on_head and any(map(_is_local, addresses)):
            return True
        return any(addresses & _resolve(known_host) for known_host, _ in known)

    def rendezvous(
        self, rendezvous: Callable[..., Any], url: str, *args: Any, **kwargs: Any
    ) -> Iterator[tuple[Any, int, int]]:
        """Give each generation of the default group keys of its own.

        The store counts the generations, for each rank of a group of each size. A count kept in
        the process would drift on a rank that once made a private group, or sat one out.
        """
        self.is_for_whole_job, self._in_rendezvous, self._address = False, True, None
        for store, rank, size in rendezvous(url, *args, **kwargs):
            self._in_rendezvous = False
            self.is_for_whole_job = store is self._agents_store and size == self._config.world_size
            scheme = url.partition(":")[0]
            if scheme in ("env", "tcp", "file"):
                self._store, self._slot = store, f"safelaunch/generation/{size}/{rank}"
                generation = store.add(self._slot, 0) if scheme != "file" else 0
                self._attendance = f"safelaunch/{self._config.job_nonce}/{size}/{generation}"
                # A private group on the agent's store must not leave keys for the job's own.
                if generation or (store is self._agents_store and not self.is_for_whole_job):
                    prefix = f"generation_{size}_{generation}"
                    store = sys.modules["torch.distributed"].PrefixStore(prefix, store)
                if self._store is not self._agents_store:
                    self._store.add(self._attendance, 1)
            yield store, rank, size

    def group_created(self) -> None:
        if self._store is not None:
            self._store.add(self._slot, 1)

    def group_ended(self) -> None:
        self._store = self._agents_store = self._for_clients = self._address = None
        self.is_for_whole_job = False

    def all_ranks_attended(self) -> bool:
        """On the script's own store, a group of the job's size may have other members."""
        if self._store is None or self._store is self._agents_store:
            return True
        try:
            return bool(self._store.add(self._attendance, 0) >= self._config.world_size)
        except RuntimeError:
            return False


def _try_hosting(port: int) -> Any:
    """If the port is taken, the script or its peers have started a store there themselves."""
    with contextlib.suppress(RuntimeError):
        return sys.modules["torch.distributed"].TCPStore(
            "localhost", port, is_master=True, wait_for_workers=False, multi_tenant=True
        )
    return None


def _resolve(hostname: str) -> set[str]:
    try:
        return {str(entry[4][0]) for entry in socket.getaddrinfo(hostname, None)}
    except OSError:
        return set()


def _is_local(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True

"""Runs one of torch's rendezvous handlers, only to agree on which node is the head.

It stays for the whole job, since a node that comes late learns the answer from those that know it.
"""

import contextlib
import os
import threading
import time
import warnings
from typing import Any

import msgspec

from safelaunch_agent.model.job_spec import Rendezvous
from safelaunch_agent.model.timeouts import IDLE_POLL, TIME_TO_ANSWER
from safelaunch_agent.system import helpers
from safelaunch_agent.system.helpers import Link

LAST_CALL = "3"  # a waiting node looks once a second, through a cache that lasts another
UNLIMITED_NODES = 2**20
BUILT_IN = ("c10d", "etcd", "etcd-v2")
LONGEST_DOUBT = 120.0  # if others still know the head after that, it was we who were cut off


class BackendConfig(msgspec.Struct):
    rendezvous: Rendezvous
    own_address: str  # where this node would listen as the head


class BackendAnswer(msgspec.Struct):
    """More follow: on the head an empty one for each poll, and an error if the backend fails."""

    host: str = ""
    port: int = 0
    rank: int = 0
    error: str = ""


def main() -> None:
    config, link = helpers.connect(BackendConfig, None)
    rendezvous, own_address = config.rendezvous, config.own_address
    warnings.simplefilter("ignore")
    # Or the handler starts a store for workers, and a node that comes late waits for its address.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    closers: list[Any] = []
    threading.Thread(target=_leave_with_agent, args=(link, closers), daemon=True).start()
    head, lost_head = None, rendezvous.lost_head and "{}:{}".format(*rendezvous.lost_head)
    doubts_until = time.monotonic() + LONGEST_DOUBT
    try:
        handler = _make_handler(rendezvous)
        while True:
            info = handler.next_rendezvous()
            known, head = head, _agree(info, own_address, head)
            if head == lost_head and time.monotonic() < doubts_until:
                head = None  # the word of a node that has not yet missed it
                time.sleep(IDLE_POLL)
                continue
            if known == own_address:  # a node that has lost the head keeps the meetings coming
                link.send(BackendAnswer())
            if not known:
                host, _, port = head.rpartition(":")
                link.send(BackendAnswer(host, int(port), info.rank))
                closers += [handler.shutdown] if head == own_address else []
            while not handler.num_nodes_waiting():
                if head == own_address:
                    link.send(BackendAnswer())
                time.sleep(IDLE_POLL)
    except Exception as error:
        link.send(BackendAnswer(error=f"{type(error).__name__}: {error}".partition("\n")[0]))
    os._exit(0)


def _make_handler(rendezvous: Rendezvous) -> Any:
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    backend = rendezvous.backend
    assert backend
    config, sizes = dict(backend.config), (rendezvous.min_nodes, rendezvous.max_nodes)
    if backend.name in BUILT_IN:
        # Our head does the counting and the waiting, and it must get to know the spares.
        config["last_call_timeout"], sizes = LAST_CALL, (1, UNLIMITED_NODES)
    parameters = RendezvousParameters(
        backend.name, backend.endpoint, rendezvous.job_id, *sizes, rendezvous.local_addr, **config
    )
    return registry.get_rendezvous_handler(parameters)


def _agree(info: Any, own_address: str, known_head: str | None) -> str:
    """The head that some node already knows, or else the node that torch has ranked first."""
    store = info.store
    if known_head:
        store.set("safelaunch/known", known_head)
    if info.rank == 0:
        store.set("safelaunch/first", own_address)
    if store.add("safelaunch/present", 1) == info.world_size:
        source = "safelaunch/known" if store.check(["safelaunch/known"]) else "safelaunch/first"
        store.set("safelaunch/head", store.get(source))
    return str(store.get("safelaunch/head").decode())


def _leave_with_agent(link: Link[None], closers: list[Any]) -> None:
    with contextlib.suppress(EOFError):
        link.receive()
        for close in closers:
            closing = threading.Thread(target=close, daemon=True)
            closing.start()
            closing.join(TIME_TO_ANSWER)
    os._exit(0)

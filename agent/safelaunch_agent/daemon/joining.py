"""From an agent's start to its part in a job: it finds the head, or becomes it."""

import contextlib
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from safelaunch_agent.daemon import channel_keys
from safelaunch_agent.daemon.head import Head
from safelaunch_agent.model.ctl_messages import CtlQuery, JobAnswer
from safelaunch_agent.model.events import Fault, NodeEvent
from safelaunch_agent.model.greeting import Secret
from safelaunch_agent.model.job_spec import JobSpec, Rendezvous
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.messages import Directive, NodeInfo, NodeStatus, TurnedAway
from safelaunch_agent.model.notices import Sayer
from safelaunch_agent.model.phases import Stage
from safelaunch_agent.net import ip
from safelaunch_agent.net.backend import BackendAdapter
from safelaunch_agent.net.encryption import HeadKeys, Keys
from safelaunch_agent.net.head_search import HeadHere, HeadSearch, HeadThere, Mismatch
from safelaunch_agent.net.node_socket import NodeSocket
from safelaunch_agent.process import descriptors
from safelaunch_agent.process.guard_messages import HeadAddress
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import spawn

HELD_BACKLOG = 1  # once it is full, a probe gets no answer, which is no refusal either


@dataclass(frozen=True)
class Joined:
    """A node's membership in a job."""

    info: NodeInfo
    to_head: NodeSocket
    head_id: str
    endpoint: tuple[str, int] | None
    store_listener: socket.socket | None  # if it may have to host the store
    head_name: str | None = None  # None beside the head, as is the next
    head_address: HeadAddress | None = None


MakeHead = Callable[[socket.socket | None, HeadKeys, str | None], Head]


class Joining:
    def __init__(
        self,
        spec: JobSpec,
        node_id: str,
        say: Sayer,
        post: Callable[[NodeEvent], None],
        hear_ctl: Callable[[CtlQuery | JobAnswer], None],
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._spec = spec
        self._node_id = node_id
        self._say = say
        self._post = post
        self._hear_ctl = hear_ctl
        self._cleanup = cleanup

    async def meet(self, make_head: MakeHead) -> tuple[Head | None, Joined | None]:
        """The head, if this agent is to run it; and the node's membership, if it has a node."""
        spec, rendezvous = self._spec, self._spec.rendezvous
        sort_key, adapter = rendezvous.local_addr or HOST, None
        if rendezvous.backend:
            adapter = BackendAdapter(rendezvous, self._say)
            self._cleanup.callback(adapter.close)
            rendezvous, backend_rank = await adapter.resolve()
            sort_key = str(backend_rank)

        secret = await channel_keys.expected_secret(spec)
        search = HeadSearch(rendezvous, spec.timeouts.join, self._say, secret)
        try:
            found = await search.find_head()
        except Mismatch as mismatch:
            await self._explain(mismatch)
            raise
        if spec.recovery or isinstance(found, HeadHere):  # it may hold a connection for each rank
            descriptors.raise_limit(spec, rendezvous.min_nodes)
        info = self._describe_node(rendezvous, sort_key)
        if isinstance(found, HeadThere):
            return None, await self._join(found, rendezvous.host, info, secret)

        if found.listener:
            self._cleanup.callback(found.listener.close)
        keys = await channel_keys.for_head(spec, self._say)
        head = make_head(found.listener, keys, None if rendezvous.head_runs_alone else info.id)
        self._cleanup.callback(head.close)
        if adapter:
            spawn(adapter.follow(head.post))
        if rendezvous.static and rendezvous.max_nodes > 1:
            self._cleanup.callback(spawn(self._yield_to_rival(search, secret, info, head)).cancel)
        if head.store_listener is None:
            return head, None
        info = replace(info, store_port=ip.port_of(head.store_listener))
        endpoint = (rendezvous.host, ip.port_of(found.listener)) if found.listener else None
        to_head = self._connect(None, None, self._post)
        return head, Joined(info, to_head, head.id, endpoint, head.store_listener)

    def _describe_node(self, rendezvous: Rendezvous, sort_key: str) -> NodeInfo:
        spec = self._spec
        known_to_slurm = spec.recovery or spec.per_task
        return NodeInfo(
            self._node_id,
            rendezvous.job_id,
            HOST,
            rendezvous.min_nodes,
            rendezvous.max_nodes,
            spec.ranks,
            spec.role,
            rendezvous.node_rank,
            sort_key,
            past_restarts=spec.past_restarts,
            slurm_name=known_to_slurm.own_node if known_to_slurm else "",
            past_ranks_last=max(rendezvous.past_ranks_end - time.monotonic(), 0.0),
        )

    async def _join(self, head: HeadThere, name: str, info: NodeInfo, secret: Secret) -> Joined:
        spec, own = self._spec, _unless_loopback(ip.address_towards(head.address))
        # With no node beside the head, any may get node rank 0.
        may_host = spec.rendezvous.head_runs_alone
        listener = self._cleanup.enter_context(ip.listen(0)) if may_host else None
        store_port = ip.port_of(listener) if listener else 0
        info = replace(
            info,
            head_address=_unless_loopback(head.address),
            address=own,
            held_port=store_port or self._hold_port(own),
            store_port=store_port,
        )
        keys = await channel_keys.for_node(head.greeting, spec.secret, secret)
        return Joined(
            info,
            self._connect(head, keys, self._post),
            head.greeting.head_id,
            (name, head.port),
            listener,
            head_name=name,
            head_address=HeadAddress(head.control, info.id, (keys.heads_public, keys.own)),
        )

    def _hold_port(self, own_address: str | None) -> int:
        """For the head's proof of our death. Nothing is ever accepted there."""
        listener = self._cleanup.enter_context(ip.listen(0, None if own_address else "127.0.0.1"))
        listener.listen(HELD_BACKLOG)
        return ip.port_of(listener)

    async def _explain(self, mismatch: Mismatch) -> None:
        """So that the head's log says why a node never came."""
        keys = await channel_keys.for_explaining(mismatch.head.greeting, self._spec.secret)
        self._connect(mismatch.head, keys, lambda _: None).send(TurnedAway(HOST, mismatch.why))

    def _connect(
        self, head: HeadThere | None, keys: Keys | None, post: Callable[[NodeEvent], None]
    ) -> NodeSocket:
        to_head = NodeSocket(head.control if head else None, keys, post, self._hear_ctl)
        self._cleanup.callback(to_head.close)
        return to_head

    async def _yield_to_rival(
        self, search: HeadSearch, secret: Secret, info: NodeInfo, head: Head
    ) -> None:
        """If the named head is another node rank 0, apply to it, so that both hear why not."""
        if rival := await search.find_rival(head.id):

            def pass_refusal_on(event: NodeEvent) -> None:
                if isinstance(event, Directive) and event.verdict and event.verdict.root_cause:
                    to_rival.send(NodeStatus(info, serial=1, stage=Stage.LEAVING))
                    head.post(Fault(event.verdict.root_cause))

            with contextlib.suppress(LaunchError):  # it is another user's
                keys = await channel_keys.for_node(rival.greeting, self._spec.secret, secret)
                to_rival = self._connect(rival, keys, pass_refusal_on)
                to_rival.send(NodeStatus(info))


def _unless_loopback(address: str | None) -> str | None:
    return None if address is None or ip.is_loopback(address) else address

"""After a hang-up, the head looks for proof of the agent's death, which spares it the lease."""

import asyncio
from collections.abc import Callable

from safelaunch_agent.model.events import HungUp
from safelaunch_agent.model.messages import NodeInfo
from safelaunch_agent.net import named_port

FIRST_PROBE, PROBES = 0.05, 7  # each waits twice as long as the last


async def probe(node: NodeInfo, post: Callable[[HungUp], None]) -> None:
    for count in range(PROBES):  # its store may outlive the agent for a moment
        await asyncio.sleep(FIRST_PROBE * 2**count)
        error = await named_port.try_connecting(node.address or "127.0.0.1", node.held_port)
        if isinstance(error, ConnectionRefusedError):
            post(HungUp(node.id, refused=True))
            return

"""Makes up for a host whose own name leads to loopback, as on Debian, or to nothing."""

import os

from safelaunch_agent.model.messages import Placement
from safelaunch_agent.model.set_up import GLOO_INTERFACE
from safelaunch_agent.net import ip
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import in_thread, within

LOOKUP_TIMEOUT = 10.0


async def remedies(placement: Placement) -> dict[str, str]:
    """Variables for the ranks. gloo advertises the name's first address that it can bind."""
    head = placement.head_address
    variables: dict[str, str] = {}
    if head is None:
        return {}
    if not os.environ.get(GLOO_INTERFACE):
        advertised = next(filter(ip.is_local, await _look_up(HOST)), None)
        if advertised is None or ip.is_loopback(advertised):
            interface = ip.interface_towards(head)
            variables |= {GLOO_INTERFACE: interface} if interface else {}
    if placement.node_rank == 0 and not await _look_up(placement.master_addr):
        variables["MASTER_ADDR"] = head
    return variables


async def _look_up(host: str) -> list[str]:
    try:
        return await within(LOOKUP_TIMEOUT, in_thread(ip.resolve, host))
    except (OSError, UnicodeError):
        return []

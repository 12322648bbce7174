"""Puts the parts together, before the script's first line."""

import atexit
import os

import msgspec

from safelaunch_agent.protocol.messages import PROTOCOL_VERSION
from safelaunch_agent.protocol.rank_messages import RankConfig
from safelaunch_agent.rank import debugger, stacks, whole_lines
from safelaunch_agent.rank.ending import Ending
from safelaunch_agent.rank.groups import Groups
from safelaunch_agent.rank.heartbeat import Heartbeat
from safelaunch_agent.rank.link import Link


def start(encoded_config: str) -> None:
    config = msgspec.json.decode(encoded_config, type=RankConfig)
    if config.version != PROTOCOL_VERSION:
        raise RuntimeError("it has another version of safelaunch")
    if not os.access(config.agent_socket, os.W_OK):
        raise RuntimeError("it cannot reach the agent's socket")

    link = Link(config)
    groups = Groups(config)
    ending = Ending(config, link, groups)
    heartbeat = Heartbeat(config, link, groups, ending)

    # Exit handlers run last to first, so these follow all of the script's.
    atexit.register(whole_lines.uninstall)
    atexit.register(heartbeat.stop)
    atexit.register(ending.finish)

    ending.install()
    groups.install(around_destroy=ending.script_destroys)
    stacks.dump_on_signal(config.stack_file)
    if config.world_size > 1:
        whole_lines.install()
    if config.console_fd is not None:
        debugger.connect_to(config.console_fd)
    heartbeat.start()

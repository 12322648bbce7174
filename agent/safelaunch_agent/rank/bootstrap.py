"""Puts the parts together, before the script's first line."""

import atexit
import contextlib
import functools
import os
from collections.abc import Callable

import msgspec

from safelaunch_agent.import_hooks import after_import
from safelaunch_agent.protocol.messages import PROTOCOL_VERSION
from safelaunch_agent.protocol.rank_messages import RankConfig
from safelaunch_agent.rank import debugger, exit_status, progress, reexec, stacks, torch_private
from safelaunch_agent.rank.ending import Ending
from safelaunch_agent.rank.groups import Groups
from safelaunch_agent.rank.heartbeat import Heartbeat, open_sections
from safelaunch_agent.rank.link import Link
from safelaunch_agent.rank.meter import Meter
from safelaunch_agent.rank.stop_request import StopRequest
from safelaunch_agent.rank.waits import WaitFinder

_at_exit: list[Callable[[], None]] = []


@functools.cache
def prepare() -> None:
    """What must come before any of the script's imports, also those of `--preload`."""
    atexit.register(_run_at_exit)  # exit handlers run last to first, so this follows all others
    exit_status.watch()
    torch_private.install_hooks()


def _run_at_exit() -> None:
    with contextlib.ExitStack() as steps:
        for step in reversed(_at_exit):
            steps.callback(step)


def start(encoded_config: str) -> None:
    config = msgspec.json.decode(encoded_config, type=RankConfig)
    if config.version != PROTOCOL_VERSION:
        raise RuntimeError("it has another version of safelaunch")
    if not os.access(config.agent_socket, os.W_OK):
        raise RuntimeError("it cannot reach the agent's socket")

    link = Link(config)
    groups = Groups(config, link)
    meter = Meter(config, groups)
    waits = WaitFinder(config, groups, meter)
    stop_request = StopRequest(link)
    ending = Ending(config, link, groups, waits, stop_request)
    heartbeat = Heartbeat(config, link, groups, meter, waits, ending, stop_request)

    prepare()
    _at_exit.extend([ending.finish, heartbeat.stop])
    ending.install()
    groups.install(around_destroy=ending.script_destroys)
    stacks.install(config)
    reexec.install(config, link)
    progress.report_sections = lambda: link.post(open_sections())
    progress.poll_stop = stop_request.poll
    after_import("safelaunch", lambda _: stop_request.expect_warning())
    if config.console_fd is not None:
        debugger.connect_to(config.console_fd)
    heartbeat.start()

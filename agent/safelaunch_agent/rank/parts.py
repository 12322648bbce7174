"""Puts our part in a rank together."""

import contextlib
from collections.abc import Callable

import msgspec

from safelaunch_agent.import_hooks import after_import
from safelaunch_agent.protocol.messages import PROTOCOL_VERSION
from safelaunch_agent.protocol.rank_messages import RankConfig
from safelaunch_agent.rank import background, debugger, log_sync, own_imports, progress
from safelaunch_agent.rank.dump_files import DumpFiles
from safelaunch_agent.rank.ending import Ending
from safelaunch_agent.rank.groups import Groups
from safelaunch_agent.rank.heartbeat import Heartbeat, open_sections
from safelaunch_agent.rank.link import Link
from safelaunch_agent.rank.meter import Meter
from safelaunch_agent.rank.stop_request import StopRequest
from safelaunch_agent.rank.waits import WaitFinder


def start(encoded_config: str, nested: bool) -> Callable[[], None]:
    """Returns what must run after the script's exit handlers."""
    config = msgspec.json.decode(encoded_config, type=RankConfig)
    if config.version != PROTOCOL_VERSION:
        raise RuntimeError("it has another version of safelaunch")
    own_imports.freeze_standard_library()
    background.start_over()

    link = Link(config)
    groups = Groups(config, link)
    meter = Meter(config, groups)
    waits = WaitFinder(config, groups, meter)
    stop_request = StopRequest(link)
    ending = Ending(config, link, groups, waits, stop_request)
    heartbeat = Heartbeat(
        config, link, groups, meter, waits, ending, stop_request, DumpFiles(config)
    )

    heartbeat.start(nested)
    ending.install()
    groups.install(ending.script_destroys, waits.destroying_subgroup)
    progress.report_sections = lambda: link.post(open_sections())
    progress.poll_stop = stop_request.poll
    after_import("safelaunch", lambda _: stop_request.expect_warning())
    log_sync.allow()
    if config.console:
        debugger.connect_to(*config.console)

    def finish() -> None:
        if link.inherited:
            return
        # The script's signal handlers may raise here, where nobody is left to catch it.
        for step in (ending.finish, heartbeat.stop):
            with contextlib.suppress(BaseException), link.giving_up_on_error():
                step()

    return finish

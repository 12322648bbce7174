"""Puts our part in a rank together."""

import contextlib
from collections.abc import Callable

import msgspec

from safelaunch_agent.model.rank_messages import RankConfig
from safelaunch_agent.model.version import PROTOCOL_VERSION
from safelaunch_agent.rank import background, gaps, progress, streams
from safelaunch_agent.rank.ending.sequence import Ending
from safelaunch_agent.rank.evidence import futures, gpu_marks
from safelaunch_agent.rank.evidence.dump_files import DumpFiles
from safelaunch_agent.rank.evidence.meter import Meter
from safelaunch_agent.rank.evidence.waits import WaitFinder
from safelaunch_agent.rank.groups.default_group import Groups
from safelaunch_agent.rank.link.agent_link import AgentLink
from safelaunch_agent.rank.link.heartbeat import Heartbeat, open_sections
from safelaunch_agent.rank.link.stop_request import StopRequest
from safelaunch_agent.rank.startup import own_imports
from safelaunch_agent.rank.startup.import_hooks import after_import
from safelaunch_agent.rank.timing import steps


def start(encoded_config: str, nested: bool) -> Callable[[], None]:
    """Returns what must run after the script's exit handlers."""
    config = msgspec.json.decode(encoded_config, type=RankConfig)
    if config.version != PROTOCOL_VERSION:
        raise RuntimeError("it has another version of safelaunch")
    own_imports.freeze_standard_library()
    background.start_over()
    gaps.start(config.rank)

    link = AgentLink(config)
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
    futures.install()
    steps.install()
    streams.allow_fsync()
    streams.serve_debugger(config.console)

    def finish() -> None:
        steps = () if link.inherited else (ending.finish, heartbeat.stop)
        # The script's signal handlers may raise here, where nobody is left to catch it.
        for step in (*steps, gpu_marks.remove):
            with contextlib.suppress(BaseException), link.giving_up_on_error():
                step()

    return finish

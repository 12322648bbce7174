"""The `safelaunch` command."""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import error_notice
from safelaunch_agent.output.console import say_now


def main(legacy: bool = False) -> NoReturn:
    _fill_closed_standard_streams()
    try:
        exit_code = _run(sys.argv[1:], legacy)
    except LaunchError as error:
        say_now(error_notice(error))
        exit_code = error.exit_code
    except KeyboardInterrupt:
        say_now("stopped: interrupted before the job began")
        exit_code = 128 + signal.SIGINT
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(exit_code)  # nothing is left to clean up, and the allocation is billed meanwhile


def _run(arguments: Sequence[str], legacy: bool) -> int:
    # Each import waits until it is needed: every millisecond here is paid on every GPU.
    from safelaunch import __version__
    from safelaunch.cli import completion, parser
    from safelaunch.cli.options import flags
    from safelaunch.start import handover

    if handed := handover.take():
        arguments, legacy = list(map(os.fsdecode, handed.arguments)), handed.legacy
    if not (handed and handed.recovery):  # there only the head writes, and may have done so by now
        parser.remove_earlier_results(arguments, legacy)
    options = parser.parse(arguments, legacy)
    if options.help:
        from safelaunch.cli import help_page

        help_page.show()
        return 0
    if options.version:
        print(f"safelaunch {__version__}")
        return 0
    if options.print_completion:
        print(completion.script_for(options.print_completion, (flag.name for flag in flags())))
        return 0

    if options.wrap:
        from safelaunch.start import wrap

        return wrap.run(options, arguments)

    if not options.metrics_file:  # asyncio would load it unasked, for 5 MB
        sys.modules.setdefault("ssl", None)  # type: ignore[arg-type]
    from safelaunch.start import choose, request
    from safelaunch.torch_api import caller

    with caller.following() as outcome_file:
        return choose.start(request.read(options, arguments, legacy, handed, outcome_file))


def _fill_closed_standard_streams() -> None:
    """Otherwise the first socket that we open would become a rank's stdin or stdout."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)

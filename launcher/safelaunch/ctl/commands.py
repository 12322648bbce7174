"""The commands of `safelaunch-ctl`."""

import contextlib
import math
import os
import re
import signal as signals
import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console

from safelaunch.ctl import client, history_view, profile_view, report_view, status_view
from safelaunch.ctl.client import ControlError
from safelaunch_agent.model.ctl_messages import Verb
from safelaunch_agent.model.notices import error_notice
from safelaunch_agent.model.profile import LONGEST_PROFILE
from safelaunch_agent.model.stacks import describe_stacks
from safelaunch_agent.model.wording import printable
from safelaunch_agent.output.console import say_now

STATUS_FIELDS = ("phase", "attempt", "seconds_left", "nodes", "straggler", "slow")

app = typer.Typer(
    help="See into your running safelaunch jobs, and steer them.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Job = Annotated[
    str | None,
    typer.Argument(
        metavar="JOB",
        help="A SLURM job id, or an id from `list`. Not needed for the only job here.",
        show_default=False,
    ),
]


@app.command("list")
def list_jobs() -> None:
    """List your jobs on this machine."""
    for job in client.local_jobs():
        _print(str(job))


@app.command()
def status(
    job: Job = None,
    watch: Annotated[bool, typer.Option("--watch", help="Go on until the job ends.")] = False,
    json: Annotated[bool, typer.Option("--json", help="One line of JSON for each look.")] = False,
) -> None:
    """Show every node and rank, and who waits for whom."""
    console = Console(highlight=False, markup=False, emoji=False)
    for answer in client.watch(job) if watch else [client.ask(job, Verb.STATUS)]:
        if json:
            fields = {name: getattr(answer, name) for name in STATUS_FIELDS}
            print(msgspec.json.encode(fields).decode(), flush=True)
        else:
            if watch:
                console.clear()
            status_view.show(answer, console)


@app.command()
def stacks(job: Job = None) -> None:
    """Show where every thread of every rank stands now."""
    answer = client.ask(job, Verb.STACKS)
    parts = filter(None, (describe_stacks(answer.stacks), answer.unanswered))
    _print("\n".join(parts) or "no rank is running")


@app.command()
def profile(
    job: Job = None,
    seconds: Annotated[
        float, typer.Option(min=1, max=LONGEST_PROFILE, help="For how long to sample.")
    ] = 10,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Write the stacks here, for speedscope."),
    ] = None,
) -> None:
    """Sample all ranks and their loaders' workers, and show where a step's time goes."""
    if math.isnan(seconds):
        raise typer.BadParameter("nan is not a number of seconds", param_hint="'--seconds'")
    if output and not os.access(output.parent, os.W_OK):
        why = "is not writable" if output.parent.is_dir() else "does not exist"
        raise ControlError(f"cannot write {output}: the folder {output.parent} {why}")
    answer = client.ask(job, Verb.PROFILE, round(1000 * seconds))
    if not answer.profiles:
        why = answer.unanswered or "its ranks have ended, have not started, or are not instrumented"
        raise ControlError(f"the job gave no samples: {why}")
    _print(profile_view.describe(answer))
    if output:
        _write(output, profile_view.for_speedscope(answer))


@app.command()
def stop(job: Job = None) -> None:
    """Stop the whole job, as SIGTERM would."""
    client.ask(job, Verb.STOP)
    print("the job is stopping")


@app.command()
def restart(job: Job = None) -> None:
    """End all ranks and start them again. It uses up none of --max-restarts."""
    client.ask(job, Verb.RESTART)
    print("the job is restarting")


@app.command()
def signal(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Such as USR1.")], job: Job = None
) -> None:
    """Send a signal to every rank."""
    number = signals.Signals.__members__.get(f"SIG{name.upper().removeprefix('SIG')}")
    if number is None:
        raise ControlError(f"there is no signal {name}; try USR1")
    client.ask(job, Verb.SIGNAL, number)
    print(f"sent {number.name}")


@app.command()
def report(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PATH|JOB",
            help="A file that --report has written, or a SLURM job's id.",
        ),
    ],
    trace: Annotated[
        Path | None, typer.Option(help="Write its timeline here, as a Chrome trace for Perfetto.")
    ] = None,
    history_dir: Annotated[
        Path | None, typer.Option(envvar="SAFELAUNCH_HISTORY_DIR", help="As the job was given it.")
    ] = None,
) -> None:
    """Show a saved report, or a job's history."""
    if re.fullmatch(client.SLURM_ID, str(path)) and not path.is_file():
        if trace:
            raise ControlError("--trace needs a file that --report has written")
        _print(history_view.describe(str(path), history_dir))
        return
    saved = report_view.load(path)
    if trace:
        if os.path.exists(trace) and trace.samefile(path):
            raise ControlError("--trace would overwrite the report; name another file")
        _write(trace, report_view.trace(saved))
    _print(report_view.describe(saved))


@app.command(hidden=True)
def relay(job: str, verb: Verb, number: int) -> None:
    """What the login node runs on one of the job's nodes."""
    print(msgspec.json.encode(client.ask(job, verb, number, only_here=True)).decode(), flush=True)


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise ControlError(f"cannot write {path}: {error.strerror}") from None


def _print(text: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        print("\n".join(map(printable, text.split("\n"))), flush=True)


def main() -> None:
    try:
        app(prog_name="safelaunch-ctl")
    except ControlError as error:
        say_now(error_notice(error))
        sys.exit(error.exit_code)

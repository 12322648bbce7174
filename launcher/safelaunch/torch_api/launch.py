"""One call of `elastic_launch`.

The agent runs in a process of its own: it adopts orphans, catches signals and leaves by `os._exit`,
and the caller must be left as it was.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from safelaunch.cli import parser
from safelaunch.cli.options import Options
from safelaunch.torch_api import arguments, caller, errors
from safelaunch_agent.model.job_spec import FORWARDED_SIGNALS
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.outcome import JobOutcome
from safelaunch_agent.output import history_folder
from safelaunch_agent.system import helpers

# torch has read these into the config, or would not read them at all.
IN_THE_CONFIG = (
    *("PET_MODULE", "PET_NO_PYTHON", "PET_RUN_PATH", "PET_STANDALONE", "PET_VIRTUAL_LOCAL_RANK"),
    *("PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_NODE_RANK", "PET_RDZV_ENDPOINT", "PET_LOCAL_ADDR"),
)


def launch(
    config: Any,
    entrypoint: Callable[..., Any] | str,
    args: Sequence[Any],
    own_arguments: Sequence[str],
    variables: Mapping[str, str],
) -> dict[int, Any]:
    """`own_arguments` are options of ours, which override the config."""
    try:
        parser.remove_earlier_results(own_arguments)
        own = parser.parse_own(own_arguments)
    except LaunchError as error:
        raise ValueError(f"safelaunch: {error}") from None
    places_nodes = _places_nodes(own)
    words = [*arguments.for_config(config, places_nodes, own.recover), *own_arguments]
    with _exchange_folder(own, places_nodes) as folder:
        if isinstance(entrypoint, str):
            words += arguments.for_command(entrypoint, args)
        else:
            from safelaunch.torch_api import function

            function.store(folder, entrypoint, args, config.start_method)
            words += ["--module", "--", *function.python_flags(config.start_method)]
            words += ["safelaunch.torch_api", str(folder), "${local_rank}"]
        file = folder / "outcome"
        kept = {key: value for key, value in variables.items() if key not in IN_THE_CONFIG}
        stop_signals = getattr(config, "signals_to_handle", Options.signals_to_handle)
        returncode = _run(words, kept | caller.as_variable(file), stop_signals)

        if not file.exists():
            if returncode:
                raise errors.for_silence(returncode)
            return {}  # --dry-run
        outcome = msgspec.json.decode(file.read_bytes(), type=JobOutcome)
        if outcome.verdict.root_cause:
            raise errors.for_outcome(_name(entrypoint, args), outcome, callable(entrypoint))
        own_ranks = [each.rank for each in outcome.own_ranks]
        is_only_caller = places_nodes and not _in_step()
        ranks = sorted(outcome.returncodes) if is_only_caller else own_ranks
        return (
            dict.fromkeys(ranks) if isinstance(entrypoint, str) else function.values(folder, ranks)
        )


def _places_nodes(own: Options) -> bool:
    """If so, the config's address and node rank are dropped."""
    return bool(own.nnodes or own.recover or own.local_cluster or own.srun_args or own.agent_prefix)


def _in_step() -> bool:
    from safelaunch_agent.slurm.step import Step

    return Step.from_environment(os.environ) is not None


@contextlib.contextmanager
def _exchange_folder(own: Options, places_nodes: bool) -> Iterator[Path]:
    """Where the histories are, if other nodes must see it too."""
    parent = None
    if places_nodes and not own.local_cluster and not _in_step():
        parent = Path(own.history_dir or history_folder.default_root()).absolute()
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="safelaunch-call-", dir=parent) as folder:
        yield Path(folder)


def _name(entrypoint: Callable[..., Any] | str, args: Sequence[Any]) -> str:
    if not isinstance(entrypoint, str):
        return getattr(entrypoint, "__name__", repr(entrypoint))
    scripts = (str(each) for each in args if not str(each).startswith("-"))
    return next(scripts, "") if entrypoint == sys.executable else entrypoint


def _run(words: Sequence[str], variables: Mapping[str, str], stop_signals: str) -> int:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    command = [*helpers.python_command("safelaunch.main"), *words]
    # In a session of its own, so that Ctrl-C reaches it once, through us.
    process = subprocess.Popen(command, env=variables, start_new_session=True)
    try:
        with _passing_signals_on(process, stop_signals):
            return process.wait()
    finally:  # a handler of the caller's may have raised
        process.terminate()
        process.wait()


@contextlib.contextmanager
def _passing_signals_on(process: "subprocess.Popen[bytes]", stop_signals: str) -> Iterator[None]:
    """A USR1 or USR2 that the caller handles stays its own, as it does under torch."""
    names = {each.strip() for each in stop_signals.split(",")} - {"SIGKILL", "SIGSTOP"}
    stopping = [each for each in signal.Signals if each.name in names]
    numbers = [each for each in stopping if signal.getsignal(each) not in (signal.SIG_IGN, None)]
    numbers += [each for each in FORWARDED_SIGNALS if signal.getsignal(each) == signal.SIG_DFL]
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in set(numbers):
                earlier = signal.signal(number, lambda number, _: process.send_signal(number))
                restore.callback(signal.signal, number, earlier)
        yield

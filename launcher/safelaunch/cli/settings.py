"""Checks the options and resolves them into a `JobSpec`."""

import importlib.util
import itertools
import math
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable

from safelaunch.cli import devices, log_settings
from safelaunch.cli.options import Options
from safelaunch.cli.rendezvous import RendezvousConf
from safelaunch_agent.model.job_spec import LARGEST_NUMBER, Check, Command, JobSpec, Rendezvous
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import warning
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.output.console import say_now
from safelaunch_agent.probes import gpu_runtime

START_METHODS = ("spawn", "fork", "forkserver")
EVENT_HANDLERS = ("null", "console", "dynamic_rendezvous")
SHORTEST_EVIDENCE = 4  # seconds: each of its two rounds needs a beat or two
NO_SHARED_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
RUN_PATH = "from safelaunch_agent.rank.startup.run_path import main; main()"


def command(options: Options, legacy: bool) -> Command:
    if options.check and not options.command:
        return Command((os.environ.get("PYTHON_EXEC", sys.executable),), (), True, script=None)
    if not options.command:
        raise LaunchError("no script was given; try: safelaunch --nproc-per-node 2 train.py")
    _choose("--start-method", options.start_method, START_METHODS)
    script, *arguments = options.command
    if legacy and not options.use_env:
        if options.no_python:
            raise LaunchError("--no-python cannot be given --local-rank; add --use-env")
        arguments.insert(0, "--local-rank=${local_rank}")

    file = None if "$" in script else script  # a macro makes it a different file for each rank
    if options.run_path:
        program = (sys.executable, "-c", RUN_PATH, options.start_method)
        return Command(program, (script, *arguments), is_python=True, script=file)
    if options.no_python:
        if options.module:
            raise LaunchError("--module and --no-python exclude each other; drop one")
        return Command((script,), tuple(arguments), is_python=False, script=None)
    python = os.environ.get("PYTHON_EXEC", sys.executable)
    if options.module:
        # No module's name begins with a dash, so such words are for Python itself.
        flags = tuple(itertools.takewhile(lambda word: word[:1] == "-", options.command[:-1]))
        words = (script, *arguments)[len(flags) :]
        return Command((python, "-u", *flags, "-m"), words, is_python=True, script=None)
    # Another interpreter may be a wrapper that enters a container, with files of its own.
    file = file if python == sys.executable else None
    return Command((python, "-u"), (script, *arguments), is_python=True, script=file)


def check_program(command: Command) -> None:
    if command.script and not os.path.exists(command.script):
        mend = "check the path, or add -m for a module"
        if re.fullmatch(r"python[\d.]*", command.script):
            mend = "leave that word out, since safelaunch runs Python itself"
        elif command.script.isdecimal():
            mend = "if that number was meant for the option before it, that option takes no value"
        raise LaunchError(f"the script {command.script} does not exist in {os.getcwd()}; {mend}")
    if not shutil.which(command.program[0]):
        source = "PYTHON_EXEC" if command.is_python else "PATH and the file's permissions"
        raise LaunchError(f"{command.program[0]} is not an executable program; check {source}")


def timeouts(options: Options, after_term: Callable[[], float | None]) -> Timeouts:
    """`after_term` gives the time that SLURM leaves after its SIGTERM."""
    conf = RendezvousConf.parse(options.rdzv_conf)
    heartbeat = options.heartbeat_timeout
    if heartbeat is None:
        heartbeat = max(Timeouts.heartbeat, conf.keep_alive_limit())
    shutdown = Timeouts.shutdown if options.shutdown_timeout is None else options.shutdown_timeout
    _choose("--on-hang", options.on_hang, ("end", "warn"))
    in_kernel = "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT"
    return Timeouts(
        heartbeat=_seconds("--heartbeat-timeout", heartbeat) or math.inf,
        barrier=_barrier_timeout(options),
        exit=_seconds("--exit-timeout", options.exit_timeout) or math.inf,
        shutdown=_seconds("--shutdown-timeout", shutdown),
        after_term=after_term() if options.shutdown_timeout is None else None,
        join=conf.join_timeout(options.rdzv_backend),
        last_call=conf.seconds("last_call_timeout", Timeouts.last_call),
        hang=_seconds("--hang-timeout", options.hang_timeout) or math.inf,
        hang_warning=_seconds("--hang-warning", options.hang_warning) or math.inf,
        uninterruptible=_seconds(in_kernel, _number_variable(in_kernel) or 0) or math.inf,
        ends_stopped_ranks=options.heartbeat_timeout is not None,
        only_warns=options.on_hang == "warn",
    )


def _barrier_timeout(options: Options) -> float:
    """torchrun's limit can only shorten ours.

    People raise it to keep the store for a slow node, and here the store stays anyway. A longer
    barrier would only delay a script whose other ranks wait for a finished one to go on.
    """
    if options.barrier_timeout == math.inf:
        raise LaunchError("--barrier-timeout must be finite, since a waiting rank holds its GPU")
    ours = _seconds("--barrier-timeout", options.barrier_timeout)
    if options.exit_barrier_timeout is None:
        return ours
    return min(ours, _seconds("--exit-barrier-timeout", options.exit_barrier_timeout))


def job_spec(
    options: Options,
    command: Command,
    rendezvous: Rendezvous,
    timeouts: Timeouts,
    limits_threads: bool,
) -> JobSpec:
    """`limits_threads` as the `torchrun` program does, and neither srun nor `elastic_launch`."""
    if options.max_restarts < 0:
        raise LaunchError(f"--max-restarts is {options.max_restarts}; give 0 or more")
    if not 0 < options.monitor_interval < math.inf:
        raise LaunchError(f"--monitor-interval is {options.monitor_interval:g}; give more than 0")
    _choose("--event-log-handler", options.event_log_handler, EVENT_HANDLERS)
    ranks = devices.count_ranks(options.nproc_per_node)
    environment = {"TORCHELASTIC_SIGNALS_TO_HANDLE": options.signals_to_handle}
    if not options.per_task:  # there, each task has lists of its own
        environment |= gpu_runtime.visibility().mends()
    if limits_threads and ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        environment["OMP_NUM_THREADS"] = "1"
    if os.environ.get(NO_SHARED_STORE) == "1" and not rendezvous.static:
        say_now(f"{NO_SHARED_STORE} is not needed: the agent gives each attempt an empty store")
    has_timer = os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1"
    health_port = _number_variable("TORCHELASTIC_HEALTH_CHECK_PORT", most=65535)
    return JobSpec(
        command,
        ranks,
        rendezvous,
        log_settings.log_spec(options, ranks),
        timeouts,
        stop_signals(options),
        role=options.role,
        max_restarts=options.max_restarts,
        monitor_interval=options.monitor_interval,
        keep_descendants=options.keep_descendants,
        instrument=not options.no_instrument,
        environment=environment,
        devices=devices.one_gpu_each(ranks) if options.virtual_local_rank else None,
        cpus=devices.cpus_near_gpus(options.numa_binding, ranks) if options.numa_binding else None,
        print_events=options.event_log_handler == "console",
        error_file=os.environ.get("TORCHELASTIC_ERROR_FILE"),
        report=log_settings.writable_file("--report", options.report),
        preload=() if options.check else _modules_to_preload(options, command),
        check=Check.ONLY if options.check else Check.FIRST if options.preflight else Check.NONE,
        metrics_file=_metrics_file(options),
        slow_warning=_slow_warning(options.slow_warning),
        on_event=options.on_event,
        before_restart=options.before_restart or None,
        checkpoint_dir=_checkpoint_dir(options.checkpoint_dir),
        timer_file=os.environ.get("TORCHELASTIC_TIMER_FILE", "") if has_timer else None,
        health_check_port=None if health_port is None else int(health_port),
    )


def _slow_warning(seconds: float) -> float:
    if 0 < _seconds("--slow-warning", seconds) < SHORTEST_EVIDENCE:
        raise LaunchError(f"--slow-warning is {seconds:g}; give {SHORTEST_EVIDENCE} or more, or 0")
    return 0.0 if seconds == math.inf else seconds


def _checkpoint_dir(path: str | None) -> str | None:
    """It need not exist yet."""
    if not path:
        return None
    if "://" in path:
        raise LaunchError(
            f"--checkpoint-dir {path} is no folder here; call heartbeat(step) instead"
        )
    if os.path.isfile(path := os.path.expanduser(path)):
        raise LaunchError(f"--checkpoint-dir {path} is a file; name its folder")
    return os.path.abspath(path)


def _metrics_file(options: Options) -> str | None:
    if options.metrics_file and not importlib.util.find_spec("prometheus_client"):
        raise LaunchError("--metrics-file needs prometheus-client; pip install it")
    path = log_settings.writable_file("--metrics-file", options.metrics_file)
    if path and path == log_settings.writable_file("--report", options.report):
        raise LaunchError("--metrics-file and --report name the same file; give each its own")
    return path


def _modules_to_preload(options: Options, command: Command) -> tuple[str, ...]:
    modules = tuple(filter(None, map(str.strip, options.preload.split(","))))
    for name in modules:
        if not all(map(str.isidentifier, name.split("."))):
            raise LaunchError(f"--preload: {name!r} is no module's name; try --preload torch")
    if modules and (not command.is_python or "$" in command.arguments[0]):
        raise LaunchError("--preload needs one Python script for all ranks; drop it")
    if modules and {"-I", "-E"} & set(command.program):
        raise LaunchError("--preload cannot reach a Python that has -I or -E; drop it")
    if modules and options.no_instrument:
        raise LaunchError("--preload runs our code in the ranks; drop it, or --no-instrument")
    return modules


def stop_signals(options: Options) -> tuple[int, ...]:
    numbers = []
    for name in filter(None, map(str.strip, options.signals_to_handle.split(","))):
        if name in signal.Signals.__members__ and name not in ("SIGKILL", "SIGSTOP"):
            numbers.append(int(signal.Signals[name]))
        else:
            say_now(warning(f"--signals-to-handle: {name} is no signal that can be handled"))
    return tuple(numbers)


def _choose(flag: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise LaunchError(f"{flag} cannot be {value!r}; choose one of {', '.join(choices)}")


def _seconds(source: str, value: float) -> float:
    if not value >= 0:
        raise LaunchError(f"{source} is {value:g}; give a number of seconds, 0 or more")
    return value


def _number_variable(name: str, most: float = math.inf) -> float | None:
    text = os.environ.get(name)
    if not text:
        return None
    try:
        if 0 <= float(text) <= most:
            return min(float(text), LARGEST_NUMBER)
    except ValueError:
        pass
    raise LaunchError(f"{name} is {text!r}; give a number from 0 to {most:g}, or unset it")

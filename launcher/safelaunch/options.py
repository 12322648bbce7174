"""Every option, declared once: typer builds the command and its help from this class."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

NODES = "Nodes and ranks"
MEETING = "How the nodes meet"
PROGRAM = "What to run"
ENDING = "Failure and the ending"
HANGS = "Hangs and reports"
SLURM = "SLURM's time limit"
OUTPUT = "Output"
CHECKS = "Before a run"
HELP = "Help"

NO_VALUE = " "  # without it, typer shows a switch as taking a <bool>


def torchruns(name: str, panel: str, help: str, metavar: str | None = None, *short: str) -> Any:
    variable = "PET_" + name.replace("-", "_").upper()
    return _option(name, panel, help, metavar, short, variable)


def ours(name: str, panel: str, help: str, metavar: str | None = None) -> Any:
    variable = "SAFELAUNCH_" + name.replace("-", "_").upper()
    return _option(name, panel, help, metavar, (), variable)


def _option(
    name: str,
    panel: str,
    help: str,
    metavar: str | None = None,
    short: tuple[str, ...] = (),
    variable: str | list[str] | None = None,
) -> Any:
    return typer.Option(
        f"--{name}",
        *short,
        help=help,
        metavar=metavar or NO_VALUE,
        envvar=variable,
        show_envvar=False,
        rich_help_panel=panel,
    )


@dataclass(frozen=True)
class Options:
    """Run SCRIPT on every rank of a job that always ends cleanly. All that follows it is its own.

    Takes every option of torchrun, also as PET_<OPTION>.

    The others can be set as SAFELAUNCH_<OPTION>. Times are in seconds.
    """

    command: Annotated[
        list[str] | None, typer.Argument(metavar="SCRIPT [ARGUMENTS]", hidden=True)
    ] = None

    nnodes: Annotated[
        str | None,
        torchruns(
            "nnodes",
            NODES,
            "How many nodes; 1 by default. MIN:MAX is elastic, and auto is all of SLURM's.",
            "N",
        ),
    ] = None
    nproc_per_node: Annotated[
        str,
        torchruns("nproc-per-node", NODES, "Ranks on this node: N, gpu, cpu, xpu or auto.", "N"),
    ] = "1"
    local_cluster: Annotated[
        bool, ours("local-cluster", NODES, "Run all the nodes on this machine, as a rehearsal.")
    ] = False
    role: Annotated[str, torchruns("role", NODES, "The role of this node's ranks.", "NAME")] = (
        "default"
    )
    virtual_local_rank: Annotated[
        bool, torchruns("virtual-local-rank", NODES, "Give each rank LOCAL_RANK=0 and one GPU.")
    ] = False
    numa_binding: Annotated[
        str | None,
        _option(
            "numa-binding",
            NODES,
            "Bind each rank to CPUs near its GPU: node, socket, exclusive or core-complex.",
            "MODE",
        ),
    ] = None

    standalone: Annotated[bool, torchruns("standalone", MEETING, "One node, on a free port.")] = (
        False
    )
    node_rank: Annotated[
        int | None, torchruns("node-rank", MEETING, "This node's place, from 0 (static).", "N")
    ] = None
    master_addr: Annotated[
        str | None, torchruns("master-addr", MEETING, "The host of node rank 0 (static).", "HOST")
    ] = None
    master_port: Annotated[
        int | None, torchruns("master-port", MEETING, "Its port (static); else 29500.", "PORT")
    ] = None
    rdzv_backend: Annotated[
        str, torchruns("rdzv-backend", MEETING, "static, c10d, etcd, etcd-v2 or a plugin.", "NAME")
    ] = "static"
    rdzv_endpoint: Annotated[
        str, torchruns("rdzv-endpoint", MEETING, "Where the nodes meet.", "HOST:PORT")
    ] = ""
    rdzv_id: Annotated[
        str, torchruns("rdzv-id", MEETING, "The job's name, the same on all its nodes.", "ID")
    ] = "none"
    rdzv_conf: Annotated[
        str, torchruns("rdzv-conf", MEETING, "Such as join_timeout or is_host.", "KEY=VALUE,...")
    ] = ""
    local_addr: Annotated[
        str | None, torchruns("local-addr", MEETING, "The address this node goes by.", "HOST")
    ] = None

    secret_file: Annotated[
        str | None,
        ours(
            "secret-file", MEETING, "Let in only nodes that have it; or SAFELAUNCH_SECRET.", "PATH"
        ),
    ] = None

    preload: Annotated[
        str,
        ours(
            "preload", PROGRAM, "Import these once on each node, and fork the ranks.", "MODULE,..."
        ),
    ] = ""
    module: Annotated[
        bool, torchruns("module", PROGRAM, "SCRIPT is a module, as for python -m.", None, "-m")
    ] = False
    no_python: Annotated[
        bool, torchruns("no-python", PROGRAM, "SCRIPT is a program of its own.")
    ] = False
    run_path: Annotated[
        bool, torchruns("run-path", PROGRAM, "Run SCRIPT through runpy, wrapped in @record.")
    ] = False
    start_method: Annotated[
        str, torchruns("start-method", PROGRAM, "multiprocessing's, under --run-path.", "METHOD")
    ] = "spawn"
    no_instrument: Annotated[
        bool,
        ours("no-instrument", PROGRAM, "Put nothing in the ranks, and watch only from outside."),
    ] = False
    use_env: Annotated[bool, typer.Option("--use-env", hidden=True)] = False

    max_restarts: Annotated[
        int, torchruns("max-restarts", ENDING, "How often to restart after a failure.", "N")
    ] = 0
    heartbeat_timeout: Annotated[
        float | None,
        ours(
            "heartbeat-timeout",
            ENDING,
            "A node silent, or a rank stopped, for this long has failed. "
            "60 by default; 0 is never.",
            "S",
        ),
    ] = None
    barrier_timeout: Annotated[
        float,
        ours("barrier-timeout", ENDING, "A finished rank's wait for the others. 0 is none.", "S"),
    ] = 60
    exit_timeout: Annotated[
        float,
        ours(
            "exit-timeout",
            ENDING,
            "End finished ranks that are blocked for this long, or poll for ten times that. "
            "0 is never.",
            "S",
        ),
    ] = 60
    shutdown_timeout: Annotated[
        float | None,
        _option(
            "shutdown-timeout",
            ENDING,
            "From the stop signal to SIGKILL. By default 30, or SLURM's KillWait less 2.",
            "S",
            variable=[
                "PET_SHUTDOWN_TIMEOUT",
                "SAFELAUNCH_SHUTDOWN_TIMEOUT",
                "TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
            ],
        ),
    ] = None
    keep_descendants: Annotated[
        bool, ours("keep-descendants", ENDING, "Leave the ranks' descendants running.")
    ] = False
    signals_to_handle: Annotated[
        str, torchruns("signals-to-handle", ENDING, "The signals that stop the job.", "NAMES")
    ] = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
    monitor_interval: Annotated[
        float, torchruns("monitor-interval", ENDING, "How often to look at a silent rank.", "S")
    ] = 0.1

    hang_timeout: Annotated[
        float,
        ours(
            "hang-timeout",
            HANGS,
            "End the job after this long with no collective, heartbeat() or unawaited work. "
            "0 is never.",
            "S",
        ),
    ] = 0
    hang_warning: Annotated[
        float,
        ours(
            "hang-warning", HANGS, "Name the rank that others wait this long for. 0 is never.", "S"
        ),
    ] = 60
    on_hang: Annotated[
        str, ours("on-hang", HANGS, "end, or warn: never end a job for a hang.", "ACTION")
    ] = "end"
    report: Annotated[
        str | None, ours("report", HANGS, "Write how the job ended as JSON.", "PATH")
    ] = None

    warn_before: Annotated[
        float, ours("warn-before", SLURM, "Send the ranks SIGUSR1 this long before the limit.", "S")
    ] = 0
    requeue: Annotated[
        bool, ours("requeue", SLURM, "Requeue the job if its ranks end well after the warning.")
    ] = False
    max_requeues: Annotated[int, ours("max-requeues", SLURM, "How often at most.", "N")] = 10

    log_dir: Annotated[str | None, torchruns("log-dir", OUTPUT, "Where log files go.", "DIR")] = (
        None
    )
    redirects: Annotated[
        str,
        torchruns(
            "redirects", OUTPUT, "To files: 1 stdout, 2 stderr, 3 both; or 0:1,1:3.", "MASK", "-r"
        ),
    ] = "0"
    tee: Annotated[
        str, torchruns("tee", OUTPUT, "To files and, prefixed, to the console.", "MASK", "-t")
    ] = "0"
    local_ranks_filter: Annotated[
        str, torchruns("local-ranks-filter", OUTPUT, "Show only these local ranks.", "N,...")
    ] = ""
    log_line_prefix_template: Annotated[
        str | None,
        _option(
            "log-line-prefix-template",
            OUTPUT,
            "The tee prefix, with ${role_name}, ${rank}, ${local_rank} and ${hostname}.",
            "TEXT",
            variable=["PET_LOG_LINE_PREFIX_TEMPLATE", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"],
        ),
    ] = None
    duplicate_stdout_filters: Annotated[
        str | None,
        torchruns(
            "duplicate-stdout-filters", OUTPUT, "Copy matches to filtered_stdout.log.", "TEXT,..."
        ),
    ] = None
    duplicate_stderr_filters: Annotated[
        str | None,
        torchruns(
            "duplicate-stderr-filters", OUTPUT, "Copy matches to filtered_stderr.log.", "TEXT,..."
        ),
    ] = None
    logs_specs: Annotated[
        str | None, _option("logs-specs", OUTPUT, "A torchrun.logs_specs plugin.", "NAME")
    ] = None
    event_log_handler: Annotated[
        str, torchruns("event-log-handler", OUTPUT, "console prints each step as JSON.", "NAME")
    ] = "null"

    metrics_file: Annotated[
        str | None, ours("metrics-file", OUTPUT, "Keep a Prometheus text file up to date.", "PATH")
    ] = None

    preflight: Annotated[
        bool, ours("preflight", CHECKS, "Check the nodes and one all_reduce, then run SCRIPT.")
    ] = False
    check: Annotated[bool, ours("check", CHECKS, "Only check them. SCRIPT may be left out.")] = (
        False
    )
    dry_run: Annotated[
        bool, ours("dry-run", CHECKS, "Print what would run, and where each setting came from.")
    ] = False

    print_completion: Annotated[
        str | None, _option("print-completion", HELP, "For bash, zsh or tcsh.", "SHELL")
    ] = None
    version: Annotated[bool, _option("version", HELP, "Print the version.")] = False

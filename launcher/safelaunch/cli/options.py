"""Every option, declared once. The parser, the help and docs/options.md are made from this."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Annotated, get_args

NODES = "Nodes and ranks"
MEETING = "How the nodes meet"
WAYS = "Other ways to launch"
PROGRAM = "What to run"
ENDING = "Failure and the ending"
HANGS = "Hangs and reports"
RECOVERY = "Keeping the job going"
SLURM = "SLURM's time limit"
OUTPUT = "Output"
CHECKS = "Before a run"
HELP = "Help"


@dataclass(frozen=True)
class Declaration:
    panel: str
    help: str
    metavar: str = ""
    short: str | None = None
    variables: tuple[str, ...] = ()  # "{}" stands for the option's name
    in_torchrun_since: tuple[int, int] | None = None  # None for one of ours


torchruns = partial(Declaration, variables=("PET_{}",), in_torchrun_since=(2, 13))  # or sooner
ours = partial(Declaration, variables=("SAFELAUNCH_{}",))


@dataclass(frozen=True)
class Options:
    """Run SCRIPT on every rank of a job that always ends cleanly. All that follows it is its own.

    Takes every option of torchrun, also as PET_<OPTION>.

    The others can be set as SAFELAUNCH_<OPTION>. Times are in seconds.
    """

    command: list[str] | None = None

    nnodes: Annotated[
        str | None,
        torchruns(
            NODES,
            "How many nodes; 1 by default. MIN:MAX is elastic, and auto is all of SLURM's.",
            "N",
        ),
    ] = None
    nproc_per_node: Annotated[
        str,
        torchruns(
            NODES, "Ranks on this node: N, gpu, cpu, auto, or a device type such as xpu.", "N"
        ),
    ] = "1"
    local_cluster: Annotated[
        bool, ours(NODES, "Run all the nodes on this machine, as a rehearsal.")
    ] = False
    role: Annotated[str, torchruns(NODES, "The role of this node's ranks.", "NAME")] = "default"
    virtual_local_rank: Annotated[
        bool, torchruns(NODES, "Give each rank LOCAL_RANK=0 and one GPU.")
    ] = False
    numa_binding: Annotated[
        str | None,
        torchruns(
            NODES,
            "Bind each rank to CPUs near its GPU: node, socket, exclusive or core-complex.",
            "MODE",
            variables=(),
        ),
    ] = None

    standalone: Annotated[bool, torchruns(MEETING, "One node, on a free port.")] = False
    node_rank: Annotated[
        int | None, torchruns(MEETING, "This node's place, from 0 (static).", "N")
    ] = None
    master_addr: Annotated[
        str | None, torchruns(MEETING, "The host of node rank 0 (static).", "HOST")
    ] = None
    master_port: Annotated[
        int | None, torchruns(MEETING, "Its port (static); else 29500.", "PORT")
    ] = None
    rdzv_backend: Annotated[
        str, torchruns(MEETING, "static, c10d, etcd, etcd-v2 or a plugin.", "NAME")
    ] = "static"
    rdzv_endpoint: Annotated[str, torchruns(MEETING, "Where the nodes meet.", "HOST:PORT")] = ""
    rdzv_id: Annotated[
        str, torchruns(MEETING, "The job's name, the same on all its nodes.", "ID")
    ] = "none"
    rdzv_conf: Annotated[
        str, torchruns(MEETING, "Such as join_timeout or is_host.", "KEY=VALUE,...")
    ] = ""
    local_addr: Annotated[
        str | None, torchruns(MEETING, "The address this node goes by.", "HOST")
    ] = None

    secret_file: Annotated[
        str | None,
        ours(MEETING, "Let in only nodes that have it; or SAFELAUNCH_SECRET.", "PATH"),
    ] = None

    per_task: Annotated[
        bool, ours(WAYS, "In place of srun: one rank for each task, which sees what that would.")
    ] = False
    wrap: Annotated[
        bool,
        ours(WAYS, "All that follows is a command, and its torchrun is safelaunch.", variables=()),
    ] = False
    srun_args: Annotated[
        str, ours(WAYS, "More options for srun, such as --container-image.", "OPTIONS")
    ] = ""
    agent_prefix: Annotated[
        str, ours(WAYS, "Run each agent beneath this, such as apptainer exec.", "COMMAND")
    ] = ""

    preload: Annotated[
        str,
        ours(PROGRAM, "Import these once on each node, and fork the ranks.", "MODULE,..."),
    ] = ""
    module: Annotated[
        bool, torchruns(PROGRAM, "SCRIPT is a module, as for python -m.", short="-m")
    ] = False
    unbuffered: Annotated[
        bool, ours(PROGRAM, "As for python -u. The ranks always are.", short="-u", variables=())
    ] = False
    no_python: Annotated[bool, torchruns(PROGRAM, "SCRIPT is a program of its own.")] = False
    run_path: Annotated[
        bool, torchruns(PROGRAM, "Run SCRIPT through runpy, wrapped in @record.")
    ] = False
    start_method: Annotated[
        str, torchruns(PROGRAM, "multiprocessing's, under --run-path.", "METHOD")
    ] = "spawn"
    no_instrument: Annotated[
        bool,
        ours(PROGRAM, "Put nothing in the ranks, and watch only from outside."),
    ] = False
    use_env: Annotated[
        bool, torchruns("", "Only for python -m safelaunch.launch.", variables=())
    ] = False

    max_restarts: Annotated[
        int, torchruns(ENDING, "How often to restart after a failure.", "N")
    ] = 0
    heartbeat_timeout: Annotated[
        float | None,
        ours(
            ENDING,
            "A node silent for this long has failed; 60 by default, and 0 is never. "
            "If given, it also limits how long SIGSTOP may hold a rank.",
            "S",
        ),
    ] = None
    barrier_timeout: Annotated[
        float,
        ours(ENDING, "A finished rank's wait for the others. 0 is none.", "S"),
    ] = 60
    exit_barrier_timeout: Annotated[
        float | None,
        torchruns(
            ENDING,
            "Can only shorten --barrier-timeout. The store stays for the last rank anyway.",
            "S",
            variables=("PET_{}", "TORCH_ELASTIC_{}"),
            in_torchrun_since=(2, 16),
        ),
    ] = None
    exit_timeout: Annotated[
        float,
        ours(
            ENDING,
            "How long a finished rank may idle, or ten times that if something could still wake "
            "it; and how long a descendant may sleep or await an answer. 0 is no limit.",
            "S",
        ),
    ] = 60
    shutdown_timeout: Annotated[
        float | None,
        torchruns(
            ENDING,
            "From the stop signal to SIGKILL. By default 30, or SLURM's KillWait less 2.",
            "S",
            variables=("PET_{}", "SAFELAUNCH_{}", "TORCH_ELASTIC_{}"),
        ),
    ] = None
    keep_descendants: Annotated[bool, ours(ENDING, "Leave the ranks' descendants running.")] = False
    signals_to_handle: Annotated[
        str, torchruns(ENDING, "The signals that stop the job.", "NAMES")
    ] = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
    monitor_interval: Annotated[
        float, torchruns(ENDING, "How often to look at a silent rank.", "S")
    ] = 0.1

    hang_timeout: Annotated[
        float,
        ours(
            HANGS,
            "End the job if a rank waits this long for a peer, or if all ranks idle this long. "
            "0 is never.",
            "S",
        ),
    ] = 0
    hang_warning: Annotated[
        float,
        ours(HANGS, "Name the rank that others wait this long for. 0 is never.", "S"),
    ] = 60
    slow_warning: Annotated[
        float,
        ours(HANGS, "Say why the job is slow, after this long of evidence. 0 is never.", "S"),
    ] = 120
    on_hang: Annotated[str, ours(HANGS, "end, or warn: never end a job for a hang.", "ACTION")] = (
        "end"
    )
    report: Annotated[str | None, ours(HANGS, "Write how the job ended as JSON.", "PATH")] = None

    recover: Annotated[
        bool, ours(RECOVERY, "Restart, swap spares in and requeue, until the job has finished.")
    ] = False
    history_dir: Annotated[
        str | None,
        ours(RECOVERY, "Where a job's history is kept; else ~/.local/state/safelaunch.", "DIR"),
    ] = None
    checkpoint_dir: Annotated[
        str | None,
        ours(
            RECOVERY, "Where the script saves. --recover may move a torn checkpoint aside.", "DIR"
        ),
    ] = None
    before_restart: Annotated[
        str | None,
        ours(
            RECOVERY,
            "Run this shell command between attempts, with the failure as JSON.",
            "COMMAND",
        ),
    ] = None
    on_event: Annotated[
        str | None,
        ours(RECOVERY, "Run this shell command with each event as JSON on its stdin.", "COMMAND"),
    ] = None

    warn_before: Annotated[
        float, ours(SLURM, "Warn the ranks this long before the time limit.", "S")
    ] = 0
    warn_signal: Annotated[
        str, ours(SLURM, "The warning's signal. Only ranks that handle it get it.", "NAME")
    ] = "USR1"
    requeue: Annotated[
        bool, ours(SLURM, "After the warning, requeue the job, and if need be stop it for that.")
    ] = False
    max_requeues: Annotated[
        int | None,
        ours(SLURM, "How often at most; else 10, not counting allocations that have saved.", "N"),
    ] = None

    log_dir: Annotated[str | None, torchruns(OUTPUT, "Where log files go.", "DIR")] = None
    redirects: Annotated[
        str,
        torchruns(OUTPUT, "To files: 1 stdout, 2 stderr, 3 both; or 0:1,1:3.", "MASK", "-r"),
    ] = "0"
    tee: Annotated[
        str, torchruns(OUTPUT, "To files and, prefixed, to the console.", "MASK", "-t")
    ] = "0"
    local_ranks_filter: Annotated[
        str, torchruns(OUTPUT, "Show only these local ranks.", "N,...")
    ] = ""
    log_line_prefix_template: Annotated[
        str | None,
        torchruns(
            OUTPUT,
            "The tee prefix, with ${role_name}, ${rank}, ${local_rank} and ${hostname}.",
            "TEXT",
            variables=("PET_{}", "TORCHELASTIC_{}"),
            in_torchrun_since=(2, 14),
        ),
    ] = None
    duplicate_stdout_filters: Annotated[
        str | None,
        torchruns(OUTPUT, "Copy matches to filtered_stdout.log.", "TEXT,..."),
    ] = None
    duplicate_stderr_filters: Annotated[
        str | None,
        torchruns(OUTPUT, "Copy matches to filtered_stderr.log.", "TEXT,..."),
    ] = None
    logs_specs: Annotated[
        str | None, torchruns(OUTPUT, "A torchrun.logs_specs plugin.", "NAME", variables=())
    ] = None
    event_log_handler: Annotated[
        str, torchruns(OUTPUT, "console prints each step as JSON.", "NAME")
    ] = "null"

    metrics_file: Annotated[
        str | None, ours(OUTPUT, "Keep a Prometheus text file up to date.", "PATH")
    ] = None

    preflight: Annotated[
        bool, ours(CHECKS, "Check the nodes and one all_reduce, then run SCRIPT.")
    ] = False
    check: Annotated[bool, ours(CHECKS, "Only check them. SCRIPT may be left out.")] = False
    dry_run: Annotated[
        bool, ours(CHECKS, "Print what would run, and where each setting came from.")
    ] = False

    print_completion: Annotated[
        str | None, Declaration(HELP, "For bash, zsh or tcsh.", "SHELL")
    ] = None
    version: Annotated[bool, Declaration(HELP, "Print the version.")] = False
    help: Annotated[bool, torchruns(HELP, "Show this message.", short="-h", variables=())] = False


@dataclass(frozen=True)
class Flag:
    field: str
    kind: type
    default: object
    declared: Declaration

    @property
    def name(self) -> str:
        return "--" + self.field.replace("_", "-")

    @property
    def spellings(self) -> tuple[str, str]:
        return self.name, f"--{self.field}"

    @property
    def takes_value(self) -> bool:
        return self.kind is not bool

    @property
    def usage(self) -> str:
        return ", ".join(filter(None, [self.name, self.declared.short]))

    @property
    def shows_default(self) -> bool:
        return self.takes_value and self.default not in (None, "")

    @property
    def variables(self) -> list[str]:
        return [each.format(self.field.upper()) for each in self.declared.variables]


def flags(legacy: bool = False) -> list[Flag]:
    found = []
    for each in dataclasses.fields(Options):
        if each.name != "command" and (legacy or each.name != "use_env"):
            hint, declared = get_args(each.type)
            found.append(Flag(each.name, (*get_args(hint), hint)[0], each.default, declared))
    return found

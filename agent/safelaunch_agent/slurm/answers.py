"""Reads what SLURM's commands print. No other module looks at their text.

Nearly all is from `scontrol show`, whose `Name=value` fields have kept their form from release to
release. squeue and sinfo were rejected: their fields have not, and both need the partitions,
which sites hide.

A field is read only when it is needed, so one that has changed costs only what needs it.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from safelaunch_agent.model import hostlist
from safelaunch_agent.model.slurm_states import NodeState, NodesWanted, QueueState
from safelaunch_agent.model.wording import printable

T = TypeVar("T")

NOTHING = ("", "(null)", "None", "N/A", "Unknown")
NO_CONTACT = re.compile(
    r"Unable to (contact|resolve|establish)|timed out|Connection (refused|reset|failure)"
    r"|Zero Bytes|Communication|temporarily unavailable|standby mode|backoff|authentication",
    re.IGNORECASE,
)
NO_SUCH_NODES = re.compile(
    r"(node|partition) configuration (is )?not available|Node count specification invalid"
    r"|More processors requested|Memory specification can not be satisfied"
)
SBATCH_OPTIONS = {  # the fields that decide which nodes can serve a job, however many it asks for
    "Account": "account",
    "QOS": "qos",
    "Reservation": "reservation",
    "TimeLimit": "time",
    "Features": "constraint",
    "CPUs/Task": "cpus-per-task",
    "MinCPUsNode": "mincpus",
    "MinMemoryNode": "mem",
    "MinMemoryCPU": "mem-per-cpu",
    "MinTmpDiskNode": "tmp",
}
JOB_STATES = {
    # SIGNALING and RESIZING hide RUNNING for a moment, at a preemption and at a node's loss.
    QueueState.RUNNING: "RUNNING SIGNALING RESIZING CONFIGURING",
    QueueState.SUSPENDED: "SUSPENDED STOPPED",
    QueueState.WAITING: "PENDING REQUEUED REQUEUE_FED REQUEUE_HOLD SPECIAL_EXIT EXPEDITING",
    QueueState.ENDING: "COMPLETING STAGE_OUT FAILED",
    QueueState.OVER: "COMPLETED CANCELLED TIMEOUT NODE_FAIL PREEMPTED OUT_OF_MEMORY DEADLINE",
}
NODE_STATES = {  # the first that applies counts
    "DOWN": NodeState.DOWN,
    "FAIL": NodeState.FAILING,
    "DRAIN": NodeState.DRAINING,
}


class SlurmError(Exception):
    """SLURM has refused, or its answer cannot be read. To ask again would not help."""


class NoAnswer(SlurmError):
    """The controller is busy or out of reach, for now."""


class NoSuchNodes(SlurmError):
    """None that are in service could ever run such a job."""


def error_from(command: str, stderr: str) -> SlurmError:
    kinds = (NO_CONTACT, NoAnswer), (NO_SUCH_NODES, NoSuchNodes)
    kind = next((kind for words, kind in kinds if words.search(stderr)), SlurmError)
    return kind(printable(stderr.strip().rpartition("\n")[2]) or f"{command} failed")


class _Record:
    def __init__(self, text: str) -> None:
        self._text = text

    def _read(self, name: str, convert: Callable[[str], T], absent: str | None = None) -> T:
        """Users' own text, such as a comment, comes after the fields, so the first one counts."""
        found = re.search(rf"(?<!\S){name}=(\S*)", self._text)
        if (value := found[1] if found else absent) is None:
            raise SlurmError(f"scontrol shows no {name}")
        try:
            return convert(value)
        except ValueError:
            raise SlurmError(f"scontrol shows {name} as {value!r}") from None


def _split(text: str, first_field: str) -> list[str]:
    records = re.split(rf"(?m)^(?={first_field}=)", text)[1:]
    if not records:
        raise SlurmError(
            f"scontrol shows no {first_field}; its answer begins {text.strip()[:40]!r}"
        )
    return records


def _moment(value: str) -> float | None:
    return None if value in NOTHING else float(value)


def _nodes(value: str) -> list[str]:
    return [] if value in NOTHING else hostlist.expand(value)


def _gres(value: str) -> str:
    """From `cpu=4,gres/gpu:a100=2`, or an older release's `gres:gpu:a100:2`, to `gpu:a100:2`."""
    return ",".join(re.findall(r"gres[/:]([^,]+)", value.replace("=", ":")))


@dataclass(frozen=True)
class Needs:
    """What a job asks of its nodes."""

    options: tuple[str, ...]  # sbatch's
    tasks_per_node: int
    cpus_per_task: int
    gpus: str  # of `--gpus`, in this release's own notation


class ShownJob(_Record):
    """A job, a task of an array, or a part of a heterogeneous job. Times are the wall clock's."""

    def __init__(self, text: str) -> None:
        super().__init__(re.sub(r"JobName=.*", "", text, count=1))  # a name may look like a field

    @property
    def plain_id(self) -> str:
        return str(self._read("JobId", int))

    @property
    def state(self) -> QueueState:
        def convert(value: str) -> QueueState:
            for state, names in JOB_STATES.items():
                if value in names.split():
                    return state
            raise ValueError

        return self._read("JobState", convert)

    @property
    def requeues(self) -> int:
        return self._read("Restarts", int)

    @property
    def batch_host(self) -> str:
        """Empty under salloc. The flag is a counter, which a requeue may raise."""
        return self._read("BatchHost", str) if self._read("BatchFlag", int) else ""

    @property
    def may_requeue(self) -> bool:
        return bool(self._read("Requeue", int) and self._read("BatchFlag", int))

    @property
    def nodes(self) -> list[str]:
        """Without those that have failed. While it ends, only those that are not yet done."""
        return self._read("NodeList", _nodes)

    def nodes_wanted(self, allocated: int) -> NodesWanted:
        """The `allocated` count must do on 22.05, and once a node's loss has changed ReqTRES."""
        asked = "" if self.shrunk else self._read("ReqTRES", str, absent="")
        count = re.search(r"\bnode=(\d+)", asked)
        named, excluded = (self._read(each, _nodes) for each in ("ReqNodeList", "ExcNodeList"))
        return NodesWanted(int(count[1]) if count else allocated, tuple(named), tuple(excluded))

    def needs(self, allocated: int) -> Needs:
        values = {option: self._read(name, str, "") for name, option in SBATCH_OPTIONS.items()}
        values["gres"] = self._read("TresPerNode", _gres, absent="")
        values["gpus-per-task"] = gpus_in(self._read("TresPerTask", str, absent=""))
        unset = (*NOTHING, "0", "UNLIMITED")
        return Needs(
            tuple(f"--{option}={value}" for option, value in values.items() if value not in unset),
            max(self._read("NumTasks", int) // allocated, 1),
            self._read("CPUs/Task", int),
            self._read("TresPerJob", str, absent=""),
        )

    @property
    def partition(self) -> str:
        return self._read("Partition", str)

    def partitions(self, script: str, default: str) -> str:
        """A running job shows only the one that it is in, so its list is sought at the source.

        `default` is SBATCH_PARTITION. Older releases do not show sbatch's command line.
        """
        own = self.partition
        command_line = re.findall(r"(?m)^ +SubmitLine=.*", self._text)
        text = "\n".join([*command_line, f" -p {default}", *reversed(_sbatch_lines(script))])
        lists = re.findall(r"""\s(?:-p *|--partition[= ]+)["']?([^\s"']+)""", text)
        return lists[0] if lists and own in lists[0].split(",") else own

    @property
    def script_signal(self) -> int:
        """The one that has ended the batch script, or 0."""
        return self._read("ExitCode", lambda value: int(value.partition(":")[2]))

    @property
    def submitted(self) -> float:
        """Or requeued."""
        return self._read("SubmitTime", float)

    @property
    def started(self) -> float:
        return self._read("StartTime", float)

    @property
    def end(self) -> float:
        return self._read("EndTime", _moment) or math.inf

    @property
    def time_limit_end(self) -> float:
        """Some releases put the end of a job without a limit a year ahead."""
        return math.inf if self._read("TimeLimit", str) == "UNLIMITED" else self.end

    @property
    def shrunk(self) -> float | None:
        """When it last lost a node."""
        return self._read("ResizeTime", _moment, absent="")

    @property
    def preemption_grace(self) -> float | None:
        """The `GraceTime` that it has been given, if it is being preempted and still runs.

        For a job without a time limit it does not show, and then only SLURM ends the wait.
        """
        since = self._read("PreemptTime", _moment, absent="")
        return max(self.end - since, 0) if since and self.state is QueueState.RUNNING else None

    @property
    def fewest_gpus(self) -> int:
        """On any of its nodes. It takes `--details`."""
        if not (rows := re.findall(r"(?m)^ +Nodes=\S+ CPU_IDs=.* GRES=(.*)", self._text)):
            raise SlurmError("scontrol does not show what the job has on each node")
        counts = (re.findall(r"\bgpu(?::[^:(,]+)?:(\d+)\(", row) for row in rows)
        return min(sum(map(int, each)) for each in counts)


def jobs(text: str) -> list[ShownJob]:
    return list(map(ShownJob, _split(text, "JobId")))


class ShownNode(_Record):
    @property
    def name(self) -> str:
        return self._read("NodeName", str)

    @property
    def address(self) -> str:
        return self._read("NodeAddr", str)

    @property
    def state(self) -> NodeState:
        flags = self._read("State", _flags)
        return next((NODE_STATES[each] for each in NODE_STATES if each in flags), NodeState.UP)

    @property
    def is_silent(self) -> bool:
        return "NOT_RESPONDING" in self._read("State", _flags)

    @property
    def reason(self) -> str:
        """The administrator's, without who gave it and when."""
        found = re.search(r"(?m)^ +Reason=(.*?)( \[\S+@\S+\])?$", self._text)
        return printable(found[1]) if found else ""


def _flags(value: str) -> list[str]:
    return value.split("+")


def nodes(text: str) -> list[ShownNode]:
    return list(map(ShownNode, _split(text, "NodeName")))


class ShownStep(_Record):
    @property
    def id(self) -> str:
        return self._read("StepId", str)

    @property
    def name(self) -> str:
        return self._read("Name", str)

    @property
    def nodes(self) -> list[str]:
        return self._read("NodeList", _nodes)


def steps(text: str) -> list[ShownStep]:
    is_empty = re.fullmatch(r"\s*(Job step \S+ not found\s*)?", text)
    return [] if is_empty else list(map(ShownStep, _split(text, "StepId")))


def gpus_in(tres: str) -> str:
    """As `--gpus` takes them: `2`, or `a100:2`."""
    return ",".join(re.findall(r"(?:^|,)gpu:([^,]+)", _gres(tres)))


def _sbatch_lines(script: str) -> list[str]:
    heading = re.match(r"(?:[ \t]*(?:#.*)?\r?\n)*", script)  # sbatch reads no further
    return re.findall(r"(?m)^#SBATCH[^#\n]*", heading[0]) if heading else []


def asks_for_no_kill(script: str) -> bool:
    return any(re.search(r"\s(-k|--no-k(i(ll?)?)?)(\s|$)", line) for line in _sbatch_lines(script))


def setting(config: str, name: str) -> str | None:
    """From `scontrol show config`, or from slurm.conf, where the last one counts."""
    values = re.findall(rf'(?im)^[^#\n]*?\b{name}[ \t]*=[ \t]*"?([^\s#"]+)', config)
    return values[-1] if values and values[-1] not in NOTHING else None


def release(config: str) -> tuple[int, int]:
    """The controller's, such as (24, 11), from `scontrol show config`."""
    if not (found := re.match(r"(\d+)\.(\d+)", setting(config, "SLURM_VERSION") or "")):
        raise SlurmError("scontrol shows no SLURM_VERSION")
    return int(found[1]), int(found[2])

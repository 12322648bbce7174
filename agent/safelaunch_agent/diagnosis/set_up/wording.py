"""The words for each flaw, and its cure."""

from safelaunch_agent.model.set_up import HIDDEN, Flaw, FlawKind
from safelaunch_agent.model.wording import advise_excluding, printable, size, some_of

EXCLUDE = advise_excluding("{hosts}")
ONE_ENVIRONMENT = "use one environment on all nodes"
NO_WAY = "unset {subject}, or name an interface that `ip addr` lists"
# What one node does, and the cure.
WORDS = {
    FlawKind.SCRIPT: ("has another {subject} than the others", "copy the same one to every node"),
    FlawKind.VERSION: ("has {subject} {own}, and others {usual}", ONE_ENVIRONMENT),
    FlawKind.DRIVER: ("has {subject} {own}, and others {usual}", EXCLUDE),
    FlawKind.GPU_COUNT: (
        "has {own} GPU(s), and others {usual}",
        "ask for the same number on each (--gpus-per-node), or see `nvidia-smi` there",
    ),
    FlawKind.GPU_KIND: (
        "has GPUs of the kind {own} (a PCI id), and others {usual}",
        "ask for one kind (--constraint), since the slowest sets the pace",
    ),
    FlawKind.VARIABLE: ("has {own}, but the others have {usual}", "set it alike on all nodes"),
    FlawKind.NO_INTERFACE: ("has no interface for {subject}={own}", NO_WAY),
    FlawKind.INTERFACE_DOWN: ("has {own} down, which {subject} chooses", NO_WAY),
    FlawKind.INTERFACE_LEADS_NOWHERE: (
        "cannot be reached on {own}, which {subject} chooses",
        NO_WAY,
    ),
    FlawKind.NO_ADAPTER: (
        "has no active port for {own}, of {subject}",
        "unset {subject}, since there is no active adapter",
    ),
    FlawKind.LONG_TMPDIR: (
        "has a TMPDIR of {own} bytes, in which a loader's workers cannot make their sockets",
        "set it to a path of {usual} bytes or fewer",
    ),
    FlawKind.FEW_CPUS: (
        "has {own} CPU(s) for {usual} ranks",
        "add `#SBATCH --cpus-per-task={usual}`, or more for loader workers, and give srun the same",
    ),
    FlawKind.BOUND_TO_FEW_CPUS: (
        "has {usual} ranks bound to {own} CPU(s), though the job holds more",
        "start safelaunch with `srun --cpu-bind=none`",
    ),
    FlawKind.IDLE_GPUS: (
        "has {own} GPUs for {usual} rank(s)",
        "to use them all, give --nproc-per-node gpu",
    ),
    FlawKind.PORT_DOWN: ("has port {subject} {own}, which is active on the others", EXCLUDE),
    FlawKind.PORT_MISSING: ("has no port {subject}, which is active on the others", EXCLUDE),
    FlawKind.PORT_SLOW: ("has port {subject} at {own} Gb/s, and others at {usual}", EXCLUDE),
    FlawKind.LOW_MEMLOCK: (
        "can lock only {own} of memory, which is too little for RDMA",
        "add `#SBATCH --propagate=NONE` and `ulimit -l unlimited`; in Docker, --ulimit memlock=-1",
    ),
    FlawKind.NO_VERBS: (
        "has InfiniBand but no /dev/infiniband, so NCCL falls back to sockets",
        "give the container /dev/infiniband; outside one, have ib_uverbs loaded",
    ),
    FlawKind.OVER_ETHERNET: (
        "sends {own}/s of its ranks' traffic over Ethernet, while InfiniBand stands still",
        "run with NCCL_DEBUG=INFO, whose NET/IB lines say why NCCL does not use it",
    ),
    FlawKind.NO_SCRIPT: (
        "cannot read {subject}",
        "put it on a shared file system, or copy it there",
    ),
    FlawKind.FEW_GPUS: ("has {own} GPU(s) for {usual} rank(s)", "lower --nproc-per-node"),
    FlawKind.SMALL_SHM: ("has {own} MiB free in /dev/shm", "clear it, or enlarge it"),
    FlawKind.FEW_DESCRIPTORS: ("allows {own} open files", "raise ulimit -n to {usual}"),
    FlawKind.UNREACHABLE: ("cannot be reached {own}", "check its name, routes and firewall"),
    FlawKind.UNWRITABLE: (
        "cannot write to {subject} ({own})",
        "check that it is mounted there, and its permissions",
    ),
    FlawKind.UNSHARED: (
        "sees another {subject} than the others",
        "put --checkpoint-dir on a shared file system",
    ),
    FlawKind.SLOW_NODE: ("reaches {own} in an all_reduce, and the median is {usual}", EXCLUDE),
}
PLURALS = {"has": "have", "sends": "send", "allows": "allow", "sees": "see", "reaches": "reach"}
INTERFACE_FLAWS = (FlawKind.NO_INTERFACE, FlawKind.INTERFACE_DOWN, FlawKind.INTERFACE_LEADS_NOWHERE)


def describe(flaw: Flaw) -> str:
    verb, _, rest = predicate_of(flaw).partition(" ")
    verb = PLURALS.get(verb, verb) if flaw.hosts[1:] else verb
    return f"{printable(some_of(flaw.hosts))} {verb} {rest}"


def predicate_of(flaw: Flaw) -> str:
    """For one node."""
    own, usual = flaw.own, flaw.usual
    if flaw.kind is FlawKind.VARIABLE and own.startswith(HIDDEN) and usual.startswith(HIDDEN):
        return printable(f"has another {flaw.subject} than the others")
    if flaw.kind is FlawKind.VARIABLE:
        own, usual = _setting(flaw.subject, own), _setting(flaw.subject, usual)
    elif flaw.kind in (FlawKind.LOW_MEMLOCK, FlawKind.OVER_ETHERNET):
        own = size(float(own))
    return printable(WORDS[flaw.kind][0].format(subject=flaw.subject, own=own, usual=usual))


def cure_for(flaw: Flaw) -> str:
    cure = WORDS[flaw.kind][1]
    if flaw.kind in INTERFACE_FLAWS and flaw.usual:
        cure = "export {subject}={usual}, which leads to the head; or unset it"
    elif flaw.kind is FlawKind.NO_ADAPTER and flaw.usual:
        cure = "unset {subject}, or choose among {usual}"
    elif flaw.kind is FlawKind.OVER_ETHERNET and flaw.subject:
        cure = "unset {subject}"
    return printable(cure.format(subject=flaw.subject, usual=flaw.usual, hosts=some_of(flaw.hosts)))


def in_full(flaw: Flaw) -> str:
    return f"{describe(flaw)}; {cure_for(flaw)}"


def _setting(name: str, value: str) -> str:
    if not value:
        return f"no {name}"
    return f"{name} set" if value.startswith(HIDDEN) else f"{name}={value}"

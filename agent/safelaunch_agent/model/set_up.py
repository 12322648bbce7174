"""What a node tells of its software, settings and links, and the flaws that may be in that."""

import enum

from msgspec import Struct

GLOO_INTERFACE, NCCL_INTERFACE = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
NCCL_ADAPTERS = "NCCL_IB_HCA"
DRIVER = "GPU driver"  # among the versions
HIDDEN = "#"  # begins the checksum that stands for a value which may be a secret
CHECKPOINT_WITNESSES = 3  # the nodes whose files the others look for


class Interface(Struct, frozen=True, array_like=True, gc=False):
    name: str
    addresses: tuple[str, ...]  # a library takes the first
    is_running: bool = True


class Port(Struct, frozen=True, array_like=True, gc=False):
    """Of an RDMA adapter."""

    adapter: str
    number: int
    state: str = "ACTIVE"
    rate: float = 0.0  # in Gb/s
    is_infiniband: bool = True  # and else Ethernet

    @property
    def name(self) -> str:
        return f"{self.adapter}:{self.number}"

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"


class LinkTrouble(Struct, frozen=True):
    """Of a port or an interface that was up when the attempt began, since then."""

    link: str
    is_down: bool = False
    went_down: int = 0
    errors: int = 0
    # When each count was last seen to grow, on the node's clock.
    went_down_at: float = 0.0
    errors_at: float = 0.0


class Holding(Struct, frozen=True):
    """What SLURM has given the job on one node."""

    cpus: int
    gpus: int  # 0 if they are not this agent's to use up


class NodeFacts(Struct, frozen=True, omit_defaults=True):
    host: str
    ranks: int = 1
    network: str = ""  # nodes that have the same reach each other by loopback
    address: str | None = None  # its own end of the way to the head, unless that is loopback
    head_address: str | None = None  # and the other end
    script: str = ""  # empty if there is no file to compare
    script_digest: str | None = None  # None if it cannot be read
    versions: dict[str, str] = {}  # those that are known
    gpus: int = 0
    gpu_kinds: tuple[str, ...] = ()  # PCI ids
    cpus: int = 0  # on which the ranks may run
    machines_cpus: int = 0
    holding: Holding | None = None
    variables: dict[str, str] = {}
    interfaces: tuple[Interface, ...] = ()  # only if a variable names one
    tmpdir_length: int = 0
    ports: tuple[Port, ...] = ()
    has_verbs: bool = True  # /dev/infiniband
    memlock: int | None = None  # None is unlimited
    # While ranks run:
    troubles: tuple[LinkTrouble, ...] = ()
    ethernet_rate: float = 0.0  # in bytes a second, once NCCL's traffic has been seen there


class CheckedFacts(Struct, frozen=True):
    """What only `--preflight` and `--check` find out, or hold against a node."""

    gpus: int  # as torch counts them
    sharers: int  # the ranks that have to share those
    shm_free: int
    descriptors: int
    unreachable: str = ""  # why the first node could not connect to this one
    checkpoint_dir: str = ""
    unwritable: str = ""  # why it cannot write there
    witnesses: tuple[int, ...] = ()  # whose files it sees there


class FlawKind(enum.Enum):
    # Nodes that differ
    SCRIPT = enum.auto()
    VERSION = enum.auto()
    DRIVER = enum.auto()
    GPU_COUNT = enum.auto()
    GPU_KIND = enum.auto()
    VARIABLE = enum.auto()
    # Settings that cannot work
    NO_INTERFACE = enum.auto()
    INTERFACE_DOWN = enum.auto()
    INTERFACE_LEADS_NOWHERE = enum.auto()
    NO_ADAPTER = enum.auto()
    LONG_TMPDIR = enum.auto()
    # Waste
    FEW_CPUS = enum.auto()
    BOUND_TO_FEW_CPUS = enum.auto()  # though the job holds enough
    IDLE_GPUS = enum.auto()
    # The fabric
    PORT_DOWN = enum.auto()
    PORT_MISSING = enum.auto()
    PORT_SLOW = enum.auto()
    LOW_MEMLOCK = enum.auto()
    NO_VERBS = enum.auto()
    OVER_ETHERNET = enum.auto()
    # Only in a check
    NO_SCRIPT = enum.auto()
    FEW_GPUS = enum.auto()
    SMALL_SHM = enum.auto()
    FEW_DESCRIPTORS = enum.auto()
    UNREACHABLE = enum.auto()
    UNWRITABLE = enum.auto()
    UNSHARED = enum.auto()
    SLOW_NODE = enum.auto()


class Flaw(Struct, frozen=True):
    """One finding, folded over the nodes that have it."""

    kind: FlawKind
    nodes: tuple[int, ...]  # their places among those that were judged
    hosts: tuple[str, ...]
    subject: str = ""  # such as the file, the variable or the port
    own: str = ""  # what the first of them has
    usual: str = ""  # what the others have, or what it takes

    @property
    def fails_check(self) -> bool:
        is_checks_own = self.kind.value >= FlawKind.NO_SCRIPT.value
        return is_checks_own or self.kind in (FlawKind.SCRIPT, FlawKind.VERSION)

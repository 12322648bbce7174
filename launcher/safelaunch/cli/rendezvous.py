"""Works out how the nodes meet, from torchrun's options and from SLURM's step."""

import math
import re
import uuid
from dataclasses import dataclass, replace

from safelaunch.cli.options import Options
from safelaunch_agent.model.job_spec import LARGEST_NUMBER, Backend, Rendezvous
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import warning
from safelaunch_agent.net import ip
from safelaunch_agent.output.console import say_now
from safelaunch_agent.slurm.step import Step

STATIC_PORT, C10D_PORT = 29500, 29400
YES, NO = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")


@dataclass(frozen=True)
class Size:
    least: int
    most: int

    @classmethod
    def parse(cls, text: str | None, all_nodes: int) -> "Size":
        text = "1" if text is None else text.replace("auto", str(all_nodes))
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?::\s*(\d{1,9})\s*)?", text)
        if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
            raise LaunchError(
                f"--nnodes cannot be {text!r}; give auto, N or MIN:MAX, with 1 <= MIN <= MAX < 10^9"
            )
        return cls(int(match[1]), int(match[2] or match[1]))


@dataclass(frozen=True)
class RendezvousConf:
    values: dict[str, str]

    @classmethod
    def parse(cls, text: str) -> "RendezvousConf":
        pairs = [item.partition("=") for item in text.split(",")] if text.strip() else []
        values = {key.strip(): value.strip() for key, _, value in pairs}
        if not all(values) or not all(values.values()):
            raise LaunchError(f"--rdzv-conf cannot be {text!r}; give KEY=VALUE,KEY=VALUE")
        return cls(values)

    def seconds(self, key: str, default: float) -> float:
        text = self.values.get(key)
        if text is not None and not re.fullmatch(r"\d+(\.\d*)?([eE]\+?\d+)?", text):
            raise LaunchError(f"--rdzv-conf {key} cannot be {text!r}; give a number")
        return default if text is None else min(float(text), LARGEST_NUMBER)

    def join_timeout(self, backend: str) -> float:
        if backend in ("static", "etcd"):
            return self.seconds("timeout", self.seconds("join_timeout", 900)) or math.inf
        return self.seconds("join_timeout", 600) or math.inf

    def keep_alive_limit(self) -> float:
        """The silence that torchrun would have put up with."""
        return self.seconds("keep_alive_interval", 5) * self.seconds("keep_alive_max_attempt", 3)

    def is_host(self) -> bool | None:
        text = self.values.get("is_host")
        if text is not None and text.lower() not in YES + NO:
            raise LaunchError(f"--rdzv-conf is_host cannot be {text!r}; give true or false")
        return None if text is None else text.lower() in YES


def names_no_address(options: Options) -> bool:
    ours = options.rdzv_backend in ("static", "c10d")
    return ours and not (options.standalone or options.rdzv_endpoint or options.master_addr)


def names_no_place(options: Options) -> bool:
    return names_no_address(options) and options.node_rank is None


def plan_rendezvous(options: Options, size: Size, step: Step | None) -> Rendezvous:
    conf = RendezvousConf.parse(options.rdzv_conf)
    base = Rendezvous(
        size.least,
        size.most,
        job_id=options.rdzv_id,
        run_id=options.rdzv_id or uuid.uuid4().hex,
        local_addr=options.local_addr,
    )
    static = options.rdzv_backend == "static"
    if static and not options.standalone and not 0 <= (options.node_rank or 0) < size.most:
        raise LaunchError(
            f"--node-rank {options.node_rank} is out of range for --nnodes {size.most}; "
            f"give 0 to {size.most - 1}"
        )
    no_port = not options.rdzv_endpoint and options.master_port is None
    if options.standalone or (static and no_port and size.most == 1):
        if size.least > 1:
            raise LaunchError(
                f"--standalone is for one node, not {size.least}; try --local-cluster"
            )
        return _alone(replace(base, run_id=str(uuid.uuid4())))
    if step and size.most > 1 and step.crowded and step.tasks > size.most:
        raise LaunchError(
            f"--nnodes is {options.nnodes}, but srun started {step.tasks} agents "
            f"on {len(step.hosts)} node(s); "
            "give srun --ntasks-per-node=1, as each agent starts its own ranks"
        )
    # An agent that names its own place in a one-task step was started by hand, or by its own srun.
    if step and size.most > 1 and (step.tasks > 1 or names_no_place(options)):
        if names_no_address(options):
            return _within_step(base, options, step)
        if static and options.node_rank is None and step.tasks == size.most:
            options = replace(options, node_rank=step.node_rank)
    if static:
        return _static(base, options)
    if options.node_rank:
        say_now(warning(f"--node-rank has no effect with --rdzv-backend {options.rdzv_backend}"))
    store_type = conf.values.get("store_type", "tcp").lower()
    if options.rdzv_backend != "c10d" or store_type != "tcp":
        return replace(
            base, backend=Backend(options.rdzv_backend, options.rdzv_endpoint, conf.values)
        )
    host, port = parse_endpoint(options.rdzv_endpoint or "localhost", C10D_PORT)
    if size.most == 1 or (port == 0 and size.least == 1):
        return _alone(base)
    _refuse_port_zero(port)
    return replace(base, host=host, ports=(port,), is_head=conf.is_host())


def _alone(base: Rendezvous) -> Rendezvous:
    return replace(base, max_nodes=1, is_head=True, loopback_only=base.local_addr is None)


def _static(base: Rendezvous, options: Options) -> Rendezvous:
    port = STATIC_PORT if options.master_port is None else options.master_port
    endpoint = options.rdzv_endpoint or f"{options.master_addr or '127.0.0.1'}:{port}"
    host, port = parse_endpoint(endpoint, default_port=None)
    if base.max_nodes > 1:
        _refuse_port_zero(port)
    return replace(
        base,
        min_nodes=base.max_nodes,
        host=host,
        ports=(port,),
        is_head=not options.node_rank,
        node_rank=options.node_rank or 0,
        static=True,
        loopback_only=base.max_nodes == 1 and host in ("localhost", ip.loopback_for(host)),
    )


def _within_step(base: Rendezvous, options: Options, step: Step) -> Rendezvous:
    if step.tasks < base.min_nodes or (step.tasks > base.max_nodes and not base.is_elastic):
        raise LaunchError(
            f"--nnodes is {options.nnodes}, but srun started {step.tasks} agent(s) "
            f"on {len(step.hosts)} node(s); make it match srun's -N, or give --nnodes auto"
        )
    planned = step.rendezvous(base, options.node_rank)
    if options.master_port:
        _, port = parse_endpoint(f"{step.hosts[0]}:{options.master_port}", None)
        return replace(planned, ports=(port,), static=True)
    return planned


def parse_endpoint(endpoint: str, default_port: int | None) -> tuple[str, int]:
    """The split is at the last colon, so an IPv6 address needs brackets only without a port."""
    text = endpoint.strip()
    has_port = ":" in text and not text.endswith("]")
    host, port = text.rsplit(":", 1) if has_port else (text, str(default_port))
    host = host.removeprefix("[").removesuffix("]")
    if not (re.fullmatch(r"[\w.:%-]+", host) and port.isdecimal() and int(port) < 2**16):
        raise LaunchError(f"{endpoint!r} is no address; give HOST:PORT, with a port up to 65535")
    return host, int(port)


def _refuse_port_zero(port: int) -> None:
    if port == 0:
        raise LaunchError("the other nodes cannot find port 0; name a port")

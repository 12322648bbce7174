"""Makes sure of enough file descriptors, before their lack could strike in the middle of a job."""

import resource

from safelaunch_agent.model.incidents import EXIT_FAILURE
from safelaunch_agent.model.job_spec import JobSpec
from safelaunch_agent.model.launch_error import LaunchError

BASE = 56
PER_RANK = 8  # its connections to the agent, and its relays
PER_TEED_STREAM = 2
JOINING_AT_ONCE = 1024  # each of those has a second connection for a moment
MOST = 2**20


def raise_limit(spec: JobSpec, nodes: int = 0) -> None:
    check_limit(spec, nodes)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, _allowed()), hard))


def check_limit(spec: JobSpec, nodes: int) -> None:
    """`nodes` is for the head. Any node may become that, so the error names the head's need."""
    if _allowed() < _needed(spec, nodes):
        raise LaunchError(
            f"this job needs up to {_needed(spec, spec.rendezvous.min_nodes)} file descriptors "
            f"here, but the hard limit is {resource.getrlimit(resource.RLIMIT_NOFILE)[1]}; "
            "raise it (ulimit -Hn, or PropagateResourceLimits under SLURM)",
            EXIT_FAILURE,
        )


def _needed(spec: JobSpec, nodes: int) -> int:
    """The head holds a connection to each node, and its store one to each rank."""
    teed = sum(mask.bit_count() for mask in spec.logs.tee)
    agent = PER_RANK * spec.ranks + PER_TEED_STREAM * teed + nodes + min(nodes, JOINING_AT_ONCE)
    return BASE + max(agent, nodes * spec.ranks)


def _allowed() -> int:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MOST if hard == resource.RLIM_INFINITY else min(hard, MOST)

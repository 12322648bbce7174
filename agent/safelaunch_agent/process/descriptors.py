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
    """`nodes` is for the head: it holds a connection to each, and its store one to each rank."""
    teed = sum(mask.bit_count() for mask in spec.logs.tee)
    agent = PER_RANK * spec.ranks + PER_TEED_STREAM * teed + nodes + min(nodes, JOINING_AT_ONCE)
    needed = BASE + max(agent, nodes * spec.ranks)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = MOST if hard == resource.RLIM_INFINITY else min(hard, MOST)
    if allowed < needed:
        raise LaunchError(
            f"this job needs {needed} file descriptors here, but the hard limit is {hard}; "
            "raise it (ulimit -Hn, or PropagateResourceLimits under SLURM)",
            EXIT_FAILURE,
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))

"""The settings by which a job goes on: restarts, elasticity, `--requeue` and `--recover`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from safelaunch_agent.model.job_history import AnyEntry
from safelaunch_agent.model.job_spec import Check, JobSpec


@dataclass(frozen=True)
class Policy:
    min_nodes: int
    max_nodes: int
    max_restarts: int = 0
    check: Check = Check.NONE
    settles_requeue: bool = False  # --requeue, which --recover implies
    recovers: bool = False
    # Only --recover has the rest.
    nodes: tuple[str, ...] = ()  # all that are to have an agent, by SLURM's names
    batch_host: str = ""
    no_requeue: str = ""  # why the job cannot be requeued for other nodes
    past: Sequence[AnyEntry] = ()  # the history, up to this allocation's start

    @staticmethod
    def of(spec: JobSpec) -> "Policy":
        rendezvous, job = spec.rendezvous, spec.slurm_job
        settles_requeue = job is not None and job.max_requeues is not None
        policy = Policy(
            rendezvous.min_nodes,
            rendezvous.max_nodes,
            spec.max_restarts,
            spec.check,
            settles_requeue,
        )
        if (recovery := spec.recovery) is None:
            return policy
        return replace(
            policy,
            recovers=True,
            nodes=recovery.nodes,
            batch_host=recovery.batch_host,
            no_requeue=recovery.no_requeue,
            past=recovery.past,
        )

    @property
    def is_elastic(self) -> bool:
        return self.min_nodes < self.max_nodes

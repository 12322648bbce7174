"""The settings by which a job goes on: restarts, elasticity, `--requeue` and `--recover`."""

import signal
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
    no_requeue: str = ""  # why the job cannot be requeued
    warn_before: float = 0.0
    warn_signal: int = signal.SIGUSR1
    keeps_history: bool = False
    checkpoint_dir: str | None = None
    prepares_restarts: bool = False  # --before-restart
    recovers: bool = False
    # Only --recover has the rest.
    nodes: tuple[str, ...] = ()  # all that are to have an agent, by SLURM's names
    batch_host: str = ""
    past: Sequence[AnyEntry] = ()  # the history, up to this allocation's start

    @staticmethod
    def of(spec: JobSpec) -> "Policy":
        rendezvous, job, recovery = spec.rendezvous, spec.slurm_job, spec.recovery
        policy = Policy(
            rendezvous.min_nodes,
            rendezvous.max_nodes,
            spec.max_restarts,
            spec.check,
            checkpoint_dir=spec.checkpoint_dir,
            prepares_restarts=spec.before_restart is not None,
        )
        if job:
            policy = replace(
                policy,
                settles_requeue=job.max_requeues is not None,
                no_requeue=job.over_limit(has_saved=True),
                warn_before=job.warn_before,
                warn_signal=job.warn_signal,
                keeps_history=True,
            )
        if recovery:
            policy = replace(
                policy,
                recovers=True,
                nodes=recovery.nodes,
                batch_host=recovery.batch_host,
                no_requeue=recovery.no_requeue,
                past=recovery.past,
            )
        return policy

    @property
    def may_requeue(self) -> bool:
        return (self.settles_requeue or self.recovers) and not self.no_requeue

    @property
    def is_elastic(self) -> bool:
        return self.min_nodes < self.max_nodes

"""Keeps the job's state in a Prometheus text file, for node_exporter's textfile collector."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from safelaunch_agent.model.notices import Sayer, warning
from safelaunch_agent.model.phases import Phase
from safelaunch_agent.model.slowness import JobTimes
from safelaunch_agent.output.report_file import replace_file
from safelaunch_agent.system.tasks import in_thread, wait_at_most

INTERVAL = 5.0


@dataclass(frozen=True)
class Figures:
    phase: Phase
    attempt: int
    restarts: int
    nodes: int
    spare_nodes: int
    ranks: int
    waits: Sequence[float]  # in seconds, of each rank that has waited for long
    exit_code: int | None
    times: JobTimes | None


async def keep_up_to_date(
    path: Path,
    run: str,
    read: Callable[[], Figures],
    finished: asyncio.Event,
    say: Sayer,
) -> None:
    """Returns once the file shows how the job ended."""
    complained = last = False
    while not last:
        last = finished.is_set()
        try:
            await in_thread(replace_file, path, _render(run, read()))
        except OSError as error:
            if not complained:
                say(warning(f"cannot write {path}: {error.strerror}"))
            complained = True
        await wait_at_most(finished, INTERVAL)


def _render(run: str, job: Figures) -> bytes:
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    registry = CollectorRegistry()
    phase = Gauge("safelaunch_phase", "1 for the job's phase.", ["run", "phase"], registry=registry)
    for each in Phase:
        phase.labels(run, each.value).set(each is job.phase)
    if times := job.times:
        meaning = "The share of the ranks' time for each use."
        shares = Gauge("safelaunch_time_share", meaning, ["run", "use"], registry=registry)
        for use, share in times.shares.items():
            shares.labels(run, use.value).set(share)
    for name, meaning, value in [
        ("attempt", "The attempt, from 0.", job.attempt),
        ("restarts", "Restarts after a failure.", job.restarts),
        ("nodes", "Nodes that run ranks.", job.nodes),
        ("spare_nodes", "Nodes that wait for a place.", job.spare_nodes),
        ("ranks", "The world size.", job.ranks),
        ("waiting_ranks", "Ranks in a long wait for others.", len(job.waits)),
        ("longest_wait_seconds", "The longest such wait.", max(job.waits, default=0)),
        ("step_seconds", "The mean time of a step.", times.step_seconds if times else None),
        ("slowest_rank", "The one that others wait for.", times.slowest_rank if times else None),
        ("updated_timestamp_seconds", "When this was written.", time.time()),
        ("exit_code", "Once the job has ended.", job.exit_code),
    ]:
        if value is not None:
            Gauge(f"safelaunch_{name}", meaning, ["run"], registry=registry).labels(run).set(value)
    return generate_latest(registry)

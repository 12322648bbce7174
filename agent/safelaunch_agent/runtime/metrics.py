"""Keeps the job's state in a Prometheus text file, for node_exporter's textfile collector."""

import asyncio
import time
from pathlib import Path

from safelaunch_agent.protocol.coordinator import Coordinator
from safelaunch_agent.protocol.phases import Phase
from safelaunch_agent.runtime.report_file import replace_file
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.tasks import in_thread, wait_at_most

INTERVAL = 5.0


async def keep_up_to_date(site: Site, coordinator: Coordinator, finished: asyncio.Event) -> None:
    """Returns once the file shows how the job ended."""
    assert site.spec.metrics_file
    path, complained, last = Path(site.spec.metrics_file), False, False
    while not last:
        last = finished.is_set()
        try:
            await in_thread(replace_file, path, _render(site, coordinator))
        except OSError as error:
            if not complained:
                site.console.say(f"warning: cannot write {path}: {error.strerror}")
            complained = True
        await wait_at_most(finished, INTERVAL)


def _render(site: Site, coordinator: Coordinator) -> bytes:
    from prometheus_client import CollectorRegistry, Gauge, generate_latest

    registry, now, roster = CollectorRegistry(), site.clock(), coordinator.state.roster
    run = site.spec.slurm_job.id if site.spec.slurm_job else site.job[:8]
    nodes = coordinator.testimonies() if coordinator.state.phase is Phase.RUNNING else []
    waits = [
        now - node.on_heads_clock(each.wait_at)
        for node in nodes
        for each in node.status.standings
        if each.waits
    ]
    verdict = coordinator.state.verdict
    phase = Gauge("safelaunch_phase", "1 for the job's phase.", ["run", "phase"], registry=registry)
    for each in Phase:
        phase.labels(run, each.value).set(each is coordinator.state.phase)
    for name, meaning, value in [
        ("attempt", "The attempt, from 0.", max(coordinator.state.attempt, 0)),
        ("restarts", "Restarts after a failure.", coordinator.state.restarts),
        ("nodes", "Nodes that run ranks.", len(roster.placed)),
        ("spare_nodes", "Nodes that wait for a place.", len(roster.spares)),
        ("ranks", "The world size.", sum(each.node.ranks for each in roster.placed)),
        ("waiting_ranks", "Ranks in a long wait for others.", len(waits)),
        ("longest_wait_seconds", "The longest such wait.", max(waits, default=0)),
        ("updated_timestamp_seconds", "When this was written.", time.time()),
        ("exit_code", "Once the job has ended.", verdict.exit_code if verdict else None),
    ]:
        if value is not None:
            Gauge(f"safelaunch_{name}", meaning, ["run"], registry=registry).labels(run).set(value)
    return generate_latest(registry)

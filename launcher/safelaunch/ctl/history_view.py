"""Finds the history of a SLURM job, and shows it."""

import datetime
import time
from pathlib import Path

from safelaunch.ctl.client import ControlError, NoJob, is_running
from safelaunch_agent.model import history_summary
from safelaunch_agent.model.job_history import FORMAT_VERSION, JobEnded, Requeued
from safelaunch_agent.output import history_folder


def describe(job: str, root: Path | None) -> str:
    """Of each cluster that has had a job with this id."""
    root = root or history_folder.default_root()
    histories = {each: history_folder.read(each) for each in history_folder.find(root, job)}
    pages = []
    for folder, entries in histories.items():
        if any(each.format_version > FORMAT_VERSION for each in entries):
            raise ControlError(f"{folder} is from a newer safelaunch; upgrade")
        if entries:
            began = datetime.datetime.fromtimestamp(entries[0].time)
            cluster = folder.name.partition("@")[2]
            heading = f"on the cluster {cluster}, from {began:%Y-%m-%d %H:%M:%S}"
            goes_on = not isinstance(entries[-1], JobEnded | Requeued) and is_running(job)
            page = history_summary.in_full(job, entries, time.time() if goes_on else None)
            pages.append(page.replace("\n", f"\n{heading}\n", 1))
    if not pages and (tasks := history_folder.find(root, f"{job}_*")):
        example = tasks[0].name.partition("@")[0]
        raise NoJob(f"job {job} is an array; name one of its tasks, such as {example}")
    if not pages:
        raise NoJob(
            f"{root} has no history of job {job}; it may have been given another --history-dir, "
            "have failed before it started any rank, or have ended over 90 days ago"
        )
    return "\n\n".join(pages)

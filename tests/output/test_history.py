"""A job's history on disk, and what `safelaunch-ctl report JOBID` makes of it."""

import os
import shutil
import time

import pytest
from msgspec.structs import replace

from harness import CASES, CTL
from safelaunch_agent.model.history_summary import in_brief, time_spent
from safelaunch_agent.model.job_history import (
    AllocationBegan,
    AttemptBegan,
    AttemptEnded,
    JobEnded,
    NodesJudged,
    Requeued,
    bad_nodes,
)
from safelaunch_agent.output import history_folder

HISTORY = [
    AllocationBegan("train.py", "node01", time=1000),
    AttemptBegan(time=1002),
    NodesJudged({"node02": "the agent is gone"}, time=1100),
    AttemptEnded("node02: the agent is gone", "swapping", 10, 30, 4, time=1146),
    AttemptBegan(time=1147),
    Requeued("node01: the batch host was lost", detection=50, time=1297),
    AllocationBegan("train.py", "node03", time=1597, requeues=1),
    AttemptBegan(time=1598, requeues=1),
    AttemptEnded(start_up=10, time=1708, requeues=1),
    JobEnded("succeeded", 0, time=1709, requeues=1),
]


def test_every_second_is_accounted_for():
    spent = {"training": 300, "start-up": 24, "detection": 80, "restart": 5, "queue": 300}
    assert time_spent(HISTORY) == spent | {"lost work": 0} and sum(spent.values()) == 1709 - 1000


def test_a_running_attempt_counts_until_now():
    assert time_spent(HISTORY[:2], now=1100)["training"] == 98


def test_two_jobs_of_one_batch_script_are_kept_apart():
    second = [
        AllocationBegan("evaluate.py", "node03", time=2000, requeues=1),
        AttemptBegan(time=2001, requeues=1),
        AttemptEnded(time=2010, requeues=1),
        JobEnded("succeeded", 0, time=2010, requeues=1),
    ]
    assert time_spent(HISTORY + second)["queue"] == 300
    assert in_brief("7", HISTORY + second).startswith("job 7 succeeded, after 1 attempt in 1 al")


def test_the_last_lines_count_what_came_before_a_requeue_by_slurm():
    entries = [
        entry
        for requeues, outcome in enumerate(["stopped", "succeeded"])
        for entry in (AttemptBegan(requeues=requeues), JobEnded(outcome, 0, requeues=requeues))
    ]
    assert in_brief("7", entries).startswith("job 7 succeeded, after 2 attempts in 2 allocations")


def test_a_killed_writer_and_a_head_that_was_given_up_damage_nothing(tmp_path):
    late = NodesJudged({"node03": "was silent"}, time=1300)
    for entry in (*HISTORY, late):
        history_folder.write(tmp_path, entry)
    (tmp_path / "000-1200.0-empty.json").touch()
    (tmp_path / ".000-1200.0-draft.json.1234").write_text('{"entry": "Attem')
    assert history_folder.read(tmp_path) == HISTORY
    assert list(bad_nodes(history_folder.read(tmp_path))) == ["node02"]


@pytest.mark.quick
def test_a_history_of_format_1_opens_by_its_jobs_id(lab):
    shutil.copytree(CASES / "history-format-1", lab.folder / "shared/7_2@mini")
    found, array, missing = (
        lab.command(CTL, "report", job, "--history-dir=shared") for job in ("7_2", 7, 8)
    )
    assert found.finish() == 0
    assert found.lines[0] == "job 7_2 succeeded, after 3 attempts in 2 allocations"
    assert "  node02: the agent is gone" in found.lines and "queue 5.0 min (42%)" in found.output
    assert array.finish() == 3 and "name one of its tasks, such as 7_2" in array.output
    assert missing.finish() == 3 and "has no history of job 8;" in missing.output


def test_old_histories_are_pruned_once_a_day_and_no_other_file(tmp_path):
    def make(name, days, extra=None):
        history_folder.write(folder := tmp_path / name, HISTORY[0])
        if extra:
            (folder / extra).touch()
        os.utime(folder, (0, time.time() - days * history_folder.DAY))

    make("1@mini", 91), make("2_7@mini", 89), make("3@mini", 91, "notes.json"), make("mine", 91)
    history_folder.prune(tmp_path)
    left = {each.name: len(list(each.iterdir())) for each in tmp_path.glob("[!.]*")}
    assert left == {"2_7@mini": 1, "3@mini": 1, "mine": 1}
    assert (tmp_path / "3@mini/notes.json").exists()
    make("4@mini", 91)
    history_folder.prune(tmp_path)
    assert (tmp_path / "4@mini").exists()


def test_work_after_the_last_checkpoint_is_not_counted_as_training():
    def losing(entry):
        return (
            replace(entry, lost=20.0) if isinstance(entry, AttemptEnded) and entry.cause else entry
        )

    before, after = time_spent(HISTORY), time_spent(list(map(losing, HISTORY)))
    assert after["lost work"] == before["training"] - after["training"] >= 20


def test_a_user_without_a_home_gets_no_folder_called_tilde(monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 2**31 - 7)
    assert history_folder.default_root().is_absolute()

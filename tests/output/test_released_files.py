"""What users have stored opens whole. Commit d56a9bb wrote these files; only the paths are changed.

Its job had a crash, a bad node with a requeue, and an I/O error, and then succeeded.
"""

import json

import msgspec
import pytest

from harness import CASES, CTL
from safelaunch.ctl import report_view
from safelaunch_agent.output import history_folder

JOB = CASES / "released-job"


def holds(read, stored):
    """Every stored value, whatever fields have been added since."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def test_nothing_of_the_report_is_lost():
    stored = json.loads((JOB / "report.json").read_text())
    assert len(stored["attempts"]) == 2
    assert holds(as_json(report_view.load(JOB / "report.json")), stored)


def test_nothing_of_the_history_is_lost():
    stored = [json.loads(each.read_text()) for each in sorted((JOB / "1@mini").iterdir())]
    assert len(stored) == 13
    assert holds(as_json(history_folder.read(JOB / "1@mini")), stored)


@pytest.mark.quick
def test_both_are_shown(lab):
    report = lab.command(CTL, "report", JOB / "report.json")
    history = lab.command(CTL, "report", "1", f"--history-dir={JOB}")
    assert report.finish() == 0 and "OSError: [Errno 5]" in report.output
    assert history.finish() == 0
    assert history.lines[0] == "job 1 succeeded, after 4 attempts in 2 allocations"
    assert "  node02: the script has exited with code 94" in history.output

"""No reader may take the report or the metrics of an earlier run for those of this one."""

import json
import resource
import signal

import pytest

from harness import CASES, without_torch

pytestmark = without_torch

METRICS = "# HELP safelaunch_phase 1 for the job's phase.\nsafelaunch_exit_code 0.0\n"
FILES = "--report=report.json", "--metrics-file", "job.prom"


@pytest.fixture
def earlier(lab):
    pytest.importorskip("prometheus_client")
    report = json.loads((CASES / "report-format-1.json").read_text()) | {"outcome": "succeeded"}
    return lab.script(json.dumps(report), "report.json"), lab.script(METRICS, "job.prom")


def test_a_disk_that_takes_no_more(lab, earlier):
    def allow_few_bytes():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    lab.env["PYTHONDONTWRITEBYTECODE"] = "1"  # Python would cache what is cut short
    run = lab.launch(*FILES, "--no-python", "false", preexec_fn=allow_few_bytes)
    assert run.finish() == 1 and "cannot write the report" in run.output
    assert not any(each.exists() for each in earlier)


def test_agents_that_share_the_path_and_are_killed(lab, earlier):
    job = lab.nodes(*FILES, "--no-python", "sh", "-c", "echo ready; exec sleep 600")
    for run in job:
        run.expect("ready")
    for number in (signal.SIGSTOP, signal.SIGKILL):  # or one would report the other's death
        for run in job:
            run.signal(number)
    job.finish()
    assert not earlier[0].exists()


@pytest.mark.parametrize(
    "arguments",
    [
        [*FILES, "missing.py"],
        [*FILES, "--max-restarts=many", "script.py"],
        ["--no-such-option", "7", *FILES, "script.py"],
        [*FILES, "--wrap", "false"],
    ],
    ids=["script", "value", "option", "never launched"],
)
def test_a_job_that_never_begins(lab, earlier, arguments):
    assert lab.launch(*arguments).finish() != 0
    assert not any(each.exists() for each in earlier)


def test_a_path_that_comes_from_a_variable_and_is_a_link(lab, earlier):
    (link := lab.folder / "latest.json").symlink_to(earlier[0])
    env = {"SAFELAUNCH_REPORT": "latest.json"}
    assert lab.launch("missing.py", env=env).finish() == 2 and not link.exists()
    assert lab.launch("--no-python", "true", env=env).finish() == 0
    assert link.is_symlink() and json.loads(earlier[0].read_text())["exit_code"] == 0


@pytest.mark.parametrize(
    "arguments",
    [
        [*FILES, "--dry-run", "--no-python", "true"],
        [*FILES, "--version"],
        ["--no-python", "true", *FILES],
    ],
    ids=["dry run", "version", "the script's own"],
)
def test_they_stay_if_this_is_no_run_that_writes_them(lab, earlier, arguments):
    assert lab.launch(*arguments).finish() == 0
    assert all(each.exists() for each in earlier)


@pytest.mark.parametrize("program", [["script.py"], ["-m", "evaluate"], ["7", "script.py"]])
def test_a_mistyped_option_removes_no_file_that_the_scripts_arguments_name(lab, earlier, program):
    assert lab.launch("--no-such-option", *program, *FILES).finish() == 2
    assert all(each.exists() for each in earlier)


def test_a_file_that_is_not_ours_stays(lab, earlier):
    for each in earlier:
        each.write_text('{"outcome": "a year of work"}')
    assert lab.launch(*FILES, "missing.py").finish() == 2
    assert all("a year of work" in each.read_text() for each in earlier)

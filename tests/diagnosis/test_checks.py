"""`--check` and `--preflight`."""

from harness import SAFELAUNCH, Nodes, free_port


def test_check_needs_no_script(lab):
    run = lab.launch("--check", "--nnodes=2", "--local-cluster")
    assert run.finish() == 0
    (line,) = run.lines
    assert "preflight passed: 2 rank(s) on 2 node(s)" in line and line.endswith("gloo")


def test_after_the_preflight_the_script_runs_as_if_it_came_first(lab):
    script = lab.script("import os; print('ran', os.environ['TORCHELASTIC_RESTART_COUNT'])")
    run = lab.launch("--preflight", "--preload=json", "--log-dir=logs", script)
    assert run.finish() == 0
    assert "preflight passed" in run.lines[0] and run.lines[-1] == "ran 0"
    assert [each.name for each in lab.folder.glob("logs/*/attempt_*")] == ["attempt_0"]


def test_a_script_that_differs_or_is_missing_stops_the_job_before_it_starts(lab):
    lab.script("print('ran')", "0/train.py")
    lab.script("print('ran too')", "1/train.py")
    (lab.folder / "2").mkdir()
    launch = (
        f"exec {SAFELAUNCH} --preflight --max-restarts=3 --nnodes=3 --master-port={free_port()}"
    )
    job = Nodes(
        lab.command("sh", "-c", f"cd {n}; {launch} --node-rank={n} train.py") for n in range(3)
    )
    assert job.finish() == [1, 1, 1]
    assert "rank 1 on HOST: preflight: has another train.py" in job.verdict
    assert "cannot read train.py; put it on a shared file system" in job[0].output
    assert "ran" not in job.output.split() and "restart 1" not in job.output

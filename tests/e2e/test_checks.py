"""`--check`, `--preflight` and `--dry-run`."""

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
    assert "rank 1 on HOST: SystemExit: preflight: has another train.py" in job.verdict
    assert "cannot read train.py; put it on a shared file system" in job[0].output
    assert "ran" not in job.output.split() and "restart 1" not in job.output


def test_a_dry_run_runs_nothing_and_names_each_source(lab):
    script = lab.script("open('ran', 'w')")
    env = {"PET_NPROC_PER_NODE": "3", "SAFELAUNCH_HANG_TIMEOUT": "90", "SAFELAUNCH_SECRET": "hush"}
    run = lab.launch(
        "--dry-run", "--nnodes=2", "--master-addr=head", script, "--lr", "a b", env=env
    )
    assert run.finish() == 0
    for expected in (
        "as node rank 0; the nodes meet at head:29500",
        f"-u {script} --lr 'a b'",
        "--nnodes 2, from the command line",
        "--nproc-per-node 3, from PET_NPROC_PER_NODE",
        "--hang-timeout 90.0, from SAFELAUNCH_HANG_TIMEOUT",
        "--heartbeat-timeout 60, from the default",
    ):
        assert expected in run.output
    assert "hush" not in run.output and not (lab.folder / "ran").exists()


def test_completion_in_bash(lab):
    load = f'eval "$({SAFELAUNCH} --print-completion bash)"'
    shell = f"{load}; _safelaunch x --hang-t; echo $COMPREPLY"
    run = lab.command("bash", "-c", shell)
    assert (run.finish(), run.output) == (0, "--hang-timeout\n")

"""What the command line answers before any job starts."""

import pytest

from harness import SAFELAUNCH


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        ([], {}, "no script was given"),
        (["missing.py"], {}, "the script missing.py does not exist"),
        (["--local-cluster", "2", "x.py"], {}, "that option takes no value"),
        (["--no-python", "no-such-program"], {}, "not an executable program"),
        (["--nnodes=0", "s.py"], {}, "--nnodes cannot be '0'"),
        (["--nnodes=3:2", "s.py"], {}, "1 <= MIN <= MAX"),
        (["--nnodes=2", "--node-rank=2", "s.py"], {}, "out of range for --nnodes 2; give 0 to 1"),
        (["--nproc-per-node=0", "s.py"], {}, "give 1 to 4096"),
        (["--nnodes=2", "--standalone", "s.py"], {}, "try --local-cluster"),
        (["--master-port=70000", "s.py"], {}, "port up to 65535"),
        (["--exit-timeout=-1", "s.py"], {}, "--exit-timeout is -1"),
        (["--exit-timeout=nan", "s.py"], {}, "--exit-timeout is nan"),
        (["--barrier-timeout=inf", "s.py"], {}, "must be finite"),
        (["--exit-barrier-timeout=-1", "s.py"], {}, "--exit-barrier-timeout is -1"),
        (["s.py"], {"SAFELAUNCH_EXIT_TIMEOUT": "soon"}, "SAFELAUNCH_EXIT_TIMEOUT is 'soon'"),
        (["--exit-timeout=5m", "s.py"], {}, "--exit-timeout is '5m'; give a number of seconds"),
        (["--max-restarts=1.5", "s.py"], {}, "--max-restarts is '1.5'; give a whole number"),
        (["s.py"], {"PET_STANDALONE": "maybe"}, "PET_STANDALONE is 'maybe'; give 1 or 0"),
        (["--exit-timout=3", "s.py"], {}, "did you mean --exit-timeout?"),
        (["--tee=4", "s.py"], {}, "--tee cannot be '4'"),
        (["--rdzv-conf=a", "s.py"], {}, "KEY=VALUE"),
        (["--log-dir=s.py", "s.py"], {}, "is a file"),
        (["--log-dir=s.py/logs", "s.py"], {}, "cannot make the log folder"),
        (["-m", "--no-python", "s.py"], {}, "exclude each other"),
        (["--on-hang=ignore", "s.py"], {}, "--on-hang cannot be 'ignore'; choose one of end, warn"),
        (["--role=caf\udce9", "s.py"], {}, "which is no UTF-8"),
        (["--nnodes=" + "9" * 5000, "s.py"], {}, "1 <= MIN <= MAX"),
        (["--report=" + "r" * 300, "s.py"], {}, "--report"),
        (["--warn-signal=KILL", "s.py"], {}, "give a signal such as USR2"),
        (["--warn-signal=soon", "s.py"], {}, "--warn-signal is 'soon'"),
        (["--checkpoint-dir=s.py", "s.py"], {}, "is a file; name its folder"),
        (["--checkpoint-dir=s3://bucket/run", "s.py"], {}, "is no folder here"),
        (["--logs-specs=nope", "s.py"], {}, "plugin is called 'nope'"),
    ],
)
def test_bad_input_gets_one_line(lab, arguments, env, words):
    lab.script("print('ran')", "s.py")
    run = lab.launch(*arguments, env=env)
    assert run.finish() == 2
    (line,) = run.lines
    assert line.startswith("safelaunch: error: ") and words in line


@pytest.mark.quick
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


@pytest.mark.quick
def test_completion_in_bash(lab):
    load = f'eval "$({SAFELAUNCH} --print-completion bash)"'
    shell = f"{load}; _safelaunch x --hang-t; echo $COMPREPLY"
    run = lab.command("bash", "-c", shell)
    assert (run.finish(), run.output) == (0, "--hang-timeout\n")

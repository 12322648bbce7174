"""`--wrap`: a torchrun beneath any command is safelaunch."""

import json
import signal
import sys
from pathlib import Path

import pytest

from harness import SAFELAUNCH

TORCHRUN = Path(SAFELAUNCH).with_name("torchrun")
SHOW = """
    import json, os, sys
    print("rank", json.dumps([sys.argv[1:], dict(os.environ), "users_site" in sys.modules]))
    sys.exit(3 if "fail" in sys.argv and os.environ["RANK"] == "1" else 0)
"""


@pytest.mark.long
def test_every_way_into_torchrun_leads_to_us(lab):
    script = lab.script(SHOW)
    tool = lab.script(
        f"""
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        run.run(run.parse_args(["--tee=1", "--log-dir=logs", "--role=r", "{script}", "run"]))
        try:
            run.main(["--nproc-per-node=2", "{script}", "fail"])
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            print("caught", rank, failure.exitcode)
    """,
        "tool.py",
    )
    lab.script("import users_site", "site/sitecustomize.py")
    site = lab.script("", "site/users_site.py").parent
    lines = (
        f"{TORCHRUN} {script} program -- -x",
        f"{sys.executable} -m torch.distributed.run -m script module",
        f"{sys.executable} {tool}",
    )
    run = lab.launch(
        "--report=report.json",
        "--wrap",
        "sh",
        "-ec",
        "; ".join(lines),
        env={"PYTHONPATH": str(site)},
    )
    assert run.finish() == 0
    ranks = [json.loads(each) for each in run.expect(r"rank (\[\[.*)")]
    assert [words for words, _, _ in ranks[:4]] == [
        ["program", "--", "-x"],
        ["module"],
        ["run"],
        ["fail"],
    ]
    for _, variables, has_users_site in ranks:
        assert "_SAFELAUNCH_RANK" in variables and has_users_site
        assert "_SAFELAUNCH_WRAP" not in variables and "torch_api" not in variables["PYTHONPATH"]
    assert "[r0]:rank [[" in run.output and list(lab.folder.glob("logs/*/attempt_0/0/stdout.log"))
    assert "caught 1 3" in run.lines and len(run.notices) == 1
    assert json.loads((lab.folder / "report.json").read_text())["root_cause"]["rank"] == 1


def test_signals_reach_the_ranks_once_and_the_wrapper_waits_for_them(lab):
    gate = lab.gate()
    script = lab.script(f"""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted := [signal.SIGUSR1, signal.SIGTERM])
        print("ready")
        while signal.sigwait(wanted) != signal.SIGTERM:
            print("warned")
        print("saving", flush=True)
        print(open("{gate}").read())
    """)
    run = lab.launch("--wrap", "sh", "-c", f"{TORCHRUN} {script}; echo goes on")
    run.expect("ready")
    run.signal(signal.SIGUSR1)
    run.expect("warned")
    run.signal(signal.SIGTERM)
    run.expect("saving")
    assert run.process.poll() is None
    gate.write_text("saved")
    assert run.finish() == 143
    assert run.lines[:4] == ["ready", "warned", "saving", "saved"] and "goes on" not in run.lines


def test_a_launch_that_we_cannot_carry_out_is_left_to_torch(lab):
    tool = lab.script("""
        import multiprocessing, os
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
        from torch.distributed.launcher.api import LaunchConfig, elastic_launch
        meeting = {"rdzv_backend": "c10d", "rdzv_endpoint": "localhost:0", "run_id": "test"}
        config = LaunchConfig(1, 1, 1, DefaultLogsSpecs("logs"), start_method="fork", **meeting)
        queue = multiprocessing.SimpleQueue()
        elastic_launch(config, lambda: queue.put("from the rank"))()
        print(queue.get())
    """)
    run = lab.launch("--wrap", sys.executable, tool)
    assert run.finish() == 0
    assert "from the rank" in run.lines
    assert run.notices == [
        "safelaunch: warning: this launch is left to torchrun, "
        "since our ranks cannot be forks of the caller"
    ]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "code", "notice"),
    [
        (
            ["--wrap", "--", "sh", "-c", "exit 7", "--help"],
            7,
            "sh has ended without calling torchrun",
        ),
        (["--wrap"], 2, "--wrap needs a command"),
        (["--wrap", "nosuch"], 2, "cannot run nosuch: No such file"),
        (["--wrap", "--hang-timeout=5", "true"], 2, "our own options go before --wrap"),
        (["--per-task", "--wrap", "true"], 2, "--per-task cannot be used"),
        (["--recover", "--wrap", "true"], 2, "--recover needs a SLURM job"),
    ],
)
def test_a_command_that_never_launches(lab, words, code, notice):
    run = lab.launch(*words)
    assert run.finish() == code
    assert len(run.notices) == 1 and notice in run.notices[0]

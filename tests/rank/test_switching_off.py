"""`--no-instrument`, `--on-hang warn`, and our part in a rank giving up by itself."""

import os
import signal
import subprocess
import sys

import pytest

from harness import Nodes, assert_quiet, needs_recorder, without_torch

WHAT_IT_SEES = """
    import faulthandler, os, sys
    print(sorted(sys.modules), sys.meta_path[1:], os.listdir("/proc/self/fd"), sys.exit.__class__)
    print(len(os.listdir("/proc/self/task")), faulthandler.is_enabled(), os.getenv("PYTHONPATH"))
    print([name for name in os.environ if "_SAFELAUNCH" in name or "TIMING" in name])
"""


@pytest.mark.parametrize("by", ["option", "variable"])
def test_no_instrument_puts_nothing_in_a_rank(lab, by):
    script = lab.script(WHAT_IT_SEES)
    options, env = (
        (["--no-instrument"], {}) if by == "option" else ([], {"SAFELAUNCH_NO_INSTRUMENT": "1"})
    )
    ours = lab.launch(*options, "--hang-timeout=600", script, env=env)
    plain = lab.command(sys.executable, "-u", script)
    assert ours.finish() == plain.finish() == 0
    assert ours.output.replace(" at 0x", "\n").count("\n") >= 3
    assert [each.split(" at 0x")[0] for each in ours.lines] == [
        each.split(" at 0x")[0] for each in plain.lines
    ]


@without_torch
def test_a_new_user_namespace_needs_it(lab):
    if subprocess.run(["unshare", "--user", "true"]).returncode:
        pytest.skip("user namespaces are not allowed here")
    script = lab.script("import ctypes; exit(-ctypes.CDLL(None).unshare(0x10000000))")
    assert lab.launch("--no-instrument", script).finish() == 0


def test_all_that_works_from_outside_stays(lab):
    script = lab.torch_script("""
        import subprocess
        subprocess.Popen(["setsid", "sleep", "600"])
        dist.barrier()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" and rank == 1:
            print("the store has", dist.distributed_c10d._get_default_store().add("key", 1))
        time.sleep(0 if rank else 600)
        os._exit(7)
    """)
    job = lab.nodes("--no-instrument", "--max-restarts=1", script)
    assert job.finish() == [7, 7] and "the store has 1" in job.output
    assert job.verdict.endswith("rank 1 on HOST: exited with code 7")


def test_preload_contradicts_it(lab):
    run = lab.launch("--no-instrument", "--preload=json", lab.script(""))
    assert run.finish() == 2 and len(run.lines) == 1 and "--preload" in run.output


def test_our_part_gives_up_once_and_the_script_runs_on(lab):
    script = lab.torch_script("""
        def refuse(event, arguments):
            if event == "sys._current_frames":
                raise PermissionError(event)

        if rank == 1:
            sys.addaudithook(refuse)
            open("gate").read()
        dist.barrier()
        dist.destroy_process_group()
    """)
    gate, job = lab.gate(), lab.nodes("--barrier-timeout=600", script)
    job[1].expect("rank 1: it is watched only from outside from now on, after PermissionError")
    gate.write_text("")
    assert job.finish() == [0, 0] and len(job.notices) == 1


@without_torch
def test_a_script_that_closes_our_descriptors_is_still_watched(lab):
    script = lab.script("""
        import os, time
        os.closerange(3, 65536)
        time.sleep(600)  # here
    """)
    run = lab.launch("--hang-timeout=3", script)
    assert run.finish() == 1 and "script.py:3" in run.notices[-1]


@without_torch
def test_the_scripts_folder_may_shadow_what_we_import(lab):
    for name in ("msgspec", "socket", "json", "dis", "typing_extensions"):
        lab.script("OWN = True", f"project/{name}.py")
    script = "import dis, json, msgspec, socket, typing_extensions\n"
    script += "assert all(each.OWN for each in (dis, json, msgspec, socket))"
    job = Nodes([lab.launch(lab.script(script, "project/main.py"))])
    assert job.finish() == [0]
    assert_quiet(job)


@needs_recorder
def test_on_hang_warn_outlasts_a_proof(lab):
    script = lab.torch_script("""
        groups = [dist.new_group(), dist.new_group()]
        dist.barrier(groups[rank])
    """)
    job = lab.nodes("--on-hang=warn", "--hang-timeout=600", script)
    job[0].expect(
        r"(?s)a cycle of waits.*the job would be ended as a deadlock.*lets the job run on"
    )
    job[0].signal(signal.SIGTERM)
    assert job.finish() == [143, 143]


@pytest.mark.parametrize("limit", ["--hang-timeout=2", "section"])
@without_torch
def test_on_hang_warn_outlasts_a_limit(lab, limit):
    script = lab.script("""
        import sys, safelaunch
        with safelaunch.section("load", 2 if sys.argv[1] == "section" else None):
            open("gate").read()
    """)
    gate = lab.gate()
    run = lab.launch("--on-hang", "warn", *[limit] * (limit != "section"), script, limit)
    run.expect("lets the job run on")
    gate.write_text("")
    assert run.finish() == 0


@without_torch
def test_on_hang_warn_outlasts_a_stopped_rank(lab):
    script = lab.script("import os; print(os.getpid(), flush=True); os.kill(os.getpid(), 19)")
    run = lab.launch("--heartbeat-timeout=2", script, env={"SAFELAUNCH_ON_HANG": "warn"})
    run.expect("was stopped by a signal for 2 s; --on-hang warn lets the job run on")
    os.kill(int(run.lines[0]), signal.SIGCONT)
    assert run.finish() == 0

"""`safelaunch.heartbeat()` and `safelaunch.section()`."""

import sys

import pytest

from harness import assert_quiet, fresh_torch, line_of, without_torch

pytestmark = without_torch


def test_a_heartbeat_is_progress_until_it_stops(lab):
    script = lab.script("""
        import os, time, safelaunch
        for step in range(30 if os.environ["RANK"] == "1" else 10**6):
            safelaunch.heartbeat(step=step)
            time.sleep(0.2)
        time.sleep(600)  # FAULT
    """)
    job = lab.nodes("--hang-timeout=3", script)
    assert job.finish() == [1, 1]
    assert "rank 1 on HOST: made no progress" in job.verdict
    assert line_of(script, "FAULT") in job.verdict and "last reported step 29" in job.diagnosis


@fresh_torch
@pytest.mark.long
def test_heartbeats_and_sections_excuse_a_rank_that_is_waited_for(lab):
    script = lab.torch_script("""
        import safelaunch
        if rank == 1:
            with safelaunch.section("checkpoint", timeout=600):
                time.sleep(6)
            for _ in range(30):
                safelaunch.heartbeat()
                time.sleep(0.2)
        dist.barrier()
    """)
    job = lab.nodes("--hang-timeout=4", script)
    assert job.finish() == [0, 0]
    assert_quiet(job)


@pytest.mark.quick
def test_a_section_has_a_limit_of_its_own_even_with_the_gil_held(lab):
    script = lab.script("""
        import ctypes, os, time, safelaunch
        with safelaunch.section("load", timeout=1):
            pass
        with safelaunch.section("checkpoint", timeout=3 * int(os.environ["RANK"])):
            ctypes.PyDLL(None).sleep(600)  # FAULT
    """)
    job = lab.nodes(script)
    assert job.finish() == [1, 1]
    assert "rank 1 on HOST: its section 'checkpoint' took more than 3 s" in job.verdict
    assert line_of(script, "FAULT") in job.verdict


def test_a_burst_of_sections_leaves_none_open(lab):
    script = lab.script("""
        import time, safelaunch
        for _ in range(50_000):
            with safelaunch.section("step", timeout=3):
                pass
        time.sleep(6)
    """)
    assert lab.launch(script).finish() == 0


@fresh_torch
def test_it_is_cheap_and_harmless_in_plain_python(lab):
    script = lab.script("""
        import sys, safelaunch
        with safelaunch.section("load", timeout=1e-9):
            safelaunch.heartbeat(step=1)
        print(sorted({"torch", "zmq", "msgspec", "typer", "psutil"} & set(sys.modules)))
    """)
    run = lab.command(sys.executable, script)
    assert (run.finish(), run.output) == (0, "[]\n")

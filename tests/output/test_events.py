"""--on-event, without SLURM."""

import json
import signal

import pytest

from harness import preloaded_torch, without_torch

pytestmark = without_torch


def events(lab):
    return list(map(json.loads, (lab.folder / "events").read_text().splitlines()))


@pytest.mark.quick
def test_a_ranks_text_stays_text_and_a_failing_command_changes_nothing(lab):
    text = "$(touch hacked) `touch hacked` '; touch hacked #"
    script = lab.script(f"""
        import os
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1", {text!r}
    """)
    run = lab.launch("--max-restarts=1", "--on-event=cat >>events; exit 3", script)
    assert run.finish() == 0
    failure, end = events(lab)
    assert failure["root_cause"]["what"] == f"AssertionError: {text}"
    assert (failure["event"], end["event"], end["exit_code"]) == ("failure", "end", 0)
    assert run.output.count("warning: --on-event exited with code 3") == 2
    assert not (lab.folder / "hacked").exists()


def test_a_command_that_hangs_holds_no_restart_up_and_is_not_left_behind(lab):
    script = lab.script("raise SystemExit(7)")
    run = lab.launch("--max-restarts=2", "--on-event=cat >>events; sleep 600 | cat", script)
    assert run.finish() == 7
    assert "restart 2 of 2" in run.notices[1] and "--on-event was killed" in run.notices[3]
    assert [each["event"] for each in events(lab)] == ["failure", "end"]
    assert run.notices[3].endswith("it never got 2 events")


@pytest.mark.parametrize("script", ["raise SystemExit(7)", "signal.pause()"])
def test_the_verdict_comes_before_the_wait_for_the_command_and_a_signal_ends_that(lab, script):
    lab.allow_any_time("daemon.announcer.LAST_WAIT", "output.event_command.TIME_LIMIT")
    run = lab.launch("--on-event=sleep 600", lab.script(f"import signal; print('up'); {script}"))
    if is_stopped := "pause" in script:
        run.expect("up")
        run.signal(signal.SIGTERM)
    run.expect("safelaunch: (root cause|stopped): ")
    run.signal(signal.SIGINT)
    assert run.finish() == (143 if is_stopped else 7)
    assert "--on-event was killed, as the job was told to stop" in run.notices[-1]


@preloaded_torch
def test_a_hang_warning_is_an_event(lab):
    gate = lab.gate()
    script = lab.torch_script(f"""
        rank and open("{gate}").read()
        dist.barrier()
    """)
    command = "--on-event=tee -a events"
    run = lab.launch("--nproc-per-node=2", "--hang-warning=2", command, script)
    run.expect(r'"event":"hang".*rank 1 on.*script\.py:6')  # an uneven start may earn one too
    gate.write_text("")
    assert run.finish() == 0
    assert [each["event"] for each in events(lab)[-2:]] == ["hang", "end"]

"""Real saves, with a peer that fails meanwhile."""

import json
import os
import signal
import sys

import pytest

from harness import CASES, Nodes, preloaded_torch, without_torch

SAVING = CASES / "saving_job.py"


@preloaded_torch
@pytest.mark.parametrize("how", ["torch", "files", "async"])
def test_a_save_outlasts_a_peers_failure(lab, how):
    gate = lab.gate()
    run = lab.launch("--nproc-per-node=2", "--shutdown-timeout=600", SAVING, how, gate)
    run.expect("waiting for rank 0 on .* to finish saving")
    gate.write_text("")
    assert run.finish() == 1
    assert Nodes([run]).verdict.endswith("rank 1 on HOST: ValueError: a bad label")
    assert "cut off" not in run.output
    assert lab.command(sys.executable, SAVING, how, "load").finish() == 0


@preloaded_torch
def test_a_save_that_cannot_be_finished_is_named_and_so_is_the_failure_on_it(lab):
    options = "--nproc-per-node=2", "--shutdown-timeout=3", "--on-event=cat >>events"
    run = lab.launch(*options, SAVING, "torch", lab.gate())
    assert run.finish() == 1
    last, diagnosis = lab.folder / "last.pt", Nodes([run]).diagnosis
    assert f"a save was cut off, and has left {last}, which ends early" in diagnosis
    assert f"rank 0 had not finished saving {last} in time" in diagnosis
    failure = json.loads((lab.folder / "events").read_text().splitlines()[0])
    assert str(last) in failure["root_cause"]["details"][0]

    again = lab.launch(SAVING, "torch", "load")
    assert again.finish() == 1
    assert f"it has failed on the incomplete checkpoint {last}" in again.output
    mend = again.expect(r"try: to go on without it, perhaps from step 0: (.*)")[0]
    assert last.exists() and lab.command("sh", "-c", mend).finish() == 0 and not last.exists()


@without_torch
@pytest.mark.parametrize(
    ("code", "is_its_fault"),
    [
        ("json.load(open('settings'))", False),
        ("open('new/last.pt')", False),
        ("load('old run/step-2')", False),
        ("json.load(open('old run/last.pt'))", True),
        ("with open('old run/last.pt', 'rb') as f: __import__('pickle').load(f)", True),
        ("(f := open('old run/last.pt')).read()\n1 / 0", False),
        ("open('old run/step-2/best.pt')", True),
    ],
)
def test_an_error_is_put_down_only_to_the_checkpoint_that_it_is_about(lab, code, is_its_fault):
    for name in ("step-1/model.pt", "step-1/best.pt", "step-2/model.pt"):
        os.utime(lab.script("weights", f"old run/{name}"), (0, int(name[5])))
    lab.script("", "old run/last.pt"), lab.script("{", "settings")
    script = lab.script(f"import json\ndef load(folder): raise MemoryError\n{code}")
    run = lab.launch("--checkpoint-dir=.", script)
    assert run.finish() == 1
    assert ("it has failed on the incomplete checkpoint" in run.output) == is_its_fault


@without_torch
@pytest.mark.quick
@pytest.mark.parametrize("options", [[], ["--no-instrument"]])
def test_sigterm_waits_for_an_open_checkpoint_but_not_for_a_log(lab, options):
    script = lab.script("""
        import signal
        log = open("train.log", "w")
        with open("last.pt", "w") as file:
            print("saving")
            file.write(open("gate").read())
        signal.pause()
    """)
    gate = lab.gate()
    run = lab.launch("--shutdown-timeout=600", *options, script)
    run.expect("saving")
    run.signal(signal.SIGTERM)
    run.expect(f"to finish saving {lab.folder}/last.pt, for up to 600 s")
    gate.write_text("weights")
    assert run.finish() == 143
    assert (lab.folder / "last.pt").read_text() == "weights"


@preloaded_torch
def test_a_marker_after_the_saves_barrier_is_written_too(lab):
    script = lab.torch_script("""
        def save():
            print("saving")
            open("gate").read()

        if rank == 0:
            save()
        dist.barrier()
        if rank == 0:
            open("latest", "w").close()
        time.sleep(600)
    """)
    gate, job = lab.gate(), lab.nodes("--shutdown-timeout=600", script)
    job[0].expect("saving")
    job[1].signal(signal.SIGTERM)
    job[0].expect("to finish saving")
    gate.write_text("")
    assert job.finish() == [143, 143] and (lab.folder / "latest").exists()


@preloaded_torch
def test_a_destroy_waits_for_the_last_async_save(lab):
    script = lab.torch_script("""
        import torch.distributed.checkpoint as dcp

        def is_in_destroy():
            frame, lines = sys._current_frames()[threading.main_thread().ident], []
            while frame:
                lines, frame = [*lines, frame.f_code.co_name], frame.f_back
            return "destroy" in lines or destroyed

        class LateWriter(dcp.FileSystemWriter):
            def write_data(self, plan, planner):
                while not is_in_destroy():
                    time.sleep(0.01)
                time.sleep(1)  # a slow disk
                return super().write_data(plan, planner)

        destroyed = False
        dcp.async_save({f"part{rank}": torch.ones(4)}, storage_writer=LateWriter("ckpt"))
        dist.destroy_process_group()
        destroyed = True
    """)
    run = lab.launch("--nproc-per-node=2", script)
    assert run.finish() == 0
    assert (lab.folder / "ckpt/.metadata").exists()


@without_torch
def test_a_command_runs_once_between_attempts_and_may_fail(lab):
    script = lab.script("""
        import os
        if not os.path.exists("failures"):
            raise ValueError("$(touch hacked)")
    """)
    command = "--before-restart=sleep 1; cat >>failures; exit 3"
    job = lab.nodes("--max-restarts=1", command, script)
    assert job.finish() == [0, 0]
    (failure,) = map(json.loads, (lab.folder / "failures").read_text().splitlines())
    assert failure["root_cause"]["what"] == "ValueError: $(touch hacked)"
    assert "warning: --before-restart exited with code 3; the job goes on" in job.output
    assert not (lab.folder / "hacked").exists()


@without_torch
def test_a_signal_ends_that_command(lab):
    command = "--before-restart=echo preparing; sleep 600"
    run = lab.launch("--max-restarts=1", command, lab.script("raise SystemExit(3)"))
    run.expect("preparing")
    run.signal(signal.SIGTERM)
    assert run.finish() == 143

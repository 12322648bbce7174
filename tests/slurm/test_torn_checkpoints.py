"""--recover, after a rank has been killed in the middle of a save."""

import pytest
from recovering import bad_nodes, history, submit

from harness import without_torch

pytestmark = without_torch

TRAINING = """
    import glob, json, os, pathlib, sys, time

    def load_state(folder):
        return json.loads(pathlib.Path(folder, "state.json").read_text())

    saved = sorted(glob.glob("out/checkpoint-*"))
    step = load_state(saved[-1]) if saved else 0
    print("resumed at", step)
    # In place of a first collective, so that rank 1 never loads what rank 0 is still saving.
    open("barrier", "w" if os.environ["RANK"] == "1" else "r").close()
    while os.environ["RANK"] == "0" and step < 4:
        (folder := pathlib.Path(f"out/checkpoint-{(step := step + 1)}")).mkdir(parents=True)
        (folder / "model.pt").write_text(str(step))
        with open(folder / "state.json", "w") as file:
            if step == 3 and (sys.argv[1] == "always" or not os.path.exists("was killed")):
                pathlib.Path("was killed").touch()
                os.kill(os.getpid(), 9)
            json.dump(step, file)
"""


def train(slurm, *options, killed="once"):
    slurm.lab.gate("barrier").chmod(0o666)
    return submit(slurm, *options, nodes=2, command=(slurm.lab.script(TRAINING), killed))


def test_it_is_set_aside_and_the_job_resumes_from_the_one_before(slurm):
    run, out = train(slurm, "--checkpoint-dir=out"), slurm.lab.folder / "out"
    assert run.finish() == 0
    assert "resumed at 2" in run.output
    assert f"moved the incomplete checkpoint {out}/checkpoint-3 to {out}/.torn/" in run.output
    (kept,) = out.glob(".torn/*/model.pt")
    assert kept.read_text() == "3"
    page = history(slurm, run)
    assert f"has left {out}/checkpoint-3, which has only the start of state.json" in page
    assert "after 3 attempts" in page and bad_nodes(slurm, run) == []


def test_without_the_option_no_file_is_touched(slurm):
    run = train(slurm)
    assert run.finish() == 1
    assert "stopping, since the script fails on an incomplete checkpoint" in run.output
    assert "the code" not in run.output and "after 2 attempts" in run.output
    assert "try: to resume from the one before: mkdir -p " in run.output
    assert sorted(each.name[-1] for each in (slurm.lab.folder / "out").iterdir()) == list("123")


@pytest.mark.parametrize("latest", ["checkpoint-3", ""])
def test_with_a_pointer_to_it_or_a_torn_pointer_the_job_stops_and_says_how_to_resume(slurm, latest):
    out = slurm.lab.folder / "out"
    for step, state in [(2, "{}"), (3, "{")][: 2 if latest else 1]:
        slurm.lab.script(state, f"out/checkpoint-{step}/state.json")
    (out / "latest").write_text(latest)
    script = slurm.lab.script("""
        import json, pathlib
        def load_checkpoint(folder):
            name = pathlib.Path(folder, "latest").read_text()
            assert name
            with open(f"{folder}/{name}/state.json") as file:
                return json.load(file)
        load_checkpoint("out")
    """)
    run = submit(slurm, "--checkpoint-dir=out", nodes=2, command=(script,))
    assert run.finish() == 1 and not (out / ".torn").exists()
    assert f"to resume from the one before, point {out}/latest at checkpoint-2" in run.output
    assert "the code" not in run.output


@pytest.mark.long
def test_a_save_that_always_kills_is_no_progress(slurm):
    run = train(slurm, "--checkpoint-dir=out", killed="always")
    assert run.finish() == 137
    assert "the same error has come 3 times" in run.output

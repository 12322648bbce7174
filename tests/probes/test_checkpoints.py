"""Which files count as a sign of progress."""

import os

import pytest

from safelaunch_agent.probes import checkpoints


@pytest.mark.parametrize(
    ("path", "counts"),
    [
        ("model.pt", True),
        ("runs/3/checkpoint-500/model.safetensors", True),
        ("out/iter_0010/__0_0.distcp", True),
        ("checkpoint-500/trainer_state.json", True),
        ("samples/epoch-3.png", False),
        ("checkpoints/model.json", True),
        ("checkpoints/config.yaml", False),
        ("checkpoints.log", False),
        ("slurm-1.out", False),
        ("runs/events.out.tfevents.1.step", False),
        ("wandb/latest-run.bin", False),
        (".cache/model.pt", False),
    ],
)
def test_a_checkpoint_is_told_from_a_log(tmp_path, path, counts):
    tmp_path /= "run"  # its own name has the test's in it
    file = tmp_path / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    newest = checkpoints.Checkpoints([str(tmp_path), "/no/such"], False, 0).look(600).newest
    assert newest == counts * file.stat().st_mtime_ns


@pytest.mark.parametrize(
    ("contents", "newest"),
    [
        ([b"1", b"2", b"3"], [1, 2, 3]),
        ([b"begun", b"begun", b"begun"], [1, 1, 1]),
        ([b"begun", b"failed", b"begun", b"failed", b"saved"], [1, 2, 2, 2, 5]),
        ([b"", b"", b""], [1, 2, 3]),
    ],
    ids=["it gets on", "the same again", "the same by turns", "a marker"],
)
def test_a_file_that_is_only_written_again_has_not_changed(tmp_path, contents, newest):
    file, probe = tmp_path / "state.pt", checkpoints.Checkpoints([str(tmp_path)], False, 0)
    seen = [probe.look(600).newest]
    for moment, content in enumerate(contents, 1):
        file.write_bytes(content)
        os.utime(file, ns=(moment, moment))
        seen.append(probe.look(600).newest)
    assert seen == [0, *newest]


def test_the_scripts_arguments_say_where_else_to_look():
    arguments = ["--out", "/scratch/a", "--lr=0.1", "trainer.dir=/scratch/b", "inside/c"]
    assert checkpoints.places(arguments) == [os.curdir, "/scratch/a", "/scratch/b"]


def test_what_an_earlier_job_has_saved_is_no_change(tmp_path):
    (tmp_path / "model.pt").write_text("weights")
    since = (tmp_path / "model.pt").stat().st_mtime_ns
    seen = checkpoints.Checkpoints([str(tmp_path)], False, since).look(600)
    assert (seen.newest, seen.newest_whole) == (0, 0) and seen.age is not None

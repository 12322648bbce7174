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
        ("trainer_state.json", True),
        ("checkpoints/config.yaml", False),
        ("steps.log", False),
        ("slurm-1.out", False),
        ("runs/events.out.tfevents.1.step", False),
        ("wandb/latest-run.bin", False),
        (".cache/model.pt", False),
    ],
)
def test_a_checkpoint_is_told_from_a_log(tmp_path, path, counts):
    file = tmp_path / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert checkpoints.newest([str(tmp_path), "/no/such"]) == counts * file.stat().st_mtime_ns


def test_the_scripts_arguments_say_where_else_to_look():
    arguments = ["--out", "/scratch/a", "--lr=0.1", "trainer.dir=/scratch/b", "inside/c"]
    assert checkpoints.places(arguments) == [os.curdir, "/scratch/a", "/scratch/b"]

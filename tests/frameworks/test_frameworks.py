"""Unchanged framework scripts on two nodes. scripts/test-frameworks runs these."""

import os
import random
import sys
from pathlib import Path

import pytest

from harness import ROOT, preloaded_torch

pytestmark = pytest.mark.frameworks
SCRIPTS = Path(__file__).parent / "scripts"


def train(lab, script):
    job = lab.nodes(script)
    assert job.finish() == [0, 0]
    assert "Traceback" not in job.output and "safelaunch: warning" not in job.output
    return job


def test_ddp(lab):
    assert "epoch 4 on 2 ranks" in train(lab, ROOT / "examples/train.py").output


def test_fsdp2_and_async_save(lab):
    assert train(lab, SCRIPTS / "with_fsdp2.py").output.count("trained on 2") == 2
    saved = {each.name for each in (lab.folder / "checkpoint").iterdir()}
    assert saved == {".metadata", "__0_0.distcp", "__1_0.distcp"}


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_framework(lab, framework):
    assert train(lab, SCRIPTS / f"with_{framework}.py").output.count("trained on 2") == 2


@preloaded_torch
@pytest.mark.parametrize("seed", range(int(os.environ.get("FAULT_JOBS", 3))))
def test_a_save_that_a_peers_death_interrupts_loads_or_is_named(lab, seed):
    how, script = ("torch", "safetensors", "dcp")[seed % 3], SCRIPTS / "slow_save.py"
    run = lab.launch("--nproc-per-node=2", script, how, random.Random(seed).uniform(0.2, 4.8))
    assert run.finish() == 137 and "root cause: rank 1" in run.output
    if how == "dcp":  # it needs every rank to its end
        assert f"a save was cut off, and has left {lab.folder}/step-1, which" in run.output
    else:
        assert "cut off" not in run.output
        assert lab.command(sys.executable, script, how, "load").finish() == 0

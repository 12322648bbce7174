"""Unchanged framework scripts on two nodes. scripts/test-frameworks runs these."""

from pathlib import Path

import pytest

from harness import ROOT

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

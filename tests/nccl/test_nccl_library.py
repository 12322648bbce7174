"""On NCCL a rank has long left the call that started the collective in which it waits."""

import json
import runpy

import pytest

from gpu_lab import needs_records, only_simulated
from harness import CASES

ANSWERS = runpy.run_path(str(CASES / "library_answers.py"))


@needs_records
@only_simulated  # a real NCCL may corrupt or crash where the sizes differ
@pytest.mark.parametrize("kind", ["unused_branch", "other_shape", "validates_alone"])
def test_the_answer(gpus, lab, kind):
    options = "--nproc-per-node=3", "--report=r.json", "--preload=torch,torch._dynamo"
    assert lab.launch(*options, CASES / "library_job.py", kind, 1, 1, "ddp", "nccl").finish()
    cause = json.loads((lab.folder / "r.json").read_text())["root_cause"]
    assert ANSWERS["is_right"](cause, kind, "ddp", 1), cause

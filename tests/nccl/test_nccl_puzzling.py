"""Those of `cases/puzzling_job.py` that take another course on NCCL."""

import json
import runpy

import pytest

from harness import CASES, preloaded_torch

pytestmark = preloaded_torch

is_right = runpy.run_path(str(CASES / "puzzling_answers.py"))["is_right"]


@pytest.mark.parametrize(("kind", "variant"), [("wrong_size", 0), ("thread_collective", 1)])
def test_the_answer(lab, gpus, kind, variant):
    job = CASES / "puzzling_job.py", kind, 1, 1, variant, "nccl"
    run = lab.launch("--nproc-per-node=3", "--report=r.json", "--hang-timeout=8", *job)
    assert run.finish() == 1
    cause = json.loads((lab.folder / "r.json").read_text())["root_cause"]
    assert is_right(cause, kind, 1, variant, 3), cause

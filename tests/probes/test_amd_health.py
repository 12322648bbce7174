"""What amdsmi adds to the check and to a root cause: real bindings, on a simulated library."""

import os
import subprocess
from pathlib import Path

import pytest
from test_gpu_health import fail_rank_1

from harness import CASES, ROOT, skip_outside_ci, without_torch
from safelaunch_agent.model.visible_gpus import CUDA, HIP, ROCR

pytestmark = without_torch

BINDINGS = ROOT / ".amdsmi"
PAGE_FAULT, HEAT, RESET = 1, 2, 3
NOT_SUPPORTED, NO_DRIVER = 2, 34


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    if not BINDINGS.exists():
        skip_outside_ci("it needs AMD's bindings: run scripts/unpack-amdsmi")
    source = Path(__file__).with_name("simulated_amdsmi.c")
    built = tmp_path_factory.mktemp("amdsmi") / "libamd_smi.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", BINDINGS, source, "-o", built], check=True)
    return built


@pytest.fixture
def amdsmi(lab, library):
    """Makes a node with four GPUs and the given facts. ROCm's GPU n is amdsmi's 3 - n."""

    def make(facts=None):
        for fact, value in {"count": 4, **(facts or {})}.items():
            lab.script(str(value), f"facts/{fact}")
        return {"AMDSMI_LIB_OVERRIDE": str(library), "GPU_FACTS": str(lab.folder / "facts")}

    lab.env = {name: text for name, text in lab.env.items() if name not in (ROCR, HIP, CUDA)}
    lab.env["PYTHONPATH"] = f"{CASES / 'rocm_torch'}:{BINDINGS}"
    lab.allow_any_time("daemon.health_checks.FAILURE_LIMIT")
    return make


def check(lab, env):
    """The check's own ranks would need a real torch, so a stand-in for Python answers for them."""
    python = lab.script("#!/bin/sh\necho fit\n", "python")
    python.chmod(0o755)
    run = lab.launch("--check", "--nproc-per-node=2", env=env | {"PYTHON_EXEC": str(python)})
    return run.finish(), run


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"2.retired": 9, "2.threshold": 9}, "GPU 2 (0000:03:00.0) has failed to remap faulty"),
        ({"3.pid": os.getpid()}, f"GPU 3 (0000:04:00.0) is held by pid {os.getpid()} "),
    ],
    ids=["worn out", "leftovers"],
)
def test_the_check_names_an_unfit_gpu(lab, amdsmi, facts, words):
    code, run = check(lab, amdsmi(facts))
    assert code == 1 and words in run.output and "fit" not in run.lines


@pytest.mark.parametrize(
    ("facts", "variables"),
    [
        ({"3.uncorrected": 2, "3.retired": 8, "3.threshold": 9, "2.retired": 9}, {}),
        ({"3.link_down": 1, "2.pid": 1, "2.monitor": 1, "1.error": NOT_SUPPORTED}, {}),
        ({"3.hidden": 1, "3.pid": 1}, {}),
        ({"3.pid": 1, "2.retired": 1, "2.threshold": 1}, {ROCR: "2,3", CUDA: "2,3"}),
        ({"error": NO_DRIVER}, {}),
    ],
    ids=["worn", "harmless", "hidden by a cgroup", "not visible", "no driver"],
)
def test_the_check_passes_over_what_is_not_the_jobs_concern(lab, amdsmi, facts, variables):
    code, run = check(lab, amdsmi(facts) | variables)
    assert (code, run.lines) == (0, ["fit", "fit"])


def after_watcher_listens(fault):
    """An event is taken only once its GPU has been identified."""
    listening = f"[plant(f'{{gpu}}.event', {HEAT}) for gpu in range(4)]"
    taken = "while any('event' in f for f in os.listdir(os.environ['GPU_FACTS'])): time.sleep(0.01)"
    return "\n        ".join([listening, taken, fault])


@pytest.mark.parametrize(
    ("fault", "words", "nodes_fault"),
    [
        ("plant('2.uncorrected', 3)", "it has had 2 uncorrected ECC error(s) in this att", True),
        ("plant('2.hangs', 1)", "it does not answer", True),
        ("pass", "it has 1 uncorrected ECC error(s); it is slowed down by heat", False),
        (f"plant('2.event', {PAGE_FAULT})", "it has had a page fault, usually the program", False),
        (f"plant('2.event', {RESET})", "it was reset by its driver", False),
        ("plant('2.retired', 2); plant('2.link_down', 1)", "page(s); it has 1 xGMI link", False),
    ],
)
def test_a_root_cause_has_what_amdsmi_knows(lab, amdsmi, fault, words, nodes_fault):
    run, job = fail_rank_1(lab, amdsmi({"2.uncorrected": 1}), after_watcher_listens(fault))
    assert run.finish() == 3
    (line,) = (each for each in job.diagnosis.splitlines() if "of rank 1: " in each)
    assert "GPU 2 (0000:03:00.0)" in line and words in line
    assert ("try: this is the node's fault: exclude" in job.diagnosis) == nodes_fault


@pytest.mark.parametrize(
    ("variables", "options", "index"),
    [
        ({ROCR: "2,3", CUDA: "2,3"}, [], 0),
        ({ROCR: "1,2,3", HIP: "2,0"}, ["--virtual-local-rank"], 2),
        ({HIP: "0,GPU-20abcdef01234567"}, [], 1),
    ],
)
def test_a_dead_ranks_gpu_is_found_by_its_variables(lab, amdsmi, variables, options, index):
    run, job = fail_rank_1(lab, amdsmi() | variables, "pass", *options)
    assert run.finish() == 3
    assert f"GPU {index} (0000:0{index + 1}:00.0)" in job.diagnosis
    assert "of rank 1: amdsmi sees no fault" in job.diagnosis


def test_without_the_library_nothing_changes(lab, amdsmi):
    run, _ = fail_rank_1(lab, amdsmi() | {"AMDSMI_LIB_OVERRIDE": "/nowhere"}, "pass")
    assert run.finish() == 3 and "GPU" not in run.output

"""What NVML adds to the check and to a root cause. The library is simulated, the bindings real."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import Nodes, free_port, fresh_torch, skip_outside_ci, without_torch

pytestmark = without_torch

LOST, NO_PERMISSION, NO_DRIVER, RESET_REQUIRED = 15, 4, 9, 16
PLANT = """
    import os, sys, time
    def plant(name, value):
        with open("draft", "w") as file:
            print(value, file=file)
        os.rename("draft", os.path.join(os.environ["GPU_FACTS"], name))
"""


@pytest.fixture(scope="session")
def library_folder(tmp_path_factory):
    if not shutil.which("cc"):
        skip_outside_ci("the simulated NVML needs a C compiler")
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).with_name("simulated_nvml.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True
    )
    return folder


@pytest.fixture
def nvml(lab, library_folder):
    """Makes a node with four GPUs and the given facts, and returns its variables."""

    def make(facts=None, name="nvml"):
        for fact, value in {"count": 4, **(facts or {})}.items():
            lab.script(str(value), f"{name}/{fact}")
        return {"LD_LIBRARY_PATH": str(library_folder), "GPU_FACTS": str(lab.folder / name)}

    lab.env.pop("CUDA_VISIBLE_DEVICES", None)
    return make


UNFIT = {
    "lost": ({"1.error": LOST}, "GPU 1 is lost; exclude the node"),
    "silent": ({"1.hangs": 1}, "GPU 1 does not answer"),
    "reset": ({"1.recovery": 1}, "GPU 1 (0000:02:00.0) needs a reset"),
    "worn out": ({"0.remap_failed": 1}, "GPU 0 (0000:01:00.0) has failed to remap"),
    "leftovers": ({"1.pid": os.getpid()}, f"GPU 1 (0000:02:00.0) is held by pid {os.getpid()} "),
}


@pytest.mark.parametrize(("facts", "words"), UNFIT.values(), ids=UNFIT)
@fresh_torch
def test_the_preflight_names_an_unfit_gpu_on_every_node(lab, nvml, facts, words):
    common = "--nnodes=2", f"--master-port={free_port()}", "--nproc-per-node=2", "--preflight"
    script = lab.script("print('ran')")
    job = Nodes(
        lab.launch(*common, f"--node-rank={node}", script, env=nvml(own, f"node{node}"))
        for node, own in enumerate([{}, facts])
    )
    assert job.finish() == [1, 1]
    assert f"root cause: HOST: preflight: {words}" in job.verdict and "ran\n" not in job.output


@pytest.mark.parametrize(
    ("facts", "visible"),
    [
        (
            {
                "0.consumer": 1,
                "1.throttle": 0x40,
                "1.remap_pending": 1,
                "1.uncorrected": 2,
                "3.pid": 1,
            },
            None,
        ),
        ({"0.error": NO_PERMISSION, "1.error": NO_PERMISSION}, None),
        ({"0.pid": 1, "1.remap_failed": 1}, "2,GPU-40ab"),
        ({"error": NO_DRIVER}, None),
    ],
    ids=["harmless", "hidden by a cgroup", "not visible", "no driver"],
)
@fresh_torch
def test_the_check_passes_over_what_is_not_the_jobs_concern(lab, nvml, facts, visible):
    env = nvml(facts) | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    run = lab.launch("--check", "--nproc-per-node=2", env=env)
    assert run.finish() == 0
    assert len(run.notices) == 1 and "preflight passed" in run.notices[0]


def fail_rank_1(lab, env, before, *options):
    body = f"""
    if os.environ["RANK"] == "1":
        {before}
        sys.exit(3)
    time.sleep(600)
    """
    run = lab.launch("--nproc-per-node=2", *options, lab.script(PLANT + body), env=env)
    return run, Nodes([run])


@pytest.mark.parametrize(
    ("fault", "words", "nodes_fault"),
    [
        ("plant('1.xid', 79)", "of rank 1: Xid 79 (it fell off the bus)", True),
        ("plant('1.xid', 31)", "of rank 1: Xid 31 (an illegal address, usually the prog", False),
        (f"plant('1.error', {LOST})", "of rank 1: it is lost", True),
        (f"plant('1.error', {RESET_REQUIRED})", "of rank 1: it needs a reset", True),
        ("plant('1.hangs', 1)", "of rank 1: it does not answer", True),
        ("plant('0.xid', 74)", "of rank 0: Xid 74 (an NVLink error)", True),
        ("plant('1.uncorrected', 1)", "of rank 1: it has 1 uncorrected", False),
        ("plant('1.remap_pending', 1)", "of rank 1: it will remap faulty memory", False),
        ("plant('1.xid', 94)", "of rank 1: Xid 94 (a contained memory error)", False),
        ("plant('1.xid', 145); plant('1.recovery', 1)", "NVLink event); it needs a reset", True),
        ("plant('0.throttle', 0x40)", "of rank 1: NVML sees no fault", False),
    ],
)
def test_a_root_cause_has_what_nvml_knows(lab, nvml, fault, words, nodes_fault):
    lab.allow_any_time("daemon.health_checks.FAILURE_LIMIT")
    # The first Xid is taken only once the watcher listens on all GPUs.
    listening = "[plant(f'{gpu}.xid', 999) for gpu in (2, 3)]"
    taken = "while any('xid' in f for f in os.listdir(os.environ['GPU_FACTS'])): time.sleep(0.01)"
    run, job = fail_rank_1(lab, nvml(), "\n        ".join([listening, taken, fault]))
    assert run.finish() == 3
    assert "root cause: rank 1" in job.verdict and words in job.diagnosis
    assert ("try: this is the node's fault: exclude" in job.diagnosis) == nodes_fault
    assert "999" not in job.diagnosis


@pytest.mark.quick
def test_a_hung_ranks_gpu_is_found_by_its_process(lab, nvml):
    stall = (
        "plant('3.pid', os.getpid()); import safelaunch; safelaunch.heartbeat(); time.sleep(600)"
    )
    run, job = fail_rank_1(lab, nvml({"3.throttle": 0x44}), stall, "--hang-timeout=3")
    assert run.finish() == 1
    assert "GPU 3 (0000:04:00.0)" in job.diagnosis
    assert "of rank 1: it is slowed down by heat" in job.diagnosis


@pytest.mark.parametrize("facts", [{"error": NO_DRIVER}, {"hangs": 1}], ids=["no driver", "stuck"])
def test_without_an_answer_nothing_changes(lab, nvml, facts):
    env = nvml(facts)
    healthy = lab.launch("--no-python", "true", env=env)
    assert (healthy.finish(), healthy.output) == (0, "")
    run, _ = fail_rank_1(lab, env, "pass")
    assert run.finish() == 3 and "GPU" not in run.output


@fresh_torch
def test_a_signal_ends_the_checks_wait_for_the_driver(lab, nvml):
    run = lab.launch("--check", env=nvml({"hangs": 1}))
    run.expect("waits for its GPUs' driver")
    run.signal(signal.SIGTERM)
    assert run.finish() == 143

"""Bad set-ups and links on real processes. `slurm/test_site_set_up.py` has those of real hosts."""

import re
import shutil
import sys

import pytest

from harness import Nodes, assert_quiet, free_port, preloaded_torch, without_torch
from machines import Machine

pytestmark = without_torch

HANGS = """
    import os, time, safelaunch
    safelaunch.heartbeat(0)
    print("training")
    while not os.path.exists("hang"):
        time.sleep(0.05)
        safelaunch.heartbeat()
    time.sleep(600)
"""


def start(lab, prefixes, *arguments):
    """A node for each prefix of the command."""
    meeting = f"--nnodes={len(prefixes)}", f"--master-port={free_port()}"
    return Nodes(
        lab.command(*prefix, lab.safelaunch, *meeting, f"--node-rank={rank}", *arguments)
        for rank, prefix in enumerate(prefixes)
    )


def warnings_of(job):
    assert set(job.finish()) == {0}, job.output
    assert job.notices == job[0].notices
    return [re.sub(r"safelaunch: warning: \S+ ", "", each) for each in job.notices]


@preloaded_torch
def test_an_old_copy_of_the_script_is_in_the_verdict(lab):
    start_of_script = lab.torch_script("").read_text()
    lab.script(start_of_script + "dist.all_reduce(torch.ones(1))", "new/train.py")
    lab.script(start_of_script + "dist.broadcast(torch.ones(1), 0)", "old/train.py")
    job = start(lab, [("env", "-C", "new"), ("env", "-C", "old")], "--hang-timeout=4", "train.py")
    assert 0 not in job.finish()
    assert re.search(r"warning: \S+ has another train.py than the others", job[0].notices[0])
    assert re.search(r"it may be because \S+ has another train.py", job.diagnosis)


def test_a_module_is_compared_without_importing_its_package_and_is_told_of_once(lab):
    for folder in ("new", "old"):
        lab.script("print('imported')", f"{folder}/titan/__init__.py")
        source = f"import os; exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')  # {folder}"
        lab.script(source, f"{folder}/titan/train/__main__.py")
    prefixes = [("env", "-C", each) for each in ("new", "old")]
    job = start(lab, prefixes, "--max-restarts=1", "-m", "titan.train")
    assert job.finish() == [0, 0]
    (line,) = [each for each in job.notices if "warning: " in each and "attempt" not in each]
    assert "titan/train/__main__.py than the others" in line
    assert job.output.count("imported") <= 4


def test_a_script_that_comes_through_a_pipe_is_not_eaten(lab):
    gate = lab.gate("train.py")
    run = lab.launch("train.py")
    gate.write_text("print('ran')")
    assert (run.finish(), run.lines) == (0, ["ran"])


def test_another_torch_is_found_without_starting_it(lab):
    versions = "2.13.0", "2.4.1+cu121"
    for version in versions:
        shutil.copytree(lab.env["PYTHONPATH"], lab.folder / version)
        lab.script(f"__version__ = '{version}'", f"{version}/torch/version.py")
    job = start(lab, [("env", f"PYTHONPATH={lab.folder / e}") for e in versions], lab.script(""))
    (line,) = warnings_of(job)
    assert line.startswith("has torch 2.4.1+cu121, and others 2.13.0")


def test_variables_are_compared_and_secrets_are_not_shown(lab):
    conf = lab.script("NCCL_ALGO=Tree\n# a comment\nNCCL_DEBUG=TRACE", "nccl.conf")
    first = "env", "NCCL_DEBUG=WARN", "NCCL_AUTH=hunter2", "NCCL_KEY=123", "NCCL_RAW=\udcff"
    second = "env", "NCCL_DEBUG=INFO", "NCCL_AUTH=swordfish", f"NCCL_CONF_FILE={conf}"
    job = start(lab, [first, second], "--report=report.json", lab.script(""))
    assert sorted(each.partition(";")[0] for each in warnings_of(job)) == [
        "has NCCL_ALGO=Tree, but the others have no NCCL_ALGO",
        "has NCCL_DEBUG=INFO, but the others have NCCL_DEBUG=WARN",
        "has another NCCL_AUTH than the others",
        "has no NCCL_KEY, but the others have NCCL_KEY set",
        "has no NCCL_RAW, but the others have NCCL_RAW set",
    ]
    assert "hunter2" not in (lab.folder / "report.json").read_text()


@pytest.mark.parametrize("length", [75, 76])
def test_a_tmpdir_is_too_long_just_when_a_socket_fails_in_it(lab, length):
    folder = lab.temp / "pymp-".ljust(length - len(str(lab.temp)) - 1, "x")
    folder.mkdir()
    script = lab.script("""
        import os, socket
        name = os.environ["TMPDIR"] + "/pymp-12345678/listener-12345678"
        try:
            socket.socket(socket.AF_UNIX).connect(name)
        except OSError as error:
            print(error)
    """)
    run = lab.launch(script, env={"TMPDIR": str(folder)})
    assert run.finish() == 0
    assert ("has a TMPDIR of" in run.output) == ("path too long" in run.output) == (length > 75)


def test_machines_that_are_alike_get_no_word(lab):
    machines = [Machine(lab, str(n)) for n in range(2)]
    settings = "env", "NCCL_IB_HCA=^mlx5_1", "GLOO_SOCKET_IFNAME=lo", "NCCL_SOCKET_IFNAME=ib,lo"
    job = start(lab, [(*each.prefix, *settings) for each in machines], lab.script(""))
    assert job.finish() == [0, 0]
    assert_quiet(job)


def test_gpus_and_the_fabric(lab):
    machines = [Machine(lab, str(n), has_verbs=n != 2) for n in range(3)]
    machines[0].add_gpus(7, device="0x20b2", driver="535.104")
    for each in machines[1:]:
        each.add_gpus(8)
    machines[1].unplug(0)
    machines[2].port(1, rate="100 Gb/sec (1X NDR)")
    settings = "prlimit", "--memlock=65536", "env", "NCCL_IB_HCA=mlx5_0,mlx5_1,mlx5_7"
    job = start(lab, [(*each.prefix, *settings) for each in machines], lab.script(""))
    assert sorted(each.partition(";")[0] for each in warnings_of(job)) == [
        "can lock only 64 KiB of memory, which is too little for RDMA",
        "has 7 GPU(s), and others 8",
        "has GPU driver 535.104, and others 570.86.15",
        "has GPUs of the kind 10de:20b2 (a PCI id), and others 10de:2330",
        "has InfiniBand but no /dev/infiniband, so NCCL falls back to sockets",
        "has no active port for mlx5_7, of NCCL_IB_HCA",
        "has port mlx5_0:1 DOWN, which is active on the others",
        "has port mlx5_1:1 at 100 Gb/s, and others at 400",
    ]


def test_a_hangs_verdict_names_the_link(lab):
    machines = [Machine(lab, str(n)) for n in range(2)]
    job = start(lab, [each.prefix for each in machines], "--hang-timeout=6", lab.script(HANGS))
    for run in job:
        run.expect("training")
    machines[0].count(1, symbol_error=4000)
    machines[1].unplug(0)
    (lab.folder / "hang").touch()
    assert 0 not in job.finish()
    assert re.search(r"the link mlx5_0:1 of \S+ is down", job.diagnosis)
    assert re.search(r"the link mlx5_1:1 of \S+ has counted 4000 errors", job.diagnosis)


def test_a_slow_note_names_the_link(lab):
    machines = [Machine(lab, str(n)) for n in range(2)]
    script = lab.script("""
        import os, time, safelaunch
        errors = "/sys/class/infiniband/mlx5_0/ports/1/counters/symbol_error"
        def get_batch(step):
            if os.environ["RANK"] == "1":
                with open(errors + ".new", "w") as file:
                    file.write(str(100 * step))
                os.rename(file.name, errors)
            time.sleep(0.05)
        for step in range(10**6):
            get_batch(step)
            safelaunch.heartbeat(step)
            if os.path.exists("stop"):
                break
    """)
    job = start(
        lab, [e.prefix for e in machines], "--slow-warning=14", "--hang-timeout=600", script
    )
    job[0].expect(r"wait for data.*\n(  .*\n)*  the link mlx5_0:1 of \S+ has counted \d+ errors")
    (lab.folder / "stop").touch()
    assert job.finish() == [0, 0]


def test_a_file_system_that_hangs_does_not_hold_the_job(lab):
    conf = lab.gate("nccl.conf")
    run = lab.launch("--no-python", sys.executable, "-c", "", env={"NCCL_CONF_FILE": str(conf)})
    assert (run.finish(), run.lines) == (0, [])

"""Bad set-ups and bad links between real hosts."""

import re

import pytest

from harness import Nodes, fresh_torch, without_torch
from machines import on_own_nodes

pytestmark = without_torch


@fresh_torch
@pytest.mark.parametrize(
    ("interface", "words"),
    [
        ("ib0", "node01, node02 have no interface for GLOO_SOCKET_IFNAME=ib0"),
        ("lo", "node01, node02 cannot be reached on lo (127.0.0.1), which GLOO_SOCKET_IFNAME"),
    ],
)
def test_an_interface_that_cannot_work(slurm, interface, words):
    line = f"GLOO_SOCKET_IFNAME={interface} safelaunch --nnodes 2 {slurm.lab.torch_script('')}"
    run = slurm.sbatch(line, "-N2")
    assert run.finish() == 1
    assert run.notices[0].startswith(f"safelaunch: warning: {words}")
    assert run.notices[-1].startswith(f"safelaunch: root cause: {words}")
    assert "try: export GLOO_SOCKET_IFNAME=eth0, which leads to the head" in run.output


@pytest.mark.parametrize("slurm", ["bound"], indirect=True)
def test_ranks_that_share_one_cpu_and_the_cure(slurm):
    line = "safelaunch --nproc-per-node 3 --no-python true"
    run = slurm.sbatch(f"srun --cpu-bind=map_cpu:0 {line}", "-c4")
    assert run.finish() == 0
    (warning,) = run.notices
    assert "node01 has 3 ranks bound to 1 CPU(s)" in warning
    run = slurm.sbatch(f"{re.search('`(.*)`', warning)[1]} {line}", "-c4")
    assert (run.finish(), run.notices) == (0, [])


@pytest.mark.parametrize("slurm", ["fragile, root"], indirect=True)
def test_a_dead_port_gives_way_only_to_a_spare(slurm):
    machines, prefix = on_own_nodes(slurm.lab, 4)
    machines[1].unplug(0)
    line = f"safelaunch --recover --nnodes 2 {prefix} --no-python hostname"
    run = slurm.sbatch(line, "-N3")
    assert run.finish() == 0
    assert sorted(each for each in run.lines if each.startswith("node")) == ["node01", "node03"]
    assert "going on without node02: it has port mlx5_0:1 DOWN" in run.output

    run = slurm.sbatch(line, "-N2")
    assert run.finish() == 0
    assert "node02" in run.lines and "warning: node02 has port mlx5_0:1 DOWN" in run.output


@pytest.mark.parametrize("slurm", ["fragile, root"], indirect=True)
def test_a_link_that_goes_down_convicts_its_node_at_once(slurm):
    machines, prefix = on_own_nodes(slurm.lab, 4)
    script = slurm.lab.script("""
        import os, socket, time, safelaunch
        if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
            exit(print("finished on", socket.gethostname()))
        print("training")
        while not os.path.exists("fail"):
            time.sleep(0.05)
            safelaunch.heartbeat()
        if os.environ["RANK"] == "0":  # the innocent end finds out
            raise RuntimeError("NCCL error: remote process exited or there was a network error")
        time.sleep(600)
    """)
    run = slurm.sbatch(f"safelaunch --recover --nnodes 2 {prefix} {script}", "-N3")
    run.expect("training", 2)
    machines[1].count(0, link_downed=1)
    (slurm.lab.folder / "fail").touch()
    assert run.finish() == 0
    assert "the link mlx5_0:1 of node02 went down 1 time" in run.output
    assert sorted(run.expect(r"finished on (\w+)")) == ["node01", "node03"]


def test_an_ethernet_link_that_flaps_is_in_a_hangs_warning(slurm):
    script = slurm.lab.script("""
        import os, time, safelaunch
        print("training")
        while not os.path.exists("hang"):
            time.sleep(0.05)
            safelaunch.heartbeat()
        time.sleep(600)
    """)
    run = slurm.sbatch(f"safelaunch --nnodes 2 --hang-timeout 24 {script}", "-N2")
    run.expect("training", 2)
    slurm.control("flap", "node02")
    (slurm.lab.folder / "hang").touch()
    run.expect(r"warning: .*\n(  .*\n)*  the link eth0 of node02 went down 1 time")
    assert run.finish() != 0


@fresh_torch
@pytest.mark.parametrize("slurm", ["fragile, plain"], indirect=True)
def test_the_check_names_a_slow_link(slurm):
    for node, rate in enumerate((40, 40, 10, 40), 1):
        slurm.control("throttle", f"node0{node}", f"{rate}mbit")
    run = slurm.sbatch("safelaunch --nnodes 4 --check", "-N4")
    assert run.finish() == 1
    assert re.search(
        r"preflight: node03 reaches \S+ MB/s in an all_reduce, and the", run.notices[0]
    )
    assert "root cause: rank 2 on node03" in run.notices[-1]


@fresh_torch
@pytest.mark.parametrize("slurm", ["root"], indirect=True)
@pytest.mark.parametrize(
    ("mount", "words"),
    [
        ("true", "preflight passed"),
        ("mount -t tmpfs own saves", "node02 sees another {}/saves/run than the others"),
        ("mount -t tmpfs -o ro own saves", "node02 cannot write to {}/saves/run (Read-only"),
    ],
    ids=["shared", "local", "read-only"],
)
def test_the_check_tries_the_checkpoint_folder(slurm, mount, words):
    (saves := slurm.lab.folder / "saves").mkdir()
    line = "exec safelaunch --nnodes 2 --master-addr node01 --check --checkpoint-dir saves/run"
    job = Nodes(
        slurm.on(f"node0{n + 1}", "unshare", "-m", "sh", "-c", f"{first} && {line} --node-rank {n}")
        for n, first in enumerate(("true", mount))
    )
    assert job.finish() == [int(mount != "true")] * 2
    assert words.format(slurm.lab.folder) in job[0].output
    assert list(saves.iterdir()) == []

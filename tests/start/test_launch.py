"""Every way to start a job outside SLURM, and every way to get that wrong."""

import re
import signal
import socket
import sys

import psutil
import pytest

from harness import Nodes, free_port, fresh_torch, without_torch

pytestmark = without_torch

WHO = "--no-python", "sh", "-c", "echo rank $RANK of $WORLD_SIZE node $GROUP_RANK"
SLEEP = "--no-python", "sh", "-c", "echo ready; exec sleep 600"


def ranks(job):
    return sorted(re.findall(r"rank (\d+ of \d+ node \d+)", job.output))


@fresh_torch
def test_static_nodes_of_unequal_size_in_any_order_with_notices_meanwhile(lab):
    def node(rank, port):
        place = f"--node-rank={rank}", f"--nproc-per-node={rank + 1}"
        return lab.launch("--nnodes=3", f"--master-port={port}", *place, *WHO)

    ports = free_port(), free_port()
    early, lonely_head = node(2, ports[0]), node(0, ports[1])
    early.expect(rf"waiting for the head at 127.0.0.1:{ports[0]} for 1\d s .*connection refused")
    lonely_head.expect(rf"waiting for node ranks 1-2, listening on \S+:{ports[1]}")
    lonely_head.signal(signal.SIGINT)
    assert lonely_head.finish() == 130
    job = Nodes([early, node(0, ports[0]), node(1, ports[0])])
    assert job.finish() == [0, 0, 0]
    assert ranks(job) == [f"{r} of 6 node {n}" for r, n in enumerate([0, 1, 1, 2, 2, 2])]


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
@pytest.mark.quick
def test_c10d(lab, host):
    if host == "[::1]" and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint={host}:{free_port()}"
    job = Nodes(lab.launch("--nnodes=3", *meeting, *WHO) for _ in range(3))
    assert job.finish() == [0, 0, 0]
    assert ranks(job) == [f"{rank} of 3 node {rank}" for rank in range(3)]


@pytest.mark.quick
def test_standalone_through_python_m(lab):
    run = lab.command(
        sys.executable, "-m", "safelaunch", "--standalone", "--nproc-per-node=2", *WHO
    )
    assert run.finish() == 0
    assert ranks(run) == ["0 of 2 node 0", "1 of 2 node 0"]


@fresh_torch
def test_a_single_node_job_listens_on_loopback_only(lab):
    run = lab.launch(*SLEEP)
    run.expect("ready")
    sockets = [each for process in lab.processes() for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    run.signal(signal.SIGTERM)
    assert run.finish() == 143


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.quick
def test_a_local_cluster_ends_with_its_launcher(lab, number, code):
    run = lab.launch("--nnodes=3", "--local-cluster", *SLEEP)
    run.expect("ready", count=3)
    run.signal(number)
    assert run.finish() == code


@fresh_torch
def test_jobs_may_follow_each_other_on_one_port(lab):
    meeting = f"{sys.executable} -m safelaunch --nnodes=2 --master-port={free_port()}"
    loop = "for i in 1 2 3 4 5; do {} --node-rank={} --no-python echo job $i || exit; done"
    job = Nodes(lab.command("sh", "-c", loop.format(meeting, rank)) for rank in (0, 1))
    assert job.finish() == [0, 0]
    assert job[1].lines == [f"job {i}" for i in range(1, 6)]


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([(3, 0), (3, 1), (3, 1)], "--node-rank 1 was given twice"),
        ([(2, 0), (2, 0)], "--node-rank 0 was given twice"),
        ([(2, 0), (3, 1)], "was given --nnodes 3, but the head, HOST, 2"),
    ],
)
@fresh_torch
def test_nodes_that_contradict_each_other_all_fail(lab, nodes, words):
    port = f"--master-port={free_port()}"
    job = Nodes(lab.launch(port, f"--nnodes={n}", f"--node-rank={r}", *WHO) for n, r in nodes)
    assert set(job.finish()) == {2}
    assert words in job.verdict and job.output.count("\n") == len(nodes)


@fresh_torch
def test_a_late_double_is_refused_and_the_job_goes_on(lab):
    job = lab.nodes(*SLEEP)
    job[1].expect("ready")
    double = lab.command(*job[1].process.args)
    assert double.finish() == 2
    assert "--node-rank 1 was given twice" in double.output
    job[0].signal(signal.SIGTERM)
    assert job.finish() == [143, 143]


@pytest.mark.parametrize(
    "way",
    [
        "--master-port={}",
        "--nnodes=2 --master-port={}",
        "--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=localhost:{}",
    ],
)
def test_a_busy_port(lab, way):
    port = free_port()
    with socket.create_server(("127.0.0.1", port)):
        run = lab.launch(*way.format(port).split(), *WHO)
        assert run.finish() == 1
    (line,) = run.lines
    assert f"port {port} is already in use" in line and "--master-port" in line


@pytest.mark.parametrize("rank", [0, 1])
def test_the_wait_for_other_nodes_has_an_end(lab, rank):
    meeting = "--nnodes=2", f"--node-rank={rank}", f"--master-port={free_port()}"
    run = lab.launch(*meeting, "--rdzv-conf=timeout=1", *WHO)
    assert run.finish() == 1
    assert "gave up" in run.notices[-1]


@pytest.mark.parametrize("huge", ["9" * 25, "1e308"])
@fresh_torch
def test_a_huge_number_means_no_limit(lab, huge):
    waits = ["heartbeat", "barrier", "exit", "shutdown", "hang"]
    options = [f"--{each}-timeout={huge}" for each in waits] + [f"--hang-warning={huge}"]
    options += [f"--monitor-interval={huge}", f"--max-restarts={'9' * 25}"]
    script = lab.torch_script("dist.all_reduce(torch.ones(1))")
    job = lab.nodes(*options, f"--rdzv-conf=timeout={'9' * 25}", script)
    assert (job.finish(), job.notices) == ([0, 0], [])

"""A link is cut in an elastic job, and no rank behind it writes beside the next attempt."""

import shutil

import pytest

from harness import (
    CASES,
    SAFELAUNCH,
    Nodes,
    assert_attempts_wrote_in_turn,
    free_port,
    skip_outside_ci,
    without_torch,
)

pytestmark = pytest.mark.parametrize("slurm", ["three nodes"], indirect=True)

HOSTS = ("node01", "node02")
ELASTIC = "--nnodes=1:2", "--heartbeat-timeout=3"
WRITER = CASES / "shared_checkpoint.py"


def cut_and_finish(slurm, job, host):
    slurm.control("cut", host)
    try:
        return job.finish()
    finally:
        slurm.control("heal", host)


@without_torch
def test_a_node_is_cut_off(lab, slurm):
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint=node01:{free_port()}"
    job = Nodes(
        slurm.on(host, SAFELAUNCH, *ELASTIC, *meeting, f"--shutdown-timeout={grace}", WRITER)
        for host, grace in zip(HOSTS, (0, 20), strict=True)
    )
    for run in job:
        run.expect(r"rank \d of 2")
    assert cut_and_finish(slurm, job, "node02") == [0, 1]
    assert_attempts_wrote_in_turn(lab)


@pytest.mark.long
def test_the_head_is_cut_off_from_the_others_and_from_etcd(lab, slurm):
    if not shutil.which("etcd"):
        skip_outside_ci("needs Debian's etcd-server")
    endpoint = f"10.77.0.3:{free_port()}"
    urls = (f"--{name}-client-urls=http://{endpoint}" for name in ("listen", "advertise"))
    etcd = slurm.on("node03", "etcd", "--enable-v2", f"--data-dir={lab.folder}/etcd", *urls)
    try:
        etcd.expect("ready to serve client requests")
        meeting = "--rdzv-backend=etcd", f"--rdzv-endpoint={endpoint}"
        options = *ELASTIC, *meeting, "--rdzv-conf=last_call_timeout=15", "--shutdown-timeout=40"
        job = Nodes(slurm.on(host, SAFELAUNCH, *options, WRITER) for host in HOSTS)
        head = [run.expect(r"rank (\d) of 2")[0] for run in job].index("0")
        codes = cut_and_finish(slurm, job, HOSTS[head])
    finally:
        etcd.process.kill()
        etcd.finish()
    assert_attempts_wrote_in_turn(lab)
    assert (codes[head], codes[1 - head]) == (1, 0)
    assert "etcd does not answer either" in job[head].output

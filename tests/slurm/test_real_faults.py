"""One seeded fault in a real job on three namespace hosts, and what must hold after it."""

import os
import random
import re
import signal
import time

import psutil
import pytest

from harness import SAFELAUNCH, Nodes, free_port

HOSTS = ("node01", "node02", "node03")
HEARTBEAT_TIMEOUT = 5
FAULTS = [
    *((victim, signal.SIGKILL) for victim in ("rank", "agent", "store", "head")),
    *((victim, signal.SIGSTOP) for victim in ("rank", "agent", "store", "head")),
    ("link", "short cut"),
    ("link", "long cut"),
]
# From the rendezvous to the last acknowledgement, as the head's log shows them.
MOMENTS = (
    "node joined",
    "store opened",
    "rank started",
    "working",
    "working",
    "returning",
    "rank reaped",
    "store closed",
)

WORKER = """
    import os, sys, time
    rank = os.environ["RANK"]
    if with_torch := sys.argv[1] == "torch":
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
    print("working")
    for step in range(int(sys.argv[2])):
        if with_torch:
            dist.all_reduce(torch.ones(1))
        with open(f"checkpoint{rank}", "w") as file:
            file.write(str(time.monotonic()))
        time.sleep(0.1)
    open(f"done{rank}", "w").close()
    print("returning")
"""


FIRST_SEED, JOBS = (
    int(os.environ.get(name, usual)) for name, usual in (("FIRST_SEED", 5), ("FAULT_JOBS", 5))
)


@pytest.mark.parametrize("slurm", ["three nodes"], indirect=True)
@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + JOBS))
def test_a_fault(lab, slurm, seed):
    chance = random.Random(seed)
    (victim, how), moment = FAULTS[seed % len(FAULTS)], chance.choice(MOMENTS)
    index = 0 if victim in ("head", "store") else chance.randrange(victim == "agent", 3)
    with_torch = chance.random() < 0.2
    endless = how == "long cut" and moment == "working"

    print(f"{how!r} of {victim} on {HOSTS[index]} after {moment!r}; torch: {with_torch}")
    script, port = lab.script(WORKER), free_port()
    options = [
        f"--heartbeat-timeout={HEARTBEAT_TIMEOUT}",
        "--shutdown-timeout=2",
        "--event-log-handler=console",
    ]
    options += [
        "--nnodes=3",
        "--master-addr=node01",
        f"--master-port={port}",
        "--rdzv-conf=timeout=12",
    ]
    options += ["--preload=torch"] * with_torch
    arguments = script, "torch" if with_torch else "plain", 10**6 if endless else 15
    job = Nodes(
        slurm.on(host, SAFELAUNCH, *options, f"--node-rank={n}", *arguments)
        for n, host in enumerate(HOSTS)
    )
    job[0].expect(moment)
    time.sleep(chance.random() * chance.choice([0, 0.05, 0.5]))

    if victim == "link":
        _cut(lab, job, slurm, index, how, endless)
    else:
        _strike(job, victim, index, how)
    codes = job.finish()

    finished = len(list(lab.folder.glob("done*"))) == len(HOSTS)
    assert finished or 0 not in codes, f"success for unfinished work: {codes}"
    assert "safelaunch_agent" not in "".join(re.findall(r'File "(.*)"', job.output)), "we crashed"
    if how == "short cut":
        assert codes == [0, 0, 0] and not job.notices, "a short cut cost something"
    if victim in ("rank", "store"):
        assert len(set(codes)) == 1, f"the nodes disagree: {codes}"
    if victim == "store" and codes[0]:
        assert "the store's process" in job.verdict


def _strike(job, victim, index, number):
    run = job[index]
    if victim in ("agent", "head"):
        run.signal(number)
        if number == signal.SIGSTOP:
            for other in job:
                if other is not run:
                    other.finish()
            run.signal(signal.SIGCONT)
        return
    event = "store opened" if victim == "store" else "rank started"
    pid = int(run.expect(rf'{event}.*"pid": (\d+)')[0])
    try:
        for process in psutil.Process(run.process.pid).children(recursive=True):
            if process.pid == pid:
                process.send_signal(number)
    except psutil.NoSuchProcess:
        pass  # the job was quicker


def _cut(lab, job, slurm, index, how, endless):
    slurm.control("cut", HOSTS[index])
    began = time.monotonic()
    try:
        if how == "short cut":
            time.sleep(HEARTBEAT_TIMEOUT - 1)
            return
        job.finish()
    finally:
        slurm.control("heal", HOSTS[index])
    if endless:
        written = [float(each.read_text() or 0) for each in lab.folder.glob("checkpoint*")]
        assert max(written, default=0) - began < HEARTBEAT_TIMEOUT + 5, (
            "a rank wrote on for too long"
        )
        assert re.search(
            f"{HOSTS[index] if index else 'node0[23]'}: the node was silent", job[0].notices[-1]
        )
        assert "node01: the head was silent" in job[index or 1].notices[-1]

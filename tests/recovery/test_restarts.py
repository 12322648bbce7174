"""Restarts, elastic jobs, and jobs that share an endpoint."""

import re
import signal
import socket

import pytest

from harness import CASES, PATIENCE, Nodes, free_port, without_torch
from safelaunch_agent.net.named_port import GREETING_REQUEST

MEMBER = """
    import os, time
    rank, size, restarts = map(os.environ.get, ["RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"])
    print(f"rank {rank} of {size} after {restarts}")
    while not os.path.exists("finish"):
        time.sleep(0.05)
"""


def c10d(lab, nnodes, *options, script=None):
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}"
    script = script or lab.script(MEMBER)
    return lambda *own: lab.launch(f"--nnodes={nnodes}", *meeting, *options, *own, script)


def wait_for_greeting(head):
    (port,) = re.findall(r"endpoint=localhost:(\d+)", " ".join(head.process.args))
    with socket.create_connection(("localhost", int(port)), PATIENCE) as connection:
        connection.sendall(GREETING_REQUEST)
        assert connection.recv(1)


def test_restart_once(lab):
    job = lab.nodes("--max-restarts=1", "-t1", "--log-dir=logs", CASES / "restart_once.py")
    assert job.finish() == [0, 0]
    assert sorted(re.findall(r"rank (\d) succeeded on attempt 1", job.output)) == ["0", "1"]
    assert "restart 1 of 1 after rank 1" in job[0].output
    logs = sorted(lab.folder.glob("logs/*/attempt_*/0/stdout.log"), key=lambda log: log.parts[-3])
    assert [re.search(r"attempt (\d)", log.read_text())[1] for log in logs] == list("0011")


@without_torch
@pytest.mark.quick
def test_the_last_attempts_failure_is_the_jobs(lab):
    fail = (
        "echo try $TORCHELASTIC_RESTART_COUNT; [ $RANK = 0 ] || exit 1$TORCHELASTIC_RESTART_COUNT"
    )
    job = lab.nodes("--max-restarts=2", "--no-python", "sh", "-c", fail)
    assert job.finish() == [12, 12]
    assert re.findall(r"try (\d)", job[1].output) == ["0", "1", "2"]


@without_torch
@pytest.mark.quick
def test_nodes_join_leave_and_are_replaced(lab):
    node = c10d(lab, "1:3", "--rdzv-conf=last_call_timeout=0", "-t1", "--log-dir=logs")
    head = node()
    head.expect("rank 0 of 1")
    second = node()
    second.expect("rank 1 of 2")
    third = node()
    third.expect("rank 2 of 3")
    second.signal(signal.SIGTERM)
    assert second.finish() == 143
    third.expect("rank 1 of 2")
    third.signal(signal.SIGKILL)
    head.expect("rank 0 of 1", count=2)
    (lab.folder / "finish").touch()
    assert (head.finish(), third.finish()) == (0, -signal.SIGKILL)
    assert set(re.findall(r"after (\d)", head.output)) == {"0"}
    assert max(len(list(run.glob("attempt_*"))) for run in (lab.folder / "logs").iterdir()) == 5


@pytest.mark.long
def test_training_goes_on_with_a_spare_and_another_spare_gets_the_verdict(lab):
    script = lab.torch_script("""
        print("training", rank)
        stop = torch.zeros(1)
        while not stop:
            stop += os.path.exists("finish")
            dist.all_reduce(stop)
            time.sleep(0.05)
    """)
    node = c10d(lab, "2", "--event-log-handler=console", script=script)
    job = Nodes([node(), node()])
    for run in job:
        run.expect("training")
    head, victim = sorted(job, key=lambda run: "training 1" in run.output)
    spares = Nodes([node(), node()])
    head.expect("node joined", count=4)
    victim.signal(signal.SIGKILL)
    head.expect("training 0", count=2)
    (lab.folder / "finish").touch()
    assert (head.finish(), victim.finish(), spares.finish()) == (0, -signal.SIGKILL, [0, 0])
    assert spares.output.count("training 1") == 1


def test_losing_the_head_ends_an_elastic_job_everywhere(lab):
    node = c10d(lab, "1:2", "--max-restarts=3", "--rdzv-conf=last_call_timeout=0")
    head = node()
    head.expect("rank 0 of 1")
    other = node()
    other.expect("rank 1 of 2")
    head.signal(signal.SIGKILL)
    assert (head.finish(), other.finish()) == (-signal.SIGKILL, 1)


@pytest.mark.parametrize("static", [False, True], ids=["c10d", "static"])
def test_another_job_on_the_endpoint_is_refused_and_harms_nothing(lab, static):
    node = c10d(lab, "2", *["--rdzv-backend=static"] * static)
    places = [[f"--node-rank={rank}"] * static for rank in (0, 1)]
    first = Nodes(node("--rdzv-id=first", *place) for place in places)
    first[1].expect("of 2")
    wait_for_greeting(first[0])  # a static job's store answers only once it has imported torch
    second = Nodes(node("--rdzv-id=second", *place) for place in places)
    assert second.finish() == [1, 1]
    assert "in use by a job with another --rdzv-id than 'second'" in second.verdict
    (lab.folder / "finish").touch()
    assert first.finish() == [0, 0]


@without_torch
def test_single_node_jobs_share_an_endpoint(lab):
    node = c10d(lab, "1")
    jobs = Nodes(node(f"--rdzv-id={name}") for name in ("first", "second", "second"))
    for run in jobs:
        run.expect("rank 0 of 1")
    (lab.folder / "finish").touch()
    assert jobs.finish() == [0, 0, 0]


@without_torch
def test_every_rank_may_save_when_one_node_is_taken_away(lab):
    script = lab.script("""
        import os, time, safelaunch
        if os.environ["WORLD_SIZE"] == "2":
            safelaunch.stop_requested()
            print("ready")
            while not safelaunch.stop_requested():
                time.sleep(0.05)
            print("saved")
    """)
    node = c10d(lab, "1:2", "--rdzv-conf=last_call_timeout=600", script=script)
    head = node()
    head.expect("waiting for more nodes for 600 s .*; 1 of up to 2 nodes are here")
    other = node()
    assert head.expect("ready") and other.expect("ready")
    other.signal(signal.SIGTERM)
    assert other.finish() == 143 and "saved" in other.lines and head.expect("saved")
    head.signal(signal.SIGTERM)
    head.finish()


@without_torch
@without_torch
def test_restarts_do_not_fill_the_temporary_folder(lab):
    script = lab.script("""
        import os
        print("entries", sum(len(a + b) for _, a, b in os.walk(os.environ["TMPDIR"])))
        exit(1)
    """)
    run = lab.launch("--max-restarts=5", "--tee=3", script)
    assert run.finish() == 1
    counts = re.findall(r"entries (\d+)", run.output)
    assert len(counts) == 6 and counts[1] == counts[-1]

"""--recover on seeded faults. `scripts/test-recovery` runs many of each kind."""

import os
import random
import subprocess
import time

import pytest
from recovering import bad_nodes, finish, submit

from harness import CASES, SAFELAUNCH, preloaded_torch, without_torch

on_three_nodes = pytest.mark.parametrize("slurm", ["three nodes"], indirect=True)

FIRST_SEED, JOBS = int(os.environ.get("FIRST_SEED", 1)), int(os.environ.get("FAULT_JOBS", 1))
seeded = pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + JOBS))
TRAINING, STEPS = CASES / "checkpointed_training.py", 60


@pytest.fixture(scope="module")
def undisturbed_weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    command = SAFELAUNCH, "--nproc-per-node=2", "--preload=torch", TRAINING, str(STEPS), "0", "600"
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return (folder / "weights").read_text()


@seeded
@preloaded_torch
@pytest.mark.parametrize("slurm", ["fragile, private"], indirect=True)
def test_a_lost_node_changes_no_weight(slurm, undisturbed_weights, seed):
    chance = random.Random(seed)
    node, fault = f"node0{chance.randint(1, 3)}", chance.choice(["kill", "cut", "down"])
    # Until an agent runs on another node, nobody could notice the batch host's loss.
    early = ("node joined", 3) if node == "node01" else ("--recover keeps", 1)
    moments = [early, ("rank started", 1), *[(f"step {chance.randrange(STEPS - 10)} ", 1)] * 4]
    moment = chance.choice(moments)
    print(f"{fault} of {node} after {moment}")
    arguments = TRAINING, STEPS, 0.1, 600
    run = submit(slurm, "--heartbeat-timeout=10", "--event-log-handler=console", command=arguments)
    run.expect(*moment)
    time.sleep(chance.random() * 0.5)
    if fault == "down":
        slurm.set_state(node, "down")
    else:
        slurm.control(fault, node)
    assert run.finish() == 0
    assert (slurm.lab.folder / "weights").read_text() == undisturbed_weights
    assert set(bad_nodes(slurm, run)) <= {node}


FAILURES = [
    "1 / 0",
    "open(f'/no/such/shard-{time.time()}')",
    "__import__('ctypes').string_at(0)",
    "os.abort()",
    "os.kill(os.getpid(), signal.SIGKILL)",
    "sys.exit(3)",
    "(__import__('safelaunch').heartbeat(), time.sleep(600))",
]


@seeded
@without_torch
@on_three_nodes
def test_a_bad_node_is_told_from_bad_code(slurm, seed):
    chance = random.Random(seed)
    nodes, node, is_code = chance.choice([2, 3, 3]), f"node0{chance.randint(1, 2)}", seed % 2
    failures = chance.sample(FAILURES, 1 if is_code else chance.randint(1, 3))
    who = chance.choice(["True", "rank == 0", "rank == 1"]) if is_code else f"node == {node!r}"
    code = (
        f"time.sleep({chance.random():.2f} * __import__('random').random())\n"
        f"if {who}: exec({failures!r}[restarts % {len(failures)}])\n"
        "while not os.path.exists('finish'): __import__('safelaunch').heartbeat(); time.sleep(0.05)"
    )
    print(f"{nodes} nodes; {code}")
    run = submit(
        slurm,
        "--heartbeat-timeout=10",
        *["--hang-timeout=4"] * ("heartbeat" in code),
        code=code,
        nodes=nodes,
    )
    if is_code:
        assert run.finish() != 0
        assert "after 3 attempts in 1 allocation" in run.output
        assert bad_nodes(slurm, run) == []
    else:
        run.expect(r"rank \d of 2 on node03")
        assert finish(slurm, run) == 0
        assert bad_nodes(slurm, run) == [node]


SERVERS_ERRORS = [
    "socket.create_connection(('127.0.0.1', 1))",
    "raise TimeoutError('timed out')",
    "raise ValueError('no batch') from ConnectionResetError()",
    "raise __import__('urllib.error').error.HTTPError('', 503, 'busy', None, None)",
    "raise RuntimeError('[gloo/transport/tcp/pair.cc:547] Connection closed by peer')",
]
STORAGES_ERRORS = [
    "raise OSError(116, 'Stale file handle')",
    "raise OSError(5, 'Input/output error')",
    "raise RuntimeError('cannot save') from OSError(107, 'Transport endpoint is not connected')",
]


def run_to_the_end(slurm, chance, code):
    """It finishes in its allocation, and neither a node nor the code is blamed on the way."""
    nodes = chance.choice([2, 3])
    print(f"{nodes} nodes; {code}")
    run = submit(slurm, "--heartbeat-timeout=10", code=code, nodes=nodes)
    assert finish(slurm, run) == 0
    assert "in 1 allocation" in run.notices[-1] and "the code" not in run.output
    assert "administrators" not in run.output and bad_nodes(slurm, run) == []
    return run


@seeded
@without_torch
@on_three_nodes
def test_an_outage_is_blamed_on_nobody(slurm, seed):
    """The server is back after so many attempts, since a busy machine would stretch a time."""
    chance = random.Random(seed)
    attempts = chance.choice([3, 3, 3, 4])
    errors = chance.sample(SERVERS_ERRORS + STORAGES_ERRORS, chance.randint(1, 2))
    who = chance.choice(["True", "rank == 0", "rank == 1", "node != 'node01'"])
    fail = f"exec({errors!r}[restarts % {len(errors)}])"
    run = run_to_the_end(slurm, chance, f"if restarts < {attempts} and {who}: {fail}")
    assert f"after {attempts + 1} attempts" in run.notices[-1]


@seeded
@without_torch
@on_three_nodes
def test_flaky_storage_is_blamed_on_nobody(slurm, seed):
    chance = random.Random(seed)
    savers = chance.choice([[0], [1], [0, 1]])
    unlucky = chance.choices(savers, k=chance.randint(4, 7))
    save = "pathlib.Path('model.pt').write_text(str(restarts))"
    fail = chance.choice(STORAGES_ERRORS)
    run = run_to_the_end(slurm, chance, f"if {unlucky}[restarts:][:1] == [rank]: {save}; {fail}")
    assert f"after {len(unlucky) + 1} attempts" in run.notices[-1]

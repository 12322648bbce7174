"""Whatever address a script initialises on, somebody hosts it."""

import os
import signal
from pathlib import Path

import pytest

from harness import CASES, TORCH, Nodes, assert_quiet, free_port, wait_for_exit

REDUCE = """
import os, torch, torch.distributed as dist
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
{init}
total = torch.ones(1)
dist.all_reduce(total)
print("total", int(total))
"""


def test_own_tcp_address_with_file_system_sharing(lab):
    job = lab.nodes("--event-log-handler=console", CASES / "own_tcp_address.py", free_port())
    assert job.finish() == [0, 0]
    assert job.output.count("sum 2016") == 2
    assert len(job.times("rank arrived")) == 2
    assert_quiet(job)


@pytest.mark.parametrize(
    "init",
    [
        'os.environ["MASTER_PORT"] = "{port}"; dist.init_process_group("gloo")',
        'dist.init_process_group("gloo", "file://{folder}/store", rank=rank, world_size=size)',
        'own = dist.TCPStore("127.0.0.1", {port}, size, rank == 0); '
        'dist.init_process_group("gloo", "tcp://127.0.0.1:{port}", rank=rank, world_size=size)',
    ],
    ids=["own MASTER_PORT", "file", "own server"],
)
def test_other_ways_to_init(lab, init):
    if "TCPStore" in init and TORCH >= (2, 14):
        pytest.skip("from 2.14 torch hosts this address itself, and fails under torchrun too")
    init = init.format(port=free_port(), folder=lab.folder)
    job = lab.nodes(lab.script(REDUCE.format(init=init)))
    assert job.finish() == [0, 0]
    assert job.output.count("total 2") == 2
    assert TORCH >= (2, 14) or not (lab.folder / "store").exists()  # 2.14 leaves it, torchrun too


def test_a_private_group_on_the_agents_store_leaves_no_key_for_the_jobs_own(lab):
    gate = lab.gate()
    init = f"""
if rank == 0:
    dist.init_process_group("gloo", "env://", rank=0, world_size=1)
    dist.distributed_c10d._get_default_store().set("mark", "private")
    dist.destroy_process_group()
open("{gate}", "wr"[rank]).close()
dist.init_process_group("gloo")
print("stale", dist.distributed_c10d._get_default_store().check(["mark"]))
"""
    job = lab.nodes(lab.script(REDUCE.format(init=init)))
    assert job.finish() == [0, 0]
    assert job.output.count("stale False") == 2


def test_a_script_may_use_the_c10d_endpoint_as_its_store(lab):
    port = free_port()
    init = f'dist.init_process_group("gloo", "tcp://127.0.0.1:{port}", rank=rank, world_size=size)'
    arguments = "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{port}"
    script = lab.script(REDUCE.format(init=init))
    job = Nodes(lab.launch(*arguments, script) for _ in range(2))
    assert job.finish() == [0, 0]
    assert job.output.count("total 2") == 2


def test_the_store_survives_signals_to_every_descendant_but_its_death_is_reported(lab):
    gate = lab.gate()
    script = lab.torch_script(f"""
        if rank == 0:
            open("{gate}").read()
            print("answer", dist.distributed_c10d._get_default_store().add("key", 3))
        time.sleep(600)
    """)
    job = lab.nodes("--event-log-handler=console", script)
    store = int(job[0].expect(r'store opened.*"pid": (\d+)')[0])
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        os.kill(store, signal.Signals[name])
    gate.write_text("")
    job[0].expect("answer 3")
    assert len(job.times("store opened")) == 1, "torch's native part alone would not load"
    assert "libtorch" not in Path(f"/proc/{job[0].process.pid}/maps").read_text()
    os.kill(store, signal.SIGKILL)
    assert job.finish() == [1, 1]
    assert job.verdict.endswith("HOST: the store's process was killed by SIGKILL")


@pytest.mark.parametrize(
    "failure",
    ["raise ImportError('no libcuda')", "import os; os.abort()", "", "def _c10d_init(): pass"],
    ids=["an error", "an abort", "no _c10d_init", "no _distributed_c10d"],
)
def test_a_torch_whose_native_part_cannot_load_alone_is_imported_whole(lab, failure):
    gate = lab.gate()
    lab.script("", "odd/torch/__init__.py")
    lab.script(failure, "odd/torch/_C.py")
    lab.script(
        f"TCPStore = lambda *_, **__: open('{gate}', 'w').close()", "odd/torch/distributed.py"
    )
    job = lab.launch("--no-python", "cat", gate, env={"PYTHONPATH": str(lab.folder / "odd")})
    assert job.finish() == 0
    assert job.output == ""


def test_the_store_outlives_other_nodes_ranks_when_the_head_is_killed(lab):
    gate = lab.gate()
    script = lab.torch_script("""
        import signal

        def save(*_):
            open("gate").read()
            print("answer", dist.distributed_c10d._get_default_store().add("key", 3))
            sys.exit()

        if rank == 1:
            signal.signal(signal.SIGTERM, save)
        print("ready beneath", os.getppid())
        while True:
            time.sleep(0.1)
    """)
    job = lab.nodes("--heartbeat-timeout=600", script)
    job[1].expect("ready")
    (heads_guard,) = job[0].expect(r"ready beneath (\d+)\n")
    job[0].signal(signal.SIGKILL)
    wait_for_exit(heads_guard)  # the store is now alone
    gate.write_text("")
    assert job.finish() == [-signal.SIGKILL, 1]
    assert "answer 3" in job[1].output
    assert job[1].notices[-1].endswith("the head's agent is gone")

"""Finding the head through torch's other rendezvous handlers."""

import shutil

import pytest

from harness import TORCH, Nodes, Run, free_port, skip_outside_ci

WHO = """
    import os, time
    print("rank", os.environ["RANK"], "of", os.environ["WORLD_SIZE"])
    while os.environ["WORLD_SIZE"] == "1":
        time.sleep(1)
"""
PLUGIN = """
    from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, dynamic_rendezvous

    def create(parameters):
        parameters.config["store_type"] = "file"
        backend, store = c10d_rendezvous_backend.create_backend(parameters)
        type(backend).name = parameters.backend
        return dynamic_rendezvous.create_handler(store, backend, parameters)

    def get_handler():
        return create
"""


@pytest.fixture
def etcd(tmp_path):
    if not shutil.which("etcd"):
        skip_outside_ci("needs Debian's etcd-server")
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    urls = {"listen-client": client, "advertise-client": client, "listen-peer": peer}
    options = [f"--{name}-urls={url}" for name, url in urls.items()]
    server = Run(["etcd", "--enable-v2", f"--data-dir={tmp_path}/etcd", *options])
    try:
        server.expect("ready to serve client requests")
        yield client.removeprefix("http://")
    finally:
        server.process.kill()
        server.finish()


def grow_from_one_node_to_two(lab, *options, env=None):
    conf = "--rdzv-conf=last_call_timeout=0" + ",store_type=file" * (
        "--rdzv-backend=c10d" in options
    )
    arguments = "--nnodes=1:2", "--rdzv-id=job", conf, *options, lab.script(WHO)
    job = Nodes([lab.launch(*arguments, env=env)])
    job[0].expect("rank 0 of 1")
    job.append(lab.launch(*arguments, env=env))
    assert job.finish() == [0, 0]
    assert "rank 0 of 2" in job[0].lines and "rank 1 of 2" in job[1].lines


@pytest.mark.parametrize("backend", ["etcd", "etcd-v2"])
def test_etcd(lab, etcd, backend):
    grow_from_one_node_to_two(lab, f"--rdzv-backend={backend}", f"--rdzv-endpoint={etcd}")


def test_file(lab):
    grow_from_one_node_to_two(lab, "--rdzv-backend=c10d", "--rdzv-endpoint=meeting")


@pytest.mark.skipif(TORCH < (2, 6), reason="it loads no rendezvous plugins")
def test_plugin(lab):
    env = lab.plugin("torchrun.handlers", "c10d-file", PLUGIN, "get_handler")
    meeting = "--nnodes=2", "--rdzv-backend=c10d-file", "--rdzv-endpoint=meeting"
    script = lab.script(WHO)
    job = Nodes(lab.launch(*meeting, script, env=env) for _ in range(2))
    assert job.finish() == [0, 0]
    assert sorted(job.output.splitlines()) == ["rank 0 of 2", "rank 1 of 2"]


def test_an_unknown_backend_gets_one_line(lab):
    run = lab.launch("--rdzv-backend=zookeeper", lab.script(WHO))
    assert run.finish() == 1
    (line,) = run.lines
    assert "'zookeeper' is not registered" in line


def test_the_survivors_of_a_lost_head_meet_again_through_etcd(lab, etcd):
    script = lab.script("""
        import os, signal
        restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
        print("rank", os.environ["RANK"], "after", restarts)
        restarts == "1" or signal.pause()
    """)
    options = "--nnodes=2", "--max-restarts=1", "--rdzv-backend=etcd", f"--rdzv-endpoint={etcd}"
    options += ("--heartbeat-timeout=10",)  # the new head waits as long for the old one's ranks
    job = Nodes(lab.launch(*options, script) for _ in range(2))
    head, other = sorted(job, key=lambda run: run.expect(r"rank (\d) after 0"))
    head.process.kill()
    job = Nodes([other, lab.launch(*options, script)])
    assert job.finish() == [0, 0]
    assert sorted(run.expect(r"rank (\d) after 1")[0] for run in job) == ["0", "1"]
    assert "looks for the other nodes again" in other.output
    head.finish()

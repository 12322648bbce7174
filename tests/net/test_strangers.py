"""Other users of a shared cluster, on the ports of a job that the test has started itself."""

import contextlib
import json
import random
import socket
import stat
import sys

import msgspec
import psutil
import pytest
import zmq
from strangers import greeting_at

from harness import PATIENCE, Nodes, free_port, without_torch
from safelaunch_agent.model.messages import NodeInfo, NodeStatus
from safelaunch_agent.model.version import PROTOCOL_VERSION
from safelaunch_agent.net import encryption
from safelaunch_agent.net.named_port import TUNNEL_REQUEST

SECRET = "correct-horse-battery"
WAITER = "--no-python", "sh", "-c", "echo ready; until [ -e go ]; do sleep 0.1; done"


class Job:
    def __init__(self, lab, *options, **head):
        self.lab, self.port, self.options = lab, free_port(), options
        self.head = self.node("--rdzv-conf=is_host=1", "--event-log-handler=console", **head)
        self.head.expect("node joined")

    def node(self, *options, secret=None, command=None):
        meeting = "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.port}"
        env = {"SAFELAUNCH_SECRET": secret} if secret else {}
        command = command or [sys.executable, "-m", "safelaunch"]
        return self.lab.command(*command, *meeting, *self.options, *options, *WAITER, env=env)

    def finish_with(self, other):
        other.expect("ready")
        (self.lab.folder / "go").touch()
        assert Nodes([self.head, other]).finish() == [0, 0]


def listening(run):
    agent = psutil.Process(run.process.pid)
    connections = (c for each in (agent, *agent.children()) for c in each.net_connections("tcp"))
    return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}


OLDER = """
from safelaunch_agent.model import version
version.PROTOCOL_VERSION = 0
from safelaunch.main import main
main()
"""


@pytest.mark.parametrize(
    ("heads", "stranger", "it_hears", "head_hears"),
    [
        (None, {"options": ["--rdzv-id=other"]}, "another --rdzv-id than", "--rdzv-id 'other'"),
        (
            None,
            {"command": [sys.executable, "-c", OLDER]},
            f"protocol 0, and the head {PROTOCOL_VERSION}",
            "protocol 0",
        ),
        (
            SECRET,
            {"secret": "wrong"},
            "most likely because the secrets differ",
            "wrong or missing secret",
        ),
        (SECRET, {}, "the head has a secret and this node has none", "wrong or missing secret"),
        (None, {"secret": SECRET}, "the head has none", "it has a secret"),
    ],
    ids=["another job", "another version", "wrong secret", "no secret", "needless secret"],
)
@without_torch
def test_a_mismatch_is_explained_on_both_sides_and_harms_nothing(
    lab, heads, stranger, it_hears, head_hears
):
    job, stranger = Job(lab, secret=heads), dict(stranger)
    refused = job.node(*stranger.pop("options", []), **stranger)
    assert refused.finish() == 1
    assert len(refused.lines) == 1 and it_hears in refused.output
    job.head.expect(f"turned away.*{head_hears}")
    job.finish_with(job.node(secret=heads))


@without_torch
@pytest.mark.quick
def test_knowing_the_servers_key_is_not_enough(lab):
    job = Job(lab, secret=SECRET)
    with zmq.Context() as context, contextlib.ExitStack() as sockets:
        for address in listening(job.head):
            client = sockets.enter_context(context.socket(zmq.DEALER))
            client.linger = 0
            keys = encryption.Keys(
                encryption.Keys.from_secret(SECRET.encode()).heads_public, zmq.curve_keypair()[1]
            )
            encryption.secure_client(client, keys)
            client.connect(f"tcp://127.0.0.1:{address.port}")
            status = NodeStatus(NodeInfo("x", "none", "intruder", 2, 2, 1))
            # Once it has been refused, ZeroMQ connects no more, and a send would block for good.
            with contextlib.suppress(zmq.Again):
                client.send(msgspec.msgpack.encode(status), zmq.DONTWAIT)
        job.head.expect("turned away")
    job.finish_with(job.node(secret=SECRET))
    assert "intruder" not in job.head.output


@pytest.mark.parametrize("preload", ["", "json"], ids=["fresh", "forked"])
def test_the_secret_shows_nowhere(lab, preload):
    gate = lab.gate()
    script = lab.script(f"""
        import os
        print(dict(os.environ), open("/proc/self/environ").read(), "ready")
        open("{gate}").read()
        raise ValueError
    """)
    run = lab.launch(
        "--log-dir=logs", "-t3", f"--preload={preload}", script, env={"SAFELAUNCH_SECRET": SECRET}
    )
    run.expect("ready")
    seen = [" ".join(each.cmdline()) for each in lab.processes()]
    (folder,) = lab.temp.glob("safelaunch-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {address.ip for address in listening(run)} == {"127.0.0.1"}
    gate.write_text("")
    assert run.finish() == 1
    seen += [each.read_text() for each in lab.folder.glob("logs/**/*") if each.is_file()]
    assert SECRET not in json.dumps([run.output, *seen])


@pytest.mark.parametrize("saved", [f"{SECRET}\n", f"\ufeff{SECRET}\r\n"], ids=["plain", "BOM"])
@without_torch
def test_a_secret_file_and_the_variable_agree(lab, saved):
    job = Job(lab, secret=SECRET)
    job.finish_with(job.node(f"--secret-file={lab.script(saved, 'secret')}"))


def test_a_local_cluster_makes_a_secret_by_itself(lab):
    port = free_port()
    run = lab.launch(
        "--nnodes=1:2", "--local-cluster", f"--master-port={port}", "--rdzv-id=x", *WAITER
    )
    run.expect("ready", count=2)
    assert greeting_at(port)["secured"]
    (lab.folder / "go").touch()
    assert run.finish() == 0


@pytest.mark.parametrize("secret", [None, SECRET], ids=["open", "with a secret"])
def test_garbage_scans_floods_and_idle_connections(lab, secret):
    job, chance = Job(lab, secret=secret), random.Random(0)
    with zmq.Context() as context, contextlib.ExitStack() as held:
        for address in listening(job.head):
            target = "127.0.0.1", address.port
            for size in [0, 1, 7, 64, 5000] * 10:
                with socket.create_connection(target) as scan, contextlib.suppress(OSError):
                    scan.sendall(chance.randbytes(size))
            for _ in range(150):
                held.enter_context(socket.create_connection(target))
            flood = held.enter_context(context.socket(zmq.DEALER))
            flood.linger = flood.sndhwm = 0
            flood.connect(f"tcp://127.0.0.1:{address.port}")
            for size in [*[50] * 5000, 5 * 2**20]:
                with contextlib.suppress(zmq.Again):
                    flood.send(chance.randbytes(size), zmq.DONTWAIT)
        job.finish_with(job.node(secret=secret))


HEALTH_CHECK = "TORCHELASTIC_HEALTH_CHECK_PORT"
# A connection that says nothing is closed in time, but a stranger can open others faster.
PATIENT = """
from safelaunch_agent.net import channel, health_check, named_port
channel.HANDSHAKE_MS, health_check.REQUEST_TIMEOUT, named_port.TIME_TO_ANSWER = 600_000, 600, 600
from safelaunch.main import main
main()
"""


@pytest.mark.parametrize("port", ["named", "tunnel", "control", "health check"])
@without_torch
def test_connections_without_end_leave_the_head_its_descriptors(lab, port):
    limit, health_port = 512, free_port()
    limited = "prlimit", f"--nofile={limit}", sys.executable, "-c", PATIENT
    job = Job(lab, secret=SECRET, command=["env", f"{HEALTH_CHECK}={health_port}", *limited])
    target = {"control": greeting_at(job.port)["control_port"], "health check": health_port}
    with contextlib.ExitStack() as held:
        for _ in range(limit + 50):
            caller = socket.create_connection(("127.0.0.1", target.get(port, job.port)), PATIENCE)
            held.enter_context(caller)
            if port == "tunnel":
                caller.sendall(TUNNEL_REQUEST)
            if port in ("tunnel", "control"):
                assert caller.recv(1)  # it has been accepted
                greeting_at(job.port)  # and the head's loop has turned
        job.finish_with(job.node(secret=SECRET))

"""What a job without any secret lets a stranger do. The test starts the job itself, on loopback."""

import json
import signal
import socket

import msgspec
import pytest
import zmq
from strangers import greeting_at

from harness import CTL, PATIENCE, Nodes, free_port, without_torch
from safelaunch_agent.model.ctl_messages import CtlRequest, JobAnswer, Verb
from safelaunch_agent.model.messages import AgentKilled, Downward, NodeInfo, NodeStatus
from safelaunch_agent.model.phases import Stage

pytestmark = without_torch

PRIVATE = """
    import os, signal, time
    signal.signal(signal.SIGUSR2, lambda *_: print("got USR2"))
    def private_function():
        print("ready")
        while not os.path.exists("go"):
            time.sleep(0.05)
        raise ValueError("private words")
    private_function()
"""


class Job:
    def __init__(self, lab):
        self.lab, self.port, self.script = lab, free_port(), lab.script(PRIVATE, "private.py")
        self.nodes = Nodes([self.node("--rdzv-conf=is_host=1"), self.node("--rdzv-conf=is_host=0")])
        for run in self.nodes:
            run.expect("ready")
        self.greeting = greeting_at(self.port)

    def node(self, *options):
        meeting = "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.port}"
        more = "--rdzv-id=private-id", "--event-log-handler=console"
        return self.lab.launch(*meeting, *more, *options, self.script)

    def fail(self):
        """The job must end by its own script, and of nothing that a stranger has said."""
        (self.lab.folder / "go").touch()
        assert self.nodes.finish() == [1, 1]
        assert "ValueError: private words" in self.nodes.verdict
        assert "got USR2" not in self.nodes.output


class Stranger:
    """It knows the greeting, and has guessed the job's id and size."""

    def __init__(self, socket, greeting):
        self.socket, self.heard = socket, b""
        socket.linger, socket.rcvtimeo = 0, int(1000 * PATIENCE)
        if key := greeting.get("public_key"):
            socket.curve_serverkey = bytes.fromhex(key)
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.connect(f"tcp://127.0.0.1:{greeting['control_port']}")

    def send(self, message):
        self.socket.send(msgspec.msgpack.encode(message))

    def claim(self, node_id, **status):
        self.send(NodeStatus(NodeInfo(node_id, "private-id", "stranger", 2, 2, 1), **status))

    def wait_for(self, is_wanted):
        while True:
            self.heard += (data := self.socket.recv())
            if is_wanted(message := msgspec.msgpack.decode(data, type=Downward)):
                return message

    def ask(self, node_id, verb, number=0):
        self.send(CtlRequest(verb.value, verb, number, node_id))
        return self.wait_for(lambda message: isinstance(message, JobAnswer))


@pytest.fixture
def job(lab):
    return Job(lab)


@pytest.fixture
def stranger(job):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        yield Stranger(socket, job.greeting)


def test_the_greeting_names_neither_the_job_nor_the_head(job):
    assert "private-id" not in json.dumps(job.greeting)
    assert socket.gethostname() not in job.greeting.values()
    job.fail()


def test_a_would_be_spare_learns_nothing_and_commands_nothing(job, stranger):
    stranger.claim("spare", signals={signal.SIGUSR2.value: 1})
    for verb in (Verb.STACKS, Verb.STATUS, Verb.SIGNAL, Verb.RESTART, Verb.STOP):
        answer = stranger.ask("spare", verb, signal.SIGUSR2.value)
        assert answer == JobAnswer(verb.value, error=answer.error) and "no secret" in answer.error
    job.fail()
    assert stranger.wait_for(lambda directive: directive.verdict).verdict.exit_code == 1
    assert b"private" not in stranger.heard


def test_the_heads_id_which_the_greeting_tells_opens_nothing(job, stranger):
    head_id = job.greeting["head_id"]
    stranger.claim(head_id, serial=10**6, attempt=0, stage=Stage.RUNNING, stop_signal=2)
    stranger.send(CtlRequest("as the head", Verb.STACKS, node_id=head_id))
    stranger.send(AgentKilled(head_id, clear=True))
    stranger.claim("spare")
    assert stranger.ask("spare", Verb.STATUS).id == "status"  # so the head has read all of that
    job.fail()
    assert b"private" not in stranger.heard and b"as the head" not in stranger.heard


def test_a_real_spare_has_the_jobs_exit_code_and_does_not_get_in_the_way_of_ctl(job, lab):
    spare = job.node()
    job.nodes[0].expect("node joined", 3)
    stacks = lab.command(CTL, "stacks", job.greeting["head_id"])
    assert stacks.finish() == 0 and "private_function" in stacks.output
    job.fail()
    assert spare.finish() == 1
    assert "root cause: rank " in spare.output and "private" not in spare.output

"""The two ports of the `safelaunch` that starts srun, served by a process of the test's own."""

import contextlib
import socket
import sys

import pytest

from harness import PATIENCE
from safelaunch_agent.net import slurm_proxy
from safelaunch_agent.slurm import commands
from safelaunch_agent.slurm.answers import NoAnswer, SlurmError

LIMIT = 256
SERVED = "only a look at job 7 and its requeue are served"


def test_slurms_commands_are_run_only_for_the_secret_also_in_a_flood(lab, monkeypatch):
    script = lab.script("""
        from safelaunch_agent.net import channel, ip, slurm_proxy
        channel.HANDSHAKE_MS = 600_000
        listener = ip.listen(0, "127.0.0.1")
        print("port", ip.port_of(listener), flush=True)
        slurm_proxy.serve(listener, b"hush", "7")
        open("gate").read()
    """)
    gate, run = lab.gate(), lab.command("prlimit", f"--nofile={LIMIT}", sys.executable, script)
    address = "127.0.0.1", int(run.expect(r"port (\d+)\n")[0])
    monkeypatch.setattr(commands, "run_elsewhere", None)
    slurm_proxy.use(address, b"a guess")
    with pytest.raises(NoAnswer):
        commands.run("scontrol", "requeue", "8", timeout=0.5)
    slurm_proxy.use(address, b"hush")
    with contextlib.ExitStack() as held:
        for _ in range(LIMIT + 50):
            assert held.enter_context(socket.create_connection(address, PATIENCE)).recv(1)
        with pytest.raises(SlurmError, match=SERVED):
            commands.run("scontrol", "requeue", "8", timeout=PATIENCE)
    gate.write_text("")
    assert run.finish() == 0 and len(run.lines) == 1
    with pytest.raises(NoAnswer, match="refused"):
        commands.run("scontrol", "requeue", "8", timeout=PATIENCE)


def test_the_links_token_is_good_only_once(lab):
    script = lab.script("""
        import signal, subprocess
        from safelaunch.start.through_srun import HeadLink
        link = HeadLink([signal.SIGUSR1])
        print("link", link.port, link.token, flush=True)
        for number in link.signals_until_exit_of(subprocess.Popen(["cat", "gate"]), 600):
            link.pass_on(number)
        print("exit code", link.exit_code)
    """)
    gate, run = lab.gate(), lab.command(sys.executable, script)
    ((port, token),) = run.expect(r"link (\d+) (\w+)\n")
    address = "127.0.0.1", int(port)
    early, head = (socket.create_connection(address, PATIENCE) for _ in range(2))
    with early, head:
        head.sendall(token.encode())
        assert early.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        head.sendall(bytes([7]))
        gate.write_text("")
        assert run.finish() == 0 and run.lines[-1] == "exit code 7"

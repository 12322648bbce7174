"""Runs SLURM's commands for a head that has none, as in a container.

The `safelaunch` that started srun is outside, and serves them to whoever has the job's secret. It
only looks at its own job and requeues it.
"""

import asyncio
import signal
import socket
import threading
from collections.abc import Sequence

import msgspec
import zmq

from safelaunch_agent.net import encryption, ip, newcomers
from safelaunch_agent.net.channel import Channel, tcp_address
from safelaunch_agent.slurm import commands
from safelaunch_agent.slurm.answers import NoAnswer, SlurmError
from safelaunch_agent.system.tasks import in_thread, spawn

NO_ANSWER = "the batch script's safelaunch does not answer"


class CommandResult(msgspec.Struct):
    output: str = ""
    error: str = ""
    may_pass: bool = False


def use(address: tuple[str, int], secret: bytes) -> None:
    keys = encryption.Keys.from_secret(secret)

    def run(command: Sequence[str], timeout: float) -> str:
        try:
            socket.create_connection(address, timeout).close()  # ZeroMQ would wait out a refusal
            with zmq.Context() as context, context.socket(zmq.DEALER) as asking:
                asking.linger, asking.ipv6 = 0, ":" in address[0]
                asking.sndtimeo = asking.rcvtimeo = int(1000 * timeout)
                encryption.secure_client(asking, keys)
                asking.connect(tcp_address(*address))
                asking.send(msgspec.msgpack.encode(command))
                result = msgspec.msgpack.decode(asking.recv(), type=CommandResult)
        except zmq.Again:
            raise NoAnswer(f"{NO_ANSWER} in {timeout:g} s") from None
        except (OSError, zmq.ZMQError) as error:
            raise NoAnswer(f"{NO_ANSWER}: {error}") from None
        if result.error:
            raise (NoAnswer if result.may_pass else SlurmError)(result.error)
        return result.output

    commands.run_elsewhere = run


def serve(listener: socket.socket, secret: bytes, job: str) -> None:
    """In threads, until the process ends. Takes `listener` over."""
    threading.Thread(target=asyncio.run, args=(_serve(listener, secret, job),), daemon=True).start()


async def _serve(listener: socket.socket, secret: bytes, job: str) -> None:
    async def answer(route: bytes, command: list[str]) -> None:
        channel.send(await in_thread(_carry_out, command, job), route)

    def receive(route: zmq.Frame, command: list[str]) -> None:
        spawn(answer(route.bytes, command))

    port = ip.port_of(listener)
    callers = newcomers.Newcomers(port, newcomers.room_for(1, 1), may_stay=lambda _: False)
    channel: Channel[list[str]] = Channel(zmq.ROUTER, list[str], receive)
    channel.watch(newcomers.EVENTS, callers.hear)
    encryption.secure_server(channel.socket, encryption.HeadKeys(secret))
    listener.setblocking(False)
    channel.socket.use_fd = listener.detach()
    channel.socket.bind(tcp_address("*", port))
    await asyncio.Future()


def _carry_out(command: Sequence[str], job: str) -> CommandResult:
    looks = [*commands.SHOW, "job", job], [*commands.SHOW, "config"]
    if command not in (*looks, ["scontrol", "requeue", job]):
        return CommandResult(error=f"only a look at job {job} and its requeue are served")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # which a requeue brings
    try:
        return CommandResult(commands.run(*command))
    except SlurmError as error:
        return CommandResult(error=str(error), may_pass=isinstance(error, NoAnswer))

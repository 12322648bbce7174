"""Finds the head through etcd, a shared file or a plugin."""

import contextlib
import dataclasses
import subprocess
from collections.abc import Callable

from safelaunch_agent.model.events import BackendAnswered
from safelaunch_agent.model.incidents import EXIT_FAILURE
from safelaunch_agent.model.job_spec import Rendezvous
from safelaunch_agent.model.launch_error import LaunchError
from safelaunch_agent.model.notices import Sayer, warning
from safelaunch_agent.net import ip
from safelaunch_agent.net.backend_process import BackendAnswer, BackendConfig
from safelaunch_agent.system import helpers
from safelaunch_agent.system.helpers import Helper
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import in_thread


class BackendAdapter:
    def __init__(self, rendezvous: Rendezvous, say: Sayer) -> None:
        self._rendezvous = rendezvous
        self._say = say
        self._listener = ip.listen(0)  # any node may turn out to be the head
        self._address = rendezvous.local_addr or HOST, ip.port_of(self._listener)
        self._helper: Helper[BackendAnswer] = Helper(
            helpers.python_command("safelaunch_agent.net.backend_process"),
            BackendConfig(rendezvous, "{}:{}".format(*self._address)),
            BackendAnswer,
            stdin=subprocess.DEVNULL,
        )

    async def resolve(self) -> tuple[Rendezvous, int]:
        """The rendezvous with the head's address filled in, and the rank that torch gave us."""
        try:
            answer = await in_thread(self._helper.link.receive)
        except EOFError:
            answer = BackendAnswer(error="it crashed")
        if answer.error:
            text = f"the rendezvous backend failed ({answer.error}); check the --rdzv options"
            raise LaunchError(text, EXIT_FAILURE)
        is_head = (answer.host, answer.port) == self._address
        found = dataclasses.replace(
            self._rendezvous,
            host=answer.host,
            ports=(answer.port,),
            is_head=is_head,
            listener_fd=self._listener.detach() if is_head else None,
        )
        self._listener.close()
        return found, answer.rank

    async def follow(self, post: Callable[[BackendAnswered], None]) -> None:
        """On the head, for the rest of the job."""
        with contextlib.suppress(EOFError):
            while not (why := (await in_thread(self._helper.link.receive)).error):
                post(BackendAnswered())
            self._say(warning(f"no more nodes can join, as the rendezvous backend failed: {why}"))

    def close(self) -> None:
        self._helper.link.send(None)  # an agent that is killed leaves the others their rendezvous
        self._helper.link.hang_up()
        self._helper.wait()

"""Finds the head through etcd, a shared file or a plugin."""

import os
import subprocess
from dataclasses import replace

import msgspec

from safelaunch_agent.protocol.incidents import EXIT_FAILURE
from safelaunch_agent.runtime import linux, network
from safelaunch_agent.runtime.backend_process import Answer
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.spec import LaunchError, Rendezvous
from safelaunch_agent.runtime.tasks import in_thread


class BackendAdapter:
    def __init__(self, site: Site) -> None:
        self._rendezvous = site.spec.rendezvous
        self._listener = network.listen(0)  # any node may turn out to be the head
        self._door = self._rendezvous.local_addr or site.host, network.port_of(self._listener)
        answers, theirs = os.pipe()
        self._answers = os.fdopen(answers, "rb")
        self._process = linux.start_helper(
            "safelaunch_agent.runtime.backend_process",
            [msgspec.json.encode(self._rendezvous).decode(), "{}:{}".format(*self._door), theirs],
            stdin=subprocess.PIPE,
            pass_fds=[theirs],
        )
        os.close(theirs)
        site.helpers.add(self._process.pid)

    async def resolve(self) -> tuple[Rendezvous, int]:
        """The rendezvous with the head's address filled in, and the rank that torch gave us."""
        line = await in_thread(self._answers.readline)
        answer = msgspec.json.decode(line, type=Answer) if line else Answer(error="it crashed")
        if answer.error:
            text = f"the rendezvous backend failed ({answer.error}); check the --rdzv options"
            raise LaunchError(text, EXIT_FAILURE)
        is_head = (answer.host, answer.port) == self._door
        found = replace(
            self._rendezvous,
            host=answer.host,
            ports=(answer.port,),
            is_head=is_head,
            listener_fd=self._listener.detach() if is_head else None,
        )
        self._listener.close()
        return found, answer.rank

    def close(self) -> None:
        self._process.communicate()

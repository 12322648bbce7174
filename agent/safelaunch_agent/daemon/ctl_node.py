"""An agent's part in `safelaunch-ctl`: it passes requests to the head, and answers its queries."""

import os
import signal
from collections.abc import Callable
from pathlib import Path

import zmq
from msgspec.structs import replace

from safelaunch_agent.daemon.ctl_answers import CtlAnswers
from safelaunch_agent.model.ctl_messages import (
    SOCKET_NAME,
    CtlQuery,
    CtlRequest,
    Identity,
    JobAnswer,
    NodeAnswer,
    Verb,
)
from safelaunch_agent.model.events import NodeEvent, Signalled, Source
from safelaunch_agent.model.job_spec import Command, SlurmJob
from safelaunch_agent.model.messages import Upward
from safelaunch_agent.net.channel import Channel
from safelaunch_agent.system.tasks import spawn

MOST_OPEN_REQUESTS = 100


def identify(job_id: str, command: Command, slurm_job: SlurmJob | None) -> Identity:
    words = os.fsencode(" ".join(command.arguments or command.program))
    names = (slurm_job.id, slurm_job.plain_id) if slurm_job else ()
    return Identity(job_id, names, os.getpid(), words.decode(errors="replace"))


class CtlOnNode:
    def __init__(
        self,
        folder: Path,
        node_id: str,
        identity: Identity,
        answers: Callable[[], CtlAnswers | None],
        post: Callable[[NodeEvent], None],
    ) -> None:
        """`answers` gives those of the present attempt."""
        self._node_id = node_id
        self._identity = identity
        self._answers = answers
        self._post = post
        self._channel: Channel[CtlRequest] = Channel(zmq.ROUTER, CtlRequest, self._on_request)
        self._channel.socket.bind(f"ipc://{folder / SOCKET_NAME}")
        self._routes: dict[str, bytes] = {}
        self._to_head: Callable[[Upward], None] | None = None

    def connect(self, job_id: str, to_head: Callable[[Upward], None]) -> None:
        self._identity, self._to_head = replace(self._identity, job=job_id), to_head

    def hear_head(self, message: CtlQuery | JobAnswer) -> None:
        if isinstance(message, CtlQuery):
            spawn(self._answer(message))
        elif route := self._routes.pop(message.id, None):
            self._channel.send(message, route)

    def close(self) -> None:
        self._channel.close(flush=True)

    def _on_request(self, route: zmq.Frame, request: CtlRequest) -> None:
        if request.verb is Verb.IDENTIFY:
            identity = replace(self._identity, has_place=self._answers() is not None)
            self._channel.send(JobAnswer(request.id, identity=identity), route.bytes)
        elif self._to_head:
            self._routes[request.id] = route.bytes
            if len(self._routes) > MOST_OPEN_REQUESTS:
                del self._routes[next(iter(self._routes))]
            self._to_head(replace(request, node_id=self._node_id))
        else:
            possible = request.verb in (Verb.STATUS, Verb.STOP)
            answer = JobAnswer(
                request.id,
                "looking for the head",
                error="" if possible else "the job has not started",
            )
            self._channel.send(answer, route.bytes)
            if request.verb is Verb.STOP:
                self._post(Signalled(signal.SIGTERM, Source.CTL_STOP))

    async def _answer(self, query: CtlQuery) -> None:
        answers, node_id = self._answers(), self._node_id
        answer = await answers.answer(query, node_id) if answers else NodeAnswer(query.id, node_id)
        if self._to_head:
            self._to_head(answer)

"""An agent's part in `safelaunch-ctl`: it passes requests to the head, and answers its queries."""

import os
from collections.abc import Callable

import zmq
from msgspec.structs import replace

from safelaunch_agent.protocol.control import (
    SOCKET_NAME,
    Identity,
    JobAnswer,
    NodeAnswer,
    Query,
    Request,
    Verb,
)
from safelaunch_agent.protocol.messages import Upward
from safelaunch_agent.runtime.attempt import Attempt
from safelaunch_agent.runtime.channel import Channel
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.tasks import spawn

MOST_OPEN_REQUESTS = 100


class ControlDesk:
    def __init__(
        self, site: Site, attempt: Callable[[], Attempt | None], stop: Callable[[], None]
    ) -> None:
        self._site = site
        self._attempt = attempt
        self._stop = stop
        self._channel: Channel[Request] = Channel(
            site.context, zmq.ROUTER, Request, self._on_request
        )
        self._channel.socket.bind(f"ipc://{site.folder / SOCKET_NAME}")
        self._routes: dict[str, bytes] = {}
        self.to_head: Callable[[Upward], None] | None = None

    def hear_head(self, message: Query | JobAnswer) -> None:
        if isinstance(message, Query):
            spawn(self._answer(message))
        elif route := self._routes.pop(message.id, None):
            self._channel.send(message, route)

    def close(self) -> None:
        self._channel.close(flush=True)

    def _on_request(self, route: zmq.Frame, request: Request) -> None:
        if request.verb is Verb.IDENTIFY:
            self._channel.send(JobAnswer(request.id, identity=self._identify()), route.bytes)
        elif self.to_head:
            self._routes[request.id] = route.bytes
            if len(self._routes) > MOST_OPEN_REQUESTS:
                del self._routes[next(iter(self._routes))]
            self.to_head(replace(request, node_id=self._site.node_id))
        else:
            possible = request.verb in (Verb.STATUS, Verb.STOP)
            answer = JobAnswer(
                request.id,
                "looking for the head",
                error="" if possible else "the job has not started",
            )
            self._channel.send(answer, route.bytes)
            if request.verb is Verb.STOP:
                self._stop()

    def _identify(self) -> Identity:
        site, job = self._site, self._site.spec.slurm_job
        command = os.fsencode(" ".join(site.spec.command.arguments or site.spec.command.program))
        names = (job.id, os.environ["SLURM_JOB_ID"]) if job else ()
        return Identity(site.job, names, os.getpid(), command.decode(errors="replace"))

    async def _answer(self, query: Query) -> None:
        attempt, node_id = self._attempt(), self._site.node_id
        answer = await attempt.answer(query, node_id) if attempt else NodeAnswer(query.id, node_id)
        if self.to_head:
            self.to_head(answer)

"""Answers a liveness probe, by TCP or HTTP, for as long as the agent's loop turns."""

import asyncio
import contextlib

from safelaunch_agent.net import ip
from safelaunch_agent.system.tasks import within

REQUEST_TIMEOUT = 1.0
MOST_CALLERS = 16  # any more are answered unheard, so that they hold no descriptors
ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\nok\n"


async def serve(port: int) -> asyncio.Server:
    callers: set[asyncio.StreamWriter] = set()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        callers.add(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if len(callers) <= MOST_CALLERS:
                with contextlib.suppress(TimeoutError):
                    await within(REQUEST_TIMEOUT, reader.read(65536))
            writer.write(ANSWER)
        callers.remove(writer)

    return await asyncio.start_server(answer, sock=ip.listen(port), backlog=MOST_CALLERS)

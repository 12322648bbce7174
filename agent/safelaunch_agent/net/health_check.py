"""Answers a liveness probe, by TCP or HTTP, for as long as the agent's loop turns."""

import asyncio
import contextlib

from safelaunch_agent.net import ip
from safelaunch_agent.system.tasks import within

REQUEST_TIMEOUT = 1.0
ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\nConnection: close\r\n\r\nok\n"


async def serve(port: int) -> asyncio.Server:
    return await asyncio.start_server(_answer, sock=ip.listen(port))


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        with contextlib.suppress(TimeoutError):
            await within(REQUEST_TIMEOUT, reader.read(65536))
        writer.write(ANSWER)

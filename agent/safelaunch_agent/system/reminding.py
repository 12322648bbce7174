"""Keeps a wait outside the state machines from being silent."""

import asyncio
import contextlib
from collections.abc import Iterator

from safelaunch_agent.model.notices import Sayer
from safelaunch_agent.model.reminder import Reminder
from safelaunch_agent.system import clock
from safelaunch_agent.system.tasks import spawn


@contextlib.contextmanager
def reminding(say: Sayer, text: str, usual: float = 0.0) -> Iterator[None]:
    """Says `text` now and then while the block lasts, once it is well past its `usual` length."""

    async def remind() -> None:
        reminder = Reminder(clock.now() + usual)
        while True:
            await asyncio.sleep(clock.LONGEST_STEP / 2)
            if reminder.due(clock.now()):
                say(text)

    task = spawn(remind())
    try:
        yield
    finally:
        task.cancel()

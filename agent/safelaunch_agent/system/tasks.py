"""What the agent needs of asyncio beyond its defaults."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, NoReturn, TypeVar

from safelaunch_agent.model.notices import Reminder, Sayer
from safelaunch_agent.model.timeouts import POLL
from safelaunch_agent.system import clock

T = TypeVar("T")
U = TypeVar("U")

ITEMS_AT_ONCE = 256

_running: set[asyncio.Task[Any]] = set()


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that is not collected while it runs, and whose failure reaches the loop's handler."""

    def finish(task: asyncio.Task[T]) -> None:
        _running.discard(task)
        if not task.cancelled():
            task.result()

    task = asyncio.ensure_future(coroutine)
    _running.add(task)
    task.add_done_callback(finish)
    return task


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Unlike asyncio's own pool, this lets the process exit while the call still blocks."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: None if outcome.done() else setter(value))

    def run() -> None:
        try:
            settle(outcome.set_result, function(*args))
        except Exception as error:
            settle(outcome.set_exception, error)

    while True:
        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:  # the ranks have used up the limit on threads, until they end
            await asyncio.sleep(POLL)
        else:
            return await outcome


async def with_pauses(items: Iterable[T]) -> AsyncIterator[T]:
    """For long work on the loop. In a thread it would make each socket call wait for the GIL."""
    for count, item in enumerate(items, 1):
        yield item
        if count % ITEMS_AT_ONCE == 0:
            await asyncio.sleep(0)


class InOrder:
    """Blocking calls that the loop does not wait for, one after another."""

    def __init__(self) -> None:
        self._last: asyncio.Task[None] | None = None

    def add(self, function: Callable[[], None]) -> None:
        async def run(earlier: asyncio.Task[None] | None) -> None:
            if earlier:
                await earlier
            await in_thread(function)

        self._last = spawn(run(self._last))

    async def finish(self, seconds: float) -> bool:
        """Whether all were done in that time."""
        return not self._last or bool((await asyncio.wait([self._last], timeout=seconds))[0])


async def first_of(one: Awaitable[T], other: Awaitable[U]) -> T | U:
    """The result of whichever ends first, or of `one` in a tie. The loser is cancelled."""
    rivals: list[asyncio.Future[Any]] = [asyncio.ensure_future(one), asyncio.ensure_future(other)]
    try:
        await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
        result: T | U = next(rival for rival in rivals if rival.done()).result()
        return result
    finally:
        for rival in rivals:
            if not rival.cancel() and not rival.cancelled():
                rival.exception()  # or asyncio would report that nobody looked at it


async def wait_at_most(event: asyncio.Event, seconds: float) -> bool:
    await first_of(event.wait(), asyncio.sleep(seconds))
    return event.is_set()


async def within(seconds: float, work: Awaitable[T]) -> T:
    """`asyncio.wait_for` was rejected: before Python 3.12 it can swallow a cancellation."""

    async def expire() -> NoReturn:
        await asyncio.sleep(seconds)
        raise TimeoutError(f"no answer in {seconds:g} s")

    return await first_of(work, expire())


async def end_on_any_error(work: Callable[[], Awaitable[T]]) -> T:
    """asyncio would only log a bug in a task or a callback, and leave the job hanging."""
    loop = asyncio.get_running_loop()
    crash: asyncio.Future[T] = loop.create_future()

    def on_exception(_: object, context: dict[str, Any]) -> None:
        if "exception" in context and not crash.done():
            crash.set_exception(context["exception"])

    loop.set_exception_handler(on_exception)
    return await first_of(work(), crash)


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

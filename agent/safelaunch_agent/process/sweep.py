"""Clears a node of the ranks' descendants, once the ranks themselves are gone."""

from collections.abc import Callable, Iterable

from safelaunch_agent.diagnosis.ranks.orphans import OrphanPatience, Orphans
from safelaunch_agent.diagnosis.ranks.wakers import Waker
from safelaunch_agent.model.instructions import Sweep
from safelaunch_agent.model.notices import Reminder, Sayer, warning
from safelaunch_agent.model.timeouts import IDLE_POLL, POLL
from safelaunch_agent.model.wording import some_of
from safelaunch_agent.probes import process_tree
from safelaunch_agent.probes.orphan_watch import OrphanWatch
from safelaunch_agent.process import descendants
from safelaunch_agent.process.guard import Guard
from safelaunch_agent.system import clock
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import in_thread, wait_at_most

LONGEST_COMMAND = 60


async def sweep(
    guard: Guard,
    how: Sweep,
    exit_timeout: float,
    output_is_held_up: Callable[[], bool],
    say: Sayer,
) -> None:
    if guard.keeps_descendants or await wait_at_most(guard.childless, POLL):
        return
    if how.spare_workers:
        await _let_workers_finish(guard, exit_timeout, output_is_held_up, say)
    sweeper = descendants.Sweeper(clock.now(), how.kill_now)
    while not guard.childless.is_set():
        left = await in_thread(guard.descendants)
        if not left and not guard.alive:
            return
        if await in_thread(sweeper.step, left, clock.now()):
            named = _describe((each.pid, process_tree.command_of(each)) for each in left)
            say(warning(f"on {HOST}, SIGKILL did not end {named}"))
            return
        await wait_at_most(guard.childless, POLL)


async def _let_workers_finish(
    guard: Guard,
    exit_timeout: float,
    output_is_held_up: Callable[[], bool],
    say: Sayer,
) -> None:
    watch = OrphanWatch(guard.descendants)
    patience = OrphanPatience(exit_timeout, clock.now())
    reminder = Reminder(clock.now())
    while (orphans := await in_thread(watch.look)).programs:
        commands = {each.pid: each.command for each in orphans.programs}
        if not patience.lasts(orphans, output_is_held_up(), clock.now()):
            _announce_end(orphans, commands, exit_timeout, say)
            return
        if reminder.due(clock.now()):
            say(f"waiting for work left running on {HOST}: {_describe(commands.items())}")
        next_look = clock.now() + (POLL if patience.seems_futile else IDLE_POLL)
        while clock.now() < next_look:
            if await wait_at_most(guard.childless, POLL):
                return
            await in_thread(watch.glance)


def _announce_end(
    orphans: Orphans, commands: dict[int, str], exit_timeout: float, say: Sayer
) -> None:
    waiting = {each.pid for each in orphans.waiters if each.waker is Waker.OUTSIDE}
    polling = orphans.polling(exit_timeout) - waiting
    if idle := _describe(each for each in commands.items() if each[0] not in waiting | polling):
        say(f"ending what the ranks left idle on {HOST}: {idle}; --keep-descendants would leave it")
    if cut := _describe(each for each in commands.items() if each[0] in polling):
        say(
            warning(
                f"ending {cut} on {HOST}, which still slept or polled; "
                "if it has work left, wait for it in the script"
            )
        )
    if cut := _describe(each for each in commands.items() if each[0] in waiting):
        say(
            warning(
                f"ending {cut} on {HOST}, which still waited for something outside the job; "
                "raise --exit-timeout, or wait for it in the script"
            )
        )


def _describe(commands: Iterable[tuple[int, str]]) -> str:
    return some_of(f"{pid} {command[:LONGEST_COMMAND]!r}" for pid, command in commands)

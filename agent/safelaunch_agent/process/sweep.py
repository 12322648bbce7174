"""Clears a node of the ranks' descendants, once the ranks themselves are gone."""

from collections.abc import Callable

from safelaunch_agent.diagnosis.ranks.orphans import SHORTEST_PAUSE, OrphanPatience
from safelaunch_agent.diagnosis.ranks.work import Usage, did_work
from safelaunch_agent.model.instructions import Sweep
from safelaunch_agent.model.reminder import Reminder
from safelaunch_agent.model.wording import some_of
from safelaunch_agent.probes import process_tree, sleeps, usage
from safelaunch_agent.process import descendants
from safelaunch_agent.process.guard import Guard
from safelaunch_agent.system import clock
from safelaunch_agent.system.linux import HOST
from safelaunch_agent.system.tasks import in_thread, wait_at_most

POLL = 0.05
WORK_SAMPLE = 1.0
LONGEST_COMMAND = 60


async def sweep(guard: Guard, how: Sweep, exit_timeout: float, say: Callable[[str], None]) -> None:
    if guard.keeps_descendants or await wait_at_most(guard.childless, POLL):
        return
    if how.spare_workers:
        await _let_workers_finish(guard, exit_timeout, say)
    sweeper = descendants.Sweeper(clock.now(), how.kill_now)
    while not guard.childless.is_set():
        left = await in_thread(guard.descendants)
        if not left and not guard.alive:
            return
        if await in_thread(sweeper.step, left, clock.now()):
            say(f"warning: on {HOST}, SIGKILL did not end {_describe(left)}")
            return
        await wait_at_most(guard.childless, POLL)


async def _let_workers_finish(
    guard: Guard, exit_timeout: float, say: Callable[[str], None]
) -> None:
    """They are judged together, since the idle one may be the far end of the busy one's pipe."""

    def look() -> tuple[list[process_tree.Process], Usage]:
        orphans = [each for each in guard.descendants() if not process_tree.is_cleaner(each)]
        return orphans, usage.measure(orphans)

    patience = OrphanPatience(exit_timeout, clock.now())
    reminder = Reminder(clock.now())
    orphans, before = await in_thread(look)
    while orphans:
        dormant = await _stay_dormant(guard, orphans, before)
        if not dormant and await wait_at_most(guard.childless, WORK_SAMPLE):
            return
        orphans, after = await in_thread(look)
        if orphans and (dormant or not patience.lasts(did_work(before, after), clock.now())):
            say(
                f"ending what the ranks left idle on {HOST}: {_describe(orphans)}; "
                "--keep-descendants would leave it"
            )
            return
        if reminder.due(clock.now()):
            say(f"waiting for work left running on {HOST}: {_describe(orphans)}")
        before = after


async def _stay_dormant(guard: Guard, orphans: list[process_tree.Process], before: Usage) -> bool:
    """Whether waiting would show nothing more. A second look tells a wait from a passing one."""
    if before.tcp_bytes:  # an answer may come at any time
        return False
    first = await in_thread(sleeps.run_counts, orphans, SHORTEST_PAUSE)
    if first is None or await wait_at_most(guard.childless, POLL):
        return False
    return first == await in_thread(sleeps.run_counts, orphans, SHORTEST_PAUSE)


def _describe(processes: list[process_tree.Process]) -> str:
    return some_of(
        f"{each.pid} {process_tree.command_of(each)[:LONGEST_COMMAND]!r}" for each in processes
    )

"""Clears a node of the ranks' descendants, once the ranks themselves are gone."""

import contextlib
import time

import psutil

from safelaunch_agent.diagnosis.holders import Wait
from safelaunch_agent.diagnosis.orphans import SHORTEST_PAUSE, OrphanPatience
from safelaunch_agent.diagnosis.work import did_work
from safelaunch_agent.protocol.instructions import Sweep
from safelaunch_agent.protocol.reminder import Reminder
from safelaunch_agent.protocol.wording import some_of
from safelaunch_agent.runtime import descendants, procfs, usage
from safelaunch_agent.runtime.guard import Guard
from safelaunch_agent.runtime.site import Site
from safelaunch_agent.runtime.tasks import in_thread, wait_at_most

POLL = 0.05
WORK_SAMPLE = 1.0
LONGEST_COMMAND = 60


async def sweep(site: Site, guard: Guard, how: Sweep) -> None:
    if site.spec.keep_descendants or await wait_at_most(guard.childless, POLL):
        return
    if how.spare_workers:
        await _let_workers_finish(site, guard)
    sweeper = descendants.Sweeper(site.clock(), how.kill_now)
    while not guard.childless.is_set():
        left = await in_thread(guard.descendants)
        if not left and not guard.alive:
            return
        if await in_thread(sweeper.step, left, site.clock()):
            site.console.say(f"warning: on {site.host}, SIGKILL did not end {_describe(left)}")
            return
        await wait_at_most(guard.childless, POLL)


async def _let_workers_finish(site: Site, guard: Guard) -> None:
    """They are judged together, since the idle one may be the far end of the busy one's pipe."""

    def look() -> tuple[list[descendants.Process], usage.Usage]:
        orphans = [each for each in guard.descendants() if not descendants.is_cleaner(each)]
        return orphans, usage.measure(orphans)

    patience = OrphanPatience(site.spec.timeouts.exit, site.clock())
    reminder = Reminder(site.clock())
    orphans, before = await in_thread(look)
    while orphans:
        dormant = await _stay_dormant(guard, orphans, before)
        if not dormant and await wait_at_most(guard.childless, WORK_SAMPLE):
            return
        orphans, after = await in_thread(look)
        if orphans and (dormant or not patience.lasts(did_work(before, after), site.clock())):
            site.console.say(
                f"ending what the ranks left idle on {site.host}: {_describe(orphans)}; "
                "--keep-descendants would leave it"
            )
            return
        if reminder.due(site.clock()):
            site.console.say(f"waiting for work left running on {site.host}: {_describe(orphans)}")
        before = after


async def _stay_dormant(
    guard: Guard, orphans: list[descendants.Process], before: usage.Usage
) -> bool:
    """Whether waiting would show nothing more. A second look tells a wait from a passing one."""
    if before.tcp_bytes:  # an answer may come at any time
        return False
    first = await in_thread(_look_at_sleepers, orphans)
    if first is None or await wait_at_most(guard.childless, POLL):
        return False
    return first == await in_thread(_look_at_sleepers, orphans)


def _look_at_sleepers(orphans: list[descendants.Process]) -> list[str] | None:
    """How often each thread has run, if all are blocked for longer than we would wait."""
    runs = []
    for process in orphans:
        for thread in procfs.numbered_entries(process.pid, "task"):
            timed = procfs.wait_of(process.pid, thread, ()) is Wait.TIMED
            if timed and _sleep_left(process, thread) <= SHORTEST_PAUSE:
                return None
            runs.append(procfs.read(process.pid, "task", thread, "schedstat"))
    return runs


def _sleep_left(process: descendants.Process, thread: int) -> float:
    """At the least: a sleep's length may have counted from the process's start."""
    with contextlib.suppress(psutil.Error, OSError):
        if sleep := procfs.sleep_of(process.pid, thread):
            clock, seconds = sleep
            age = time.time() - process.create_time()
            return seconds - (age if clock is None else time.clock_gettime(clock))
    return 0.0


def _describe(processes: list[descendants.Process]) -> str:
    return some_of(
        f"{each.pid} {descendants.command_of(each)[:LONGEST_COMMAND]!r}" for each in processes
    )

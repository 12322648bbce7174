"""Looks at a rank whose script has ended, to see what keeps its process alive."""

from dataclasses import replace

from safelaunch_agent.diagnosis.ranks.bystanders import Monitors
from safelaunch_agent.diagnosis.ranks.holders import Holders
from safelaunch_agent.diagnosis.ranks.work import Usage, did_work
from safelaunch_agent.model.outlook import Hold, Outlook
from safelaunch_agent.model.rank_messages import MOST_THREADS, Evidence, ThreadView
from safelaunch_agent.model.stacks import Frame, ThreadStack
from safelaunch_agent.probes import process_tree, procfs, sleeps, stack_dumps, usage

GPU_DEVICES = ("/dev/nvidia", "/dev/kfd")


class LingerWatch:
    def __init__(self, process: process_tree.Process, stack_file: str) -> None:
        self._process = process
        self._stack_file = stack_file
        self._usage: Usage | None = None
        self._holders = Holders(process.pid)
        self._monitors = Monitors()
        self.evidence = Evidence()

    def look(self, own_threads: tuple[int, ...]) -> Outlook:
        """It may block on `/proc`."""
        pid, views = self._process.pid, self.evidence.threads
        children = self._children()
        waiters = sleeps.look([self._process, *children])
        if not views:  # it finalises, or holds the GIL, so no other of its threads can go on
            views = (ThreadView(pid, ThreadStack("MainThread", ()), holds_exit=True),)
            waiters = [each for each in waiters if each.pid != pid or each.id == pid]
        self._holders = holders = Holders(
            pid,
            views,
            [each for each in waiters if each.id not in own_threads],
            [process_tree.program_of(each.pid) for each in children],
            self._drivers_name() if len(views) < MOST_THREADS else None,
            self._holders.dumped,
        )
        for each in holders.children:
            self._monitors.note(each)
        ignored = {*own_threads, *holders.bystanders, *self._monitors.among(holders.children)}
        workers = [self._process, *(each for each in children if each.pid not in ignored)]
        before, self._usage = self._usage, usage.measure(workers, ignored)
        if before is None or did_work(before, self._usage):
            return Outlook(Hold.WORKING)
        return holders.outlook

    def describe(self) -> str:
        """Fills in the stacks that the rank's heartbeat thread could not give."""
        holders, pid = self._holders, self._process.pid
        command = process_tree.program_of(pid).command  # only a fork shares the rank's handler
        silent = [each.pid for each in holders.awaited_children if each.command == command]
        silent += [pid for view in holders.views if view.id == pid and not view.stack.frames]
        self._holders = replace(holders, dumped={each: self._dump(each) for each in silent})
        return self._holders.describe() or f"  process {pid}"

    def _children(self) -> list[process_tree.Process]:
        """One whose parent has gone is still in the rank's group, and may share its pipes."""
        pid = self._process.pid
        found = dict.fromkeys([*process_tree.below(pid), *process_tree.in_group(pid)])
        others = (each for each in found if each.pid != pid and process_tree.is_alive(each))
        return [each for each in others if not process_tree.is_cleaner(each)]

    def _drivers_name(self) -> str | None:
        pid = self._process.pid
        files = (procfs.target_of(pid, each) for each in procfs.numbered_entries(pid, "fd"))
        has_gpu = any(each.startswith(GPU_DEVICES) for each in files)
        return procfs.read(pid, "comm").strip() if has_gpu else None

    def _dump(self, pid: int) -> tuple[Frame, ...]:
        threads = stack_dumps.by_signal(pid, pid, self._stack_file)
        return threads[0].frames if threads else ()

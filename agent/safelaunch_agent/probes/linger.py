"""Looks at a rank whose script has ended, to see what keeps its process alive."""

import signal
from dataclasses import replace

from msgspec import structs

from safelaunch_agent.diagnosis.ranks.bystanders import Monitors
from safelaunch_agent.diagnosis.ranks.holders import Holders
from safelaunch_agent.diagnosis.ranks.work import Usage, did_work
from safelaunch_agent.model.outlook import Hold, Outlook
from safelaunch_agent.model.rank_messages import MOST_THREADS, Evidence, ThreadView
from safelaunch_agent.model.stacks import Frame, ThreadStack
from safelaunch_agent.probes import far_ends, process_tree, procfs, sleeps, stack_dumps, usage

GPU_DEVICES = ("/dev/nvidia", "/dev/kfd")
# Python itself catches SIGINT, and we catch those of a crash and some real-time ones.
SCRIPTS_SIGNALS = set(range(1, 32)) - {
    signal.Signals[f"SIG{name}"] for name in ("INT", "ILL", "ABRT", "BUS", "FPE", "SEGV")
}


class LingerWatch:
    def __init__(self, process: process_tree.Process, stack_file: str) -> None:
        self._process = process
        self._stack_file = stack_file
        self._usage: Usage | None = None
        self._holders = Holders(process.pid)
        self._monitors = Monitors()
        self._seen = Outlook()
        self.evidence = Evidence()

    def look(self, own_threads: tuple[int, ...]) -> Outlook:
        """It may block on `/proc`."""
        pid, views = self._process.pid, self.evidence.threads
        children = self._children()
        waiters = sleeps.look([self._process, *children])
        if not views:  # it finalises, or holds the GIL, so no other of its threads can go on
            views = (ThreadView(pid, ThreadStack("MainThread", ()), holds_exit=True),)
            waiters = [each for each in waiters if each.pid != pid or each.id == pid]
        programs = [process_tree.program_of(each.pid) for each in children]
        for program in programs:
            self._monitors.note(program)
        self._holders = holders = Holders(
            pid,
            views,
            [each for each in waiters if each.id not in own_threads],
            programs,
            self._drivers_name() if len(views) < MOST_THREADS else None,
            self._holders.dumped,
            handles_signals=any(procfs.catches(pid, each) for each in SCRIPTS_SIGNALS),
            monitors=self._monitors.among(programs),
            managers=self.evidence.managers,
            open_files=self._open_files(children),
        )
        ignored = {*own_threads, *holders.bystanders, *holders.monitors}
        workers = [self._process, *(each for each in children if each.pid not in ignored)]
        before, self._usage = self._usage, usage.measure(workers, ignored)
        if before is None or did_work(before, self._usage):
            seen = Outlook(Hold.WORKING)
        else:
            seen = holders.outlook
        # A look takes time, and may miss a thread that hands over to another. A second one tells.
        last, self._seen = self._seen, seen
        if seen.hold is Hold.BLOCKED and last.hold is not Hold.BLOCKED:
            return structs.replace(last, inert=seen.inert)
        return seen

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

    def _open_files(self, children: list[process_tree.Process]) -> dict[int, str]:
        """Not those that the rank has open too, since every fork inherits its log."""
        shared = far_ends.files_written_by(self._process.pid)
        own = {each.pid: far_ends.files_written_by(each.pid) - shared for each in children}
        return {pid: min(files) for pid, files in own.items() if files}

    def _drivers_name(self) -> str | None:
        pid = self._process.pid
        files = (procfs.target_of(pid, each) for each in procfs.numbered_entries(pid, "fd"))
        has_gpu = any(each.startswith(GPU_DEVICES) for each in files)
        return procfs.read(pid, "comm").strip() if has_gpu else None

    def _dump(self, pid: int) -> tuple[Frame, ...]:
        threads = stack_dumps.by_signal(pid, pid, self._stack_file)
        return threads[0].frames if threads else ()

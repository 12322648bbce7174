"""Looks at a rank whose script has ended, to see what keeps its process alive."""

from dataclasses import replace

from msgspec import structs

from safelaunch_agent.diagnosis.ranks.holders import ChildProcess, Holders, HoldingThread, Sleep
from safelaunch_agent.diagnosis.ranks.work import Usage, did_work
from safelaunch_agent.model.messages import Hold
from safelaunch_agent.model.rank_messages import Evidence, ThreadView
from safelaunch_agent.model.stacks import Frame, ThreadStack
from safelaunch_agent.probes import process_tree, procfs, sleeps, stack_dumps, usage

LONGEST_COMMAND = 100


class LingerWatch:
    def __init__(self, process: process_tree.Process, stack_file: str) -> None:
        self._process = process
        self._stack_file = stack_file
        self._usage: Usage | None = None
        self._holders = Holders((), ())
        self.evidence = Evidence()

    def look(self, own_threads: tuple[int, ...]) -> tuple[Hold, bool]:
        """What holds the rank, and whether it is inert. It may block on `/proc`."""
        pid, evidence = self._process.pid, self.evidence
        children = [each for each in process_tree.below(pid) if not process_tree.is_cleaner(each)]
        before = self._usage
        self._usage = usage.measure([self._process, *children], own_threads)
        tcp_inodes = dict(self._usage.tcp_bytes)

        def view_child(child: process_tree.Process) -> ChildProcess:
            threads = procfs.numbered_entries(child.pid, "task")
            waits = [sleeps.kind_of(child.pid, thread, tcp_inodes) for thread in threads]
            wait = Sleep.TIMED if Sleep.TIMED in waits or not waits else waits[0]
            return ChildProcess(child.pid, process_tree.command_of(child)[:LONGEST_COMMAND], wait)

        # The rank shows no threads while it finalises, and then only the main one counts.
        views = evidence.threads or [
            ThreadView(pid, ThreadStack("MainThread", ()), holds_exit=True)
        ]
        threads = [HoldingThread(view, sleeps.kind_of(pid, view.id, tcp_inodes)) for view in views]
        self._holders = Holders(threads, [view_child(child) for child in children])
        if before is None or did_work(before, self._usage):
            return Hold.WORKING, False
        return self._holders.hold, self._holders.inert

    def describe(self) -> str:
        """Fills in the stacks that the rank's heartbeat thread could not give."""
        holders, pid = self._holders, self._process.pid
        threads = [
            each if each.view.stack.frames else self._with_dumped_stack(each)
            for each in holders.threads
        ]
        command = process_tree.command_of(self._process)[:LONGEST_COMMAND]
        children = [
            replace(child, frames=self._dump(child.pid)) if child.command == command else child
            for child in holders.holding_children  # only a fork shares the rank's handler
        ]
        return Holders(threads, children).describe() or f"  process {pid}"

    def _with_dumped_stack(self, thread: HoldingThread) -> HoldingThread:
        if thread.view.id != self._process.pid:
            return thread
        frames = self._dump(self._process.pid)
        stack = ThreadStack("MainThread", frames)
        return replace(thread, view=structs.replace(thread.view, stack=stack))

    def _dump(self, pid: int) -> tuple[Frame, ...]:
        threads = stack_dumps.by_signal(pid, pid, self._stack_file)
        return threads[0].frames if threads else ()

"""Looks at a rank whose script has ended, to see what keeps its process alive."""

import signal
import time
from dataclasses import replace

import psutil
from msgspec import structs

from safelaunch_agent.diagnosis.holders import Child, Holders, Thread, Wait
from safelaunch_agent.diagnosis.work import Usage, did_work
from safelaunch_agent.protocol.messages import Hold
from safelaunch_agent.protocol.rank_messages import STACK_SIGNAL_OFFSET, Evidence, ThreadView
from safelaunch_agent.runtime import descendants, procfs, usage

STACK_SIGNAL = signal.SIGRTMIN + STACK_SIGNAL_OFFSET
DUMP_POLLS, DUMP_POLL = 10, 0.02
LONGEST_COMMAND = 100


class LingerWatch:
    def __init__(self, process: descendants.Process, stack_file: str) -> None:
        self._process = process
        self._stack_file = stack_file
        self._usage: Usage | None = None
        self._holders = Holders((), ())
        self.evidence = Evidence()

    def look(self) -> tuple[Hold, bool]:
        """What holds the rank, and whether it is inert. It may block on `/proc`."""
        pid, evidence = self._process.pid, self.evidence
        children = [each for each in descendants.below(pid) if not descendants.is_cleaner(each)]
        before = self._usage
        self._usage = usage.measure([self._process, *children], evidence.own_threads)
        tcp_inodes = dict(self._usage.tcp_bytes)

        def view_child(child: descendants.Process) -> Child:
            threads = procfs.numbered_entries(child.pid, "task")
            waits = [procfs.wait_of(child.pid, thread, tcp_inodes) for thread in threads]
            wait = Wait.TIMED if Wait.TIMED in waits or not waits else waits[0]
            return Child(child.pid, descendants.command_of(child)[:LONGEST_COMMAND], wait)

        # The rank shows no threads while it finalises, and then only the main one counts.
        views = evidence.threads or [ThreadView(pid, "MainThread", True, False, False, "")]
        threads = [Thread(view, procfs.wait_of(pid, view.id, tcp_inodes)) for view in views]
        self._holders = Holders(threads, [view_child(child) for child in children])
        if before is None or did_work(before, self._usage):
            return Hold.WORKING, False
        return self._holders.hold, self._holders.inert

    def describe(self) -> str:
        """Fills in the stacks that the rank's heartbeat thread could not give."""
        holders, pid = self._holders, self._process.pid
        threads = [
            each if each.view.stack else self._with_dumped_stack(each) for each in holders.threads
        ]
        command = descendants.command_of(self._process)[:LONGEST_COMMAND]
        children = [
            replace(child, stack=self._dump(child.pid)) if child.command == command else child
            for child in holders.holding_children  # only a fork shares the rank's handler
        ]
        return Holders(threads, children).describe() or f"  process {pid}"

    def _with_dumped_stack(self, thread: Thread) -> Thread:
        if thread.view.id != self._process.pid:
            return thread
        stack = self._dump(self._process.pid) or "no Python frames: the interpreter is finalising"
        return replace(thread, view=structs.replace(thread.view, stack=stack))

    def _dump(self, pid: int) -> str:
        if not procfs.catches(pid, STACK_SIGNAL):  # it would be killed
            return ""
        try:
            with open(self._stack_file, errors="replace") as file:
                file.read()
                descendants.send_signal([descendants.Process(pid)], STACK_SIGNAL)
                text = ""
                for _ in range(DUMP_POLLS):  # faulthandler marks no end, so read until it rests
                    time.sleep(DUMP_POLL)
                    more = file.read()
                    if text and not more:
                        break
                    text += more
                return text
        except (OSError, psutil.Error):
            return ""

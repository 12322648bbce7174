"""Looks at what the ranks have left running, to see whether it works and who could wake it."""

from collections.abc import Callable

from safelaunch_agent.diagnosis.ranks.bystanders import Monitors
from safelaunch_agent.diagnosis.ranks.orphans import Orphans
from safelaunch_agent.diagnosis.ranks.work import Usage, did_work
from safelaunch_agent.probes import process_tree, procfs, sleeps, usage


class OrphanWatch:
    """Its methods may block on `/proc`."""

    def __init__(self, find: Callable[[], list[process_tree.Process]]) -> None:
        self._find = find
        self._monitors = Monitors()
        self._pids: list[int] = []
        self._usage: Usage | None = None

    def look(self) -> Orphans:
        processes = [each for each in self._find() if not process_tree.is_cleaner(each)]
        self._pids = [each.pid for each in processes]
        programs = list(map(process_tree.program_of, self._pids))
        monitors = self._monitors.among(programs)
        before = self._usage
        self._usage = usage.measure(each for each in processes if each.pid not in monitors)
        working = before is not None and did_work(before, self._usage)
        return Orphans(programs, sleeps.look(processes), working, frozenset(monitors))

    def glance(self) -> None:
        """Costs little, and catches the monitors that come and go between two looks."""
        for pid in self._pids:
            for child in procfs.read(pid, "task", pid, "children").split():
                self._monitors.note(process_tree.program_of(int(child)))

"""Works out what keeps a finished rank alive, and who could still wake that."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from safelaunch_agent.diagnosis.ranks.bystanders import (
    Program,
    libraries_awaited,
    library_of_process,
    library_of_thread,
)
from safelaunch_agent.diagnosis.ranks.wakers import DOING, Waiter, Waker, liveliest, longest_sleep
from safelaunch_agent.diagnosis.ranks.work import HOUSEKEEPING_THREADS
from safelaunch_agent.model.outlook import Hold, Outlook
from safelaunch_agent.model.rank_messages import ThreadView
from safelaunch_agent.model.stacks import Frame, describe_frames, users_frames
from safelaunch_agent.model.wording import duration

LONGEST_COMMAND = 100
SLEEP_WORTH_SAYING = 5.0
NATIVE_HOUSEKEEPING = (*HOUSEKEEPING_THREADS, "pt_gloo", "cuda", "jemalloc")


@dataclass(frozen=True)
class Holders:
    pid: int
    views: Sequence[ThreadView] = ()  # the rank's Python threads
    waiters: Sequence[Waiter] = ()  # all its threads but ours, and those of its children
    children: Sequence[Program] = ()
    drivers_name: str | None = None  # a GPU's driver gives some threads no name of their own
    dumped: Mapping[int, tuple[Frame, ...]] = field(default_factory=dict)  # by pid
    handles_signals: bool = False  # with handlers of the script's
    monitors: Collection[int] = ()
    managers: Collection[int] = ()  # multiprocessing's, which only the rank's own family can call
    open_files: Mapping[int, str] = field(default_factory=dict)  # a child's own, for writing

    @property
    def outlook(self) -> Outlook:
        """For a rank that does no work just now."""
        first = liveliest(each for each in self._concerned if each.may_run_again)
        first = first or next(self._writers, None)
        if first is None:
            return Outlook(Hold.BLOCKED, inert=self._inert)
        held = (each for each in self._holding if each is not first)
        return Outlook(
            Hold.WAKEABLE,
            asleep_for=longest_sleep(self._concerned),
            waiter=self._in_one_line(first),
            frames=users_frames(self._frames(first)),
            details=tuple(f"the exit was held by {self._in_one_line(each)}" for each in held),
        )

    @cached_property
    def bystanders(self) -> set[int]:
        """The threads and children of libraries in which nobody else waits."""
        libraries = {each.pid: library_of_process(each) for each in self.children}
        awaited: set[str] = set()
        for view in self.views:
            library = library_of_thread(view.stack.frames)
            if library and not view.holds_exit:
                libraries[view.id] = library
            else:
                awaited |= libraries_awaited(view.stack.frames)
        return {each for each, library in libraries.items() if library and library not in awaited}

    @property
    def awaited_children(self) -> list[Program]:
        is_awaited = any(each.waker is Waker.PROCESS for each in self._holding)
        return [each for each in self.children if is_awaited and each.pid not in self.bystanders]

    def describe(self) -> str:
        others = [each for each in self._concerned if each not in self._holding]
        shown = [*self._holding, *(each for each in others if each.may_run_again)]
        awaited = {each.pid for each in self.awaited_children}
        shown += [each for each in others if each.id in awaited]
        lines = []
        for each in _one_for_each_child(shown, self.pid):
            lines += [f"  {self._name(each)}, {self._doing(each)}"]
            native = ["    in native code"] if each.pid == self.pid else []
            lines += describe_frames(self._frames(each), " " * 4) or native
        return "\n".join(lines)

    @cached_property
    def _views(self) -> dict[int, ThreadView]:
        return {view.id: view for view in self.views}

    @cached_property
    def _likenesses(self) -> dict[int, ThreadView]:
        """For words alone. The views are a look old, and a thread may since have had an heir."""
        alive = {each.id for each in self._threads}
        gone = [view for view in self.views if view.id not in alive]
        newest = sorted(alive - self._views.keys(), reverse=True)
        return self._views | dict(zip(newest, reversed(gone), strict=False))

    @property
    def _writers(self) -> Iterator[Waiter]:
        """A child will not run again to write out its buffers, and we cannot do it for it."""
        pids = {each.pid for each in self.awaited_children} & self.open_files.keys()
        return (each for each in self._concerned if each.pid in pids)

    @cached_property
    def _threads(self) -> list[Waiter]:
        own = (each for each in self.waiters if each.pid == self.pid)
        return [_as_python_knows(each, self._views.get(each.id)) for each in own]

    @cached_property
    def _holding(self) -> list[Waiter]:
        holders = {view.id for view in self.views if view.holds_exit}
        return [each for each in self._threads if each.id in holders]

    @cached_property
    def _concerned(self) -> list[Waiter]:
        """Those that hold the exit, and all that could wake one of them, however indirectly."""
        holders = [view for view in self.views if view.holds_exit]
        if all(view.in_destroy for view in holders):
            return self._holding
        ignored = {self.drivers_name} if all(view.in_python_lock for view in holders) else set()
        threads = [
            each
            for each in self._threads
            if each.id not in self.bystanders
            if each.id in self._views
            or not (each.name in ignored or each.name.startswith(NATIVE_HOUSEKEEPING))
        ]
        children = {each.pid for each in self.children} - self.bystanders
        if all(each.waker is Waker.THREAD for each in threads):  # only a signal can reach those
            children = children.difference(self.monitors) if self.handles_signals else set()
        return threads + [self._as_served(each) for each in self.waiters if each.pid in children]

    def _as_served(self, waiter: Waiter) -> Waiter:
        """A manager listens, and looks each second whether to stop. Other threads do its work."""
        if waiter.pid in self.managers and (
            waiter.id == waiter.pid or waiter.waker is Waker.CLIENT
        ):
            return Waiter(waiter.pid, waiter.id, Waker.PROCESS)
        return waiter

    @property
    def _inert(self) -> bool:
        """It needs no knowledge of libraries, and so it can serve as a proof."""
        pythons = (each for each in self._threads if each.id in self._views)
        in_locks = all(view.in_python_lock for view in self.views)
        return in_locks and not self.children and all(e.waker is Waker.THREAD for e in pythons)

    def _name(self, waiter: Waiter) -> str:
        if child := next((each for each in self.children if each.pid == waiter.pid), None):
            return f"child {child.pid} ({child.command[:LONGEST_COMMAND]})"
        view = self._likenesses.get(waiter.id)
        return f"thread {view.stack.name if view else waiter.name!r}"

    def _doing(self, waiter: Waiter) -> str:
        if (view := self._views.get(waiter.id)) and view.in_destroy:
            return "in destroy_process_group()"
        is_long = waiter.latest >= SLEEP_WORTH_SAYING
        doing = DOING[waiter.waker] + f" for up to {duration(waiter.latest)}" * is_long
        file = self.open_files.get(waiter.pid)
        return f"{doing}, with {file} open for writing" if file else doing

    def _frames(self, waiter: Waiter) -> tuple[Frame, ...]:
        view, is_child = self._likenesses.get(waiter.id), waiter.pid != self.pid
        return (view.stack.frames if view else ()) or self.dumped.get(
            waiter.pid if is_child else waiter.id, ()
        )

    def _in_one_line(self, waiter: Waiter) -> str:
        place = "".join(f" at {frame}" for frame in users_frames(self._frames(waiter))[-1:])
        return f"{self._name(waiter)}{place}, {self._doing(waiter)}"


def _one_for_each_child(waiters: Sequence[Waiter], rank: int) -> list[Waiter]:
    firsts: dict[int, Waiter] = {}
    for each in waiters:
        firsts.setdefault(each.id if each.pid == rank else each.pid, each)
    return list(firsts.values())


def _as_python_knows(waiter: Waiter, view: ThreadView | None) -> Waiter:
    """Some waits are not what their system call suggests."""
    if view is None:
        return waiter
    if view.in_destroy:  # it polls, but only for what the script has left pending
        return Waiter(waiter.pid, waiter.id, Waker.THREAD)
    if any(frame.file.endswith("/distributed_c10d.py") for frame in view.stack.frames[-1:]):
        return Waiter(waiter.pid, waiter.id, Waker.OUTSIDE)
    if view.alarm:
        waker = max(waiter.waker, Waker.TIMER)
        return replace(waiter, waker=waker, latest=max(waiter.latest, view.alarm))
    return waiter

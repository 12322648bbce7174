"""Listens to an import, for all that it takes from outside its process.

Audit events tell of files, programs and sockets. The clock and the like raise none, so the user's
own modules also run under a profile function. Stand-ins for them were rejected: modules would keep
those, and `torch.compile` knows `time.time` by its identity.
"""

import contextlib
import functools
import inspect
import os
import stat
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from safelaunch_agent.process.preload import authors, chance, deeds
from safelaunch_agent.process.preload.chance import Chance
from safelaunch_agent.process.preload.variables import Variables

CLOCKS = [
    *("time", "monotonic", "perf_counter", "clock_gettime", "localtime", "gmtime", "strftime"),
    *("time_ns", "monotonic_ns", "perf_counter_ns", "clock_gettime_ns", "ctime", "asctime"),
    *("datetime.now", "datetime.utcnow", "datetime.today", "date.today"),
]
# Built-in functions, by their qualified names. `logging` calls these for each record, so they
# count only where the user's code calls them itself.
OWN_CALLS = dict.fromkeys(CLOCKS, "reads the clock") | {"getpid": "reads its process id"}
ENTROPY = ("urandom", "getrandom", "Generator.seed")
SEEDINGS = ("Generator.manual_seed",)
NAMES = {each.rpartition(".")[2] for each in (*OWN_CALLS, *ENTROPY, *SEEDINGS)}

STARTS = ("subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.posix_spawn")
CONNECTS = ("socket.connect", "socket.bind", "socket.sendto")
NO_FILES = ("/proc/", "/sys/", "/dev/")


class Inputs:
    def __init__(self, objections: authors.Objections, temporary: list[str]) -> None:
        """It adds to `temporary` each path that `tempfile` makes."""
        self._objections = objections
        self._temporary = temporary
        self.chance = Chance(objections)
        self.files = Files()
        self.variables = Variables(objections)
        self.has_read_arguments = False
        self._own_files: list[str] = []
        self._own_function: str | None = None  # the first that has run, as a metaclass may
        self._is_listening = False

    def own_deeds(self) -> Iterator[str]:
        """The places where the user's modules have done more than import and define."""
        for file in self._own_files:
            yield from deeds.in_file(file)
        if self._own_function:
            yield self._own_function

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        hook: Any = functools.partial(self._hear)
        sys.addaudithook(hook)
        with self.chance.watch(), self.variables.watch():
            yield
        # A hook cannot be removed, so it becomes a built-in that ignores its two arguments.
        hook.__setstate__(({}.get, (), None, None))
        self.files.note_end()

    @contextlib.contextmanager
    def listen(self) -> Iterator[None]:
        """Around each import, and not around our own checks between them."""
        machinery = vars(sys.modules["importlib._bootstrap"])
        load = machinery["_load_unlocked"]
        machinery["_load_unlocked"] = functools.partial(_load_unprofiled, load)
        self._is_listening = True
        try:
            yield
        finally:
            self._is_listening = False
            machinery["_load_unlocked"] = load

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_listening:
            self._is_listening = False  # to our own events
            try:
                self._note(sys._getframe().f_back, event, arguments)
            finally:
                self._is_listening = True

    def _note(self, caller: FrameType | None, event: str, arguments: tuple[Any, ...]) -> None:
        is_importing = not caller or authors.is_import_system(caller)
        match event, arguments:
            case "exec", [CodeType(co_name="<module>", co_filename=file)] if file[:1] != "<":
                self.files.note_read(file)
                if authors.is_own_file(file):
                    self._own_files.append(file)
                    sys.setprofile(self._see_call)
            case "import", [_, str(extension), *_]:
                self.files.note_read(extension)
                if authors.is_own_file(extension):
                    self._own_files.append(extension)
            case "open", [path, _, flags] if not is_importing:
                if flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC:
                    self.files.note_read(path)
                if flags & os.O_ACCMODE != os.O_RDONLY:
                    self.files.note_made(path)
            case ("os.mkdir", [path, *_]) | ("os.rename", [_, path, *_]) if not is_importing:
                self.files.note_made(path)
            case "tempfile.mkdtemp" | "tempfile.mkstemp", [path]:
                self._temporary.append(os.path.abspath(os.fsdecode(path)))
            case "os.putenv" | "os.unsetenv", [name, *_]:
                self.variables.note_set(name)
            case _ if event in STARTS:
                self._objections.to_own("starts a process")
            case _ if event in CONNECTS:
                self._objections.to_own("uses the network")

    def _see_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            if function.__name__ in NAMES:
                self._see_builtin(frame, function.__qualname__)
            else:
                self.chance.note_call(frame, function)
        elif event == "call":
            code = frame.f_code
            if "argv" in code.co_names and authors.own_line():
                self.has_read_arguments = True
            is_first = code.co_flags & inspect.CO_OPTIMIZED and not self._own_function
            if is_first and code.co_filename in self._own_files:
                self._own_function = f"{code.co_filename}:{code.co_firstlineno}"

    def _see_builtin(self, caller: FrameType, name: str) -> None:
        if caller.f_globals.get("__name__", "").startswith(__package__):
            return
        if name in OWN_CALLS and authors.is_own(caller):
            self._objections.to_own(OWN_CALLS[name])
        elif name in ENTROPY:
            self._objections.to_own(chance.DRAWS)
        elif name in SEEDINGS:
            self.chance.check()


def _load_unprofiled(load: Callable[[object], object], spec: object) -> object:
    """Unless it turns out to be the user's. torch's import would take six times as long."""
    importers = sys.getprofile()
    sys.setprofile(None)
    try:
        return load(spec)
    finally:
        sys.setprofile(importers)


class Files:
    """Which files an import has read or made, and whether they are still as they were."""

    def __init__(self) -> None:
        self._found: dict[str, object] = {}
        self._made: dict[str, object] = {}  # as the import has left them

    def note_read(self, path: Any) -> None:
        if (file := _absolute(path)) and file not in self._made:
            self._found.setdefault(file, _version(file))

    def note_made(self, path: Any) -> None:
        if file := _absolute(path):
            self._made[file] = None

    def note_end(self) -> None:
        self._made = {file: _version(file) for file in self._made}

    def changed(self, is_restart: bool) -> Iterator[str]:
        """After a restart, a rank's own import would also find what ours has made."""
        yield from (file for file, left in self._made.items() if _version(file) != left)
        for file, found in self._found.items():
            if (is_restart or file not in self._made) and _version(file) != found:
                yield file


def _absolute(path: Any) -> str | None:
    try:
        file = os.path.abspath(os.fsdecode(path))
    except (TypeError, OSError):  # a descriptor; or the working folder is gone
        return None
    return None if file.startswith(NO_FILES) and not file.startswith("/dev/shm/") else file


def _version(file: str) -> object:
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    if stat.S_ISREG(status.st_mode):
        return status.st_ino, status.st_size, status.st_ctime_ns
    return stat.S_IFMT(status.st_mode)

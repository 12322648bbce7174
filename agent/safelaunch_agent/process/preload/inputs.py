"""Listens to an import, for all that it takes from outside its process.

Audit events tell of files, programs and sockets. The clock and the like raise none, so the user's
own modules also run under a profile function. Stand-ins for them were rejected: modules would keep
those, and `torch.compile` knows `time.time` by its identity.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from safelaunch_agent.process.preload import authors, chance
from safelaunch_agent.process.preload.chance import Chance
from safelaunch_agent.process.preload.files import Files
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
LOOKS = ("stat", "lstat", "access")
NAMES = {each.rpartition(".")[2] for each in (*OWN_CALLS, *ENTROPY, *SEEDINGS, *LOOKS)}

STARTS = ("subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.posix_spawn")
CONNECTS = ("socket.connect", "socket.bind", "socket.sendto")


class Inputs:
    def __init__(self, objections: authors.Objections, temporary: list[str]) -> None:
        """It adds to `temporary` each path that `tempfile` makes."""
        self._objections = objections
        self._temporary = temporary
        self.chance = Chance(objections)
        self.files = Files()
        self.variables = Variables(objections)
        self.has_read_arguments = False
        self._is_listening = False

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
                    sys.setprofile(self._see_call)
            case "import", [_, str(extension), *_]:
                self.files.note_read(extension)
            case "open", [path, _, flags] if not is_importing:
                if flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC:
                    self.files.note_read(path)
                if flags & os.O_ACCMODE != os.O_RDONLY:
                    self.files.note_made(path)
            case ("os.mkdir", [path, *_]) | ("os.rename", [_, path, *_]) if not is_importing:
                self.files.note_made(path)
            case "os.listdir" | "os.scandir", [path] if caller and _is_own_listing(caller):
                self.files.note_listed(path)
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
        elif event == "call" and "argv" in frame.f_code.co_names and authors.own_line():
            self.has_read_arguments = True

    def _see_builtin(self, caller: FrameType, name: str) -> None:
        if caller.f_globals.get("__name__", "").startswith(__package__):
            return
        if name in OWN_CALLS and authors.is_own(caller):
            self._objections.to_own(OWN_CALLS[name])
        elif name in ENTROPY:
            self._objections.to_own(chance.DRAWS)
        elif name in SEEDINGS:
            self.chance.check()
        elif name in LOOKS and authors.own_line():
            # We are not shown the argument, so take all that it may be.
            for each in (*caller.f_locals.values(), *caller.f_code.co_consts):
                if issubclass(type(each), str | os.PathLike):
                    self.files.note_read(each)


def _load_unprofiled(load: Callable[[object], object], spec: object) -> object:
    """Unless it turns out to be the user's. torch's import would take six times as long."""
    importers = sys.getprofile()
    sys.setprofile(None)
    try:
        return load(spec)
    finally:
        sys.setprofile(importers)


def _is_own_listing(caller: FrameType) -> bool:
    """To find a package's version, `importlib` lists the script's folder, where results go."""
    is_importlibs = str(caller.f_globals.get("__name__")).startswith("importlib")
    return not is_importlibs and bool(authors.own_line())

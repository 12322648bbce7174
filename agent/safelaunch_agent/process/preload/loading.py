"""Imports the modules of `--preload`, and says whether a fork is as good as a fresh start."""

import contextlib
import importlib
import itertools
import os
import sys
import traceback
from collections.abc import Iterator, Sequence

from safelaunch_agent.process.guard_messages import Spawn
from safelaunch_agent.process.preload import prologue
from safelaunch_agent.process.preload.authors import Objections, Unshareable, is_own_file
from safelaunch_agent.process.preload.inputs import Inputs
from safelaunch_agent.process.preload.leftovers import Leftovers
from safelaunch_agent.rank.startup.own_imports import scripts_folder

MEND = "leave it out of --preload"


class Refusal(Exception):
    pass


class Preloaded:
    def __init__(self, modules: Sequence[str]) -> None:
        """Raises `Refusal`."""
        self._modules = modules
        self._folder = os.path.abspath(scripts_folder())
        self._earlier_modules = [name for name in sys.modules if "." not in name]
        self._has_had_ranks = False
        self._leftovers = Leftovers()
        self._objections = Objections()
        self._inputs = Inputs(self._objections, self._leftovers.temporary)
        try:
            with _on_path(self._folder), self._inputs.watch():
                for name in modules:
                    self._import(name)
        except Refusal:
            self._leftovers.remove()
            raise
        for stream in (sys.stdout, sys.stderr):
            stream.flush()

    def unfit_for_attempt(self, request: Spawn) -> str | None:
        """Why none of its ranks may be a fork, if so. It looks at every file of the import."""
        script = os.fsdecode(request.argv[-request.script_arguments - 1])
        variables = self._inputs.variables.before
        is_restart, self._has_had_ranks = request.is_restart or self._has_had_ranks, True
        changed, draw = self._inputs.files.changed(is_restart), self._inputs.chance.own_draw
        reasons = itertools.chain(
            prologue.shadowed(self._folder, self._earlier_modules),
            prologue.late_variables(script, self._folder, self._modules, variables),
            (f"{file} has changed since the import" for file in changed),
            [f"{draw} draws a name or number, which must be each rank's own"] if draw else (),
            (
                f"{place} runs code at import, which may read what an earlier attempt has left; "
                "preload only the libraries that it imports"
                for place in (self._inputs.own_deeds() if is_restart else ())
            ),
        )
        return next(reasons, None)

    def unfit_for_rank(self, request: Spawn) -> str | None:
        count = request.script_arguments
        has_own = count and request.argv[-count:] != list(map(os.fsencode, sys.orig_argv[-count:]))
        if has_own and self._inputs.has_read_arguments:
            return "the import has read the script's arguments, and a rank has its own"
        return next(self._inputs.variables.differences(request.environment), None)

    def make_own(self, request: Spawn) -> None:
        """What a fork must call."""
        self._inputs.variables.give(request.environment)
        self._inputs.chance.reseed()
        self._leftovers.reopen_files()

    def _import(self, name: str) -> None:
        try:
            with self._inputs.listen():
                importlib.import_module(name)
            self._inputs.chance.check()
        except Unshareable:
            pass
        except BaseException as error:
            if not self._objections.first:
                raise Refusal(f"importing {name} raised {error!r}{_explain(error)}") from None
        if deed := self._objections.first:
            raise Refusal(f"importing {name} {deed}, which each rank must do for itself; {MEND}")
        if deed := next(self._leftovers.find(), None):
            raise Refusal(f"importing {name} {deed}; {MEND}")


def _explain(error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "; check the name, and the environment"
    frames = traceback.extract_tb(error.__traceback__)
    own = (each for each in frames[:0:-1] if is_own_file(each.filename))
    last = next(own, frames[-1])
    hint = f"; RANK and its kin are not yet set, so {MEND}" if isinstance(error, KeyError) else ""
    return f" at {last.filename}:{last.lineno}{hint}"


@contextlib.contextmanager
def _on_path(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    yield
    with contextlib.suppress(ValueError):
        sys.path.remove(folder)

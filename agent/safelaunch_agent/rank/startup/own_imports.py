"""Keeps our imports and the script's apart: it may have a `msgspec.py`, or mock `time.sleep`."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace

PACKAGE = __name__.partition(".")[0]


def freeze_standard_library() -> None:
    """Our modules get copies of the ones that they use, which no later patch reaches.

    Not as modules: pyfakefs replaces those, and freezegun single functions, in all globals.
    """
    for name, own in list(sys.modules.items()):
        if name.startswith(f"{PACKAGE}.rank."):
            for key, used in list(vars(own).items()):
                if type(used) is ModuleType and used is not sys and _is_standard(used.__name__):
                    vars(own)[key] = SimpleNamespace(**vars(used))


def hide(modules_before: set[str]) -> None:
    """Of the modules that came since, those that the script may mean others by.

    The standard library's stay unless its folder has their like: they look each other up by name.
    """
    folder = [scripts_folder()]
    new = {name for name in sys.modules if name.partition(".")[0] not in modules_before}
    for top in {name.partition(".")[0] for name in new} - {PACKAGE}:
        spec = getattr(sys.modules.get(top), "__spec__", None)
        if spec and spec.has_location:
            rival = PathFinder.find_spec(top, folder)
            if not _is_standard(top) or (rival and rival.has_location):
                family = [name for name in new if name.partition(".")[0] == top]
                _hidden.families[top] = {name: sys.modules.pop(name) for name in family}
    if _hidden.families and _hidden not in sys.meta_path:
        sys.meta_path.insert(0, _hidden)


def scripts_folder() -> str:
    """The interpreter adds it to `sys.path` only after `sitecustomize`."""
    by_name = not sys.argv or sys.argv[0] in ("-m", "-c")
    return os.curdir if by_name else os.path.dirname(os.path.realpath(sys.argv[0]))


def _is_standard(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names


class _Hidden:
    """Hands a module back if the script's import leads to it: native code loads only once."""

    def __init__(self) -> None:
        self.families: dict[str, dict[str, ModuleType]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name in self.families else None
        if spec and spec.origin == self.families[name][name].__file__:
            spec.loader = self  # type: ignore[assignment]
            return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, blank: ModuleType) -> None:
        sys.modules.update(self.families.pop(blank.__name__))


_hidden = _Hidden()

"""Prints a digest of all that some simulated jobs decide, with or without our own sentences.

With `--garble`, each sentence in the source becomes a nonsense word of its own as it is imported.
"""

import ast
import dataclasses
import enum
import sys
import zlib
from importlib.machinery import SourceFileLoader

from msgspec import Struct, structs

SEEDS = range(1, 400)


class Garbler(ast.NodeTransformer):
    def __init__(self, path):
        self._path = path

    def visit_Constant(self, node):
        is_prose = isinstance(node.value, str) and " " in node.value and node.value.strip()
        if is_prose and not set(node.value) & set("\\|*"):  # patterns match other programs' words
            site = f"{self._path}:{node.lineno}:{node.col_offset}"
            node.value = f"w{zlib.crc32(site.encode()):x}"
        return node

    def visit_arg(self, node):
        return node  # an annotation may be a string

    def visit_FunctionDef(self, node):
        returns, node.returns = node.returns, None
        self.generic_visit(node).returns = returns
        return node


def garble_imports():
    get_code = SourceFileLoader.get_code

    def garbled(loader, name):
        if not name.startswith("safelaunch_agent."):
            return get_code(loader, name)
        tree = Garbler(name).visit(ast.parse(loader.get_source(name)))
        return compile(tree, loader.path, "exec")

    SourceFileLoader.get_code = garbled


def without_words(value):
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Struct):
        return type(value).__name__, without_words(structs.astuple(value))
    if dataclasses.is_dataclass(value):
        return type(value).__name__, without_words(vars(value))
    if isinstance(value, dict):
        return without_words(list(value.values()))
    if isinstance(value, list | tuple):
        return [without_words(each) for each in value if not isinstance(each, str)]
    return value if isinstance(value, int | float) else None


class Digest:
    """In place of a transcript."""

    def __init__(self):
        self.decisions = self.words = 0

    def add(self, now, who, verb, what):
        if verb == "does" and type(what).__name__ not in ("SendStatus", "SendDirective"):
            line = now, who, without_words(what)
            self.decisions = zlib.crc32(repr(line).encode(), self.decisions)
            self.words = zlib.crc32(getattr(what, "text", "").encode(), self.words)


if __name__ == "__main__":
    if "--garble" in sys.argv:
        garble_imports()
    from simulation.world import World

    for seed in SEEDS:
        World(seed, digest := Digest()).run()
        print(seed, digest.decisions, digest.words)

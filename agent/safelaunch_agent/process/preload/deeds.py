"""Whether the import of the user's own modules does more than import and define.

Any call may learn what an earlier attempt has left: from a link, a database, or compiled code that
tells us nothing. So we do not ask what it has learnt. The source is read, since a profile function
is not shown the calls of classes or of Cython.
"""

import ast
from collections.abc import Iterator
from pathlib import Path


def in_file(file: str) -> Iterator[str]:
    """Each as the place where it stands."""
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # as for a compiled module
        yield file
    else:
        yield from (f"{file}:{line}" for line in _lines(tree))


def _lines(node: ast.AST) -> Iterator[int]:
    parts = list(ast.iter_child_nodes(node))
    match node:
        case ast.Call(ast.Name("print")):  # it learns nothing
            pass
        case ast.Call() | ast.Try() | ast.With():  # `try` finds out whether a module exists
            yield node.lineno
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() if node.decorator_list:
            yield node.decorator_list[0].lineno
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            parts = [each for each in parts if not isinstance(each, ast.stmt)]
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])):
            parts = [*node.orelse]
    for part in parts:
        yield from _lines(part)

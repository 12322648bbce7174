"""Reads from a file's source whether the error of a timed-out wait might be caught for good."""

import ast
import builtins

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LEAVES = (ast.Return, ast.Break, ast.Continue)
EXITS = ("exit", "_exit", "quit")
# A context manager may swallow an error. Those of these packages, or with these names, do not.
PASSING_PACKAGES = ("torch", "safelaunch", "tempfile", "tqdm")
PASSING_NAMES = ("open", "nullcontext", "no_sync", "autocast")


def may_catch(tree: ast.Module, line: int, in_library: bool) -> bool:
    """A library's context managers are taken to pass errors on, as nearly all of them do."""
    for node in _enclosing(tree, line):
        if isinstance(node, ast.With | ast.AsyncWith):
            names = (_dotted_name(item.context_expr) for item in node.items)
            if any(_may_swallow(name, tree, in_library) for name in names):
                return True
        elif hasattr(node, "handlers") and hasattr(node, "finalbody"):
            handlers = [each for each in node.handlers if _may_match(each.type)]
            if _may_go_on(node.finalbody) or not all(map(_gives_up, handlers)):
                return True
    return False


def _enclosing(tree: ast.Module, line: int) -> list[ast.AST]:
    """The blocks of the innermost function that have the line in their body."""
    blocks: list[ast.AST] = []
    for node in ast.walk(tree):  # the outer ones first
        body = getattr(node, "body", None)
        if isinstance(body, list) and body and body[0].lineno <= line <= body[-1].end_lineno:
            blocks = [] if isinstance(node, FUNCTIONS) else [*blocks, node]
    return blocks


def _may_match(caught: ast.expr | None) -> bool:
    if isinstance(caught, ast.Tuple):
        return any(map(_may_match, caught.elts))
    kind = getattr(builtins, caught.id, None) if isinstance(caught, ast.Name) else None
    return not isinstance(kind, type) or issubclass(RuntimeError, kind)


def _gives_up(handler: ast.ExceptHandler) -> bool:
    """It ends by raising the same error again or by exiting with a failure, whatever its path."""
    if _may_go_on(handler.body):
        return False
    match handler.body[-1]:
        case ast.Raise(exc=None):
            return True
        case ast.Raise(exc=ast.Name(id=name)):
            return name == handler.name
        case ast.Expr(value=value):
            return _is_exit(value)
    return False


def _may_go_on(body: list[ast.stmt]) -> bool:
    """Whether it may drop the error, by a jump or by an exit that is not sure to be a failure."""
    nodes = (node for statement in body for node in ast.walk(statement))
    return any(isinstance(n, LEAVES) or (_is_exit(n) and not _is_failure(n)) for n in nodes)


def _is_exit(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and _dotted_name(node)[-1] in EXITS


def _is_failure(exit: ast.AST) -> bool:
    match exit:
        case ast.Call(args=[ast.Constant(value=code)]):
            return bool(code)
    return False


def _may_swallow(name: list[str], tree: ast.Module, in_library: bool) -> bool:
    if in_library:
        return name[-1] == "suppress"
    return name[-1] not in PASSING_NAMES and _package_of(name[0], tree) not in PASSING_PACKAGES


def _package_of(name: str, tree: ast.Module) -> str | None:
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if (alias.asname or alias.name.partition(".")[0]) == name:
                return (getattr(node, "module", None) or alias.name).partition(".")[0]
    return None


def _dotted_name(node: ast.AST) -> list[str]:
    match node:
        case ast.Call(func=inner):
            return _dotted_name(inner)
        case ast.Attribute(value=inner, attr=name):
            return [*_dotted_name(inner), name]
        case ast.Name(id=name):
            return [name]
    return [""]

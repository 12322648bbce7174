"""What a script does to its imports before it makes them. In a fork that would come too late.

Compiled libraries read their variables unseen, so any variable counts. The source is read, since
by the time that a rank has set one, it may have done other things that cannot be done twice.
"""

import ast
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

ANY = "a variable"  # whose name shows only when the script runs


def shadowed(folder: str, names: Collection[str]) -> Iterator[str]:
    """Of the modules with these `names`, which were loaded before the `folder` was looked at."""
    for name in names:
        loaded = getattr(sys.modules.get(name), "__spec__", None)
        rival = PathFinder.find_spec(name, [folder]) if loaded and loaded.has_location else None
        if rival and loaded and rival.has_location and rival.origin != loaded.origin:
            yield f"{rival.origin} has the name of a module that is loaded already"


def late_variables(
    script: str, folder: str, modules: Sequence[str], variables: Mapping[bytes, bytes]
) -> Iterator[str]:
    """`script` is a file, or a module's name. `variables` are those that the import has seen."""
    awaited, setting = {_package(name) for name in modules}, None
    files = [Path(script)] if os.path.isfile(script) else _sources(folder, f"{script}.__main__")
    seen: set[Path] = set()
    for file, node in (step for each in files for step in _steps(each, folder, seen)):
        if name := _variable_set_by(node, variables):
            setting = setting or f"{file}:{node.lineno} sets {name}"
        for package in map(_package, _imported_by(node)):
            if setting and package in sys.modules and package not in sys.stdlib_module_names:
                yield f"{setting} before the import of {package}"
            awaited.discard(package)
        if not awaited:
            return


def _steps(file: Path, folder: str, seen: set[Path]) -> Iterator[tuple[Path, ast.stmt]]:
    """Its statements in the order of its lines, with those of the own modules that it imports."""
    seen.add(file)
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # which the rank will report
        return
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    for node in sorted(statements, key=lambda node: (node.lineno, node.col_offset)):
        for name in _imported_by(node):
            for source in () if name in sys.modules else _sources(folder, name):
                if source not in seen:
                    yield from _steps(source, folder, seen)
        yield file, node


def _sources(folder: str, module: str) -> Iterator[Path]:
    """The files that its import runs, if it is beside the script."""
    path = Path(folder)
    for part in module.split("."):
        yield from filter(os.path.isfile, (path / f"{part}.py", path / part / "__init__.py"))
        path /= part


def _imported_by(node: ast.stmt) -> list[str]:
    match node:
        case ast.Import(names):
            return [each.name for each in names]
        case ast.ImportFrom(str(module), names, 0):
            return [module] if module in sys.modules else [f"{module}.{n.name}" for n in names]
    return []


def _variable_set_by(node: ast.stmt, variables: Mapping[bytes, bytes]) -> str | None:
    """None also if that changes nothing."""
    match node:
        case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(value))):
            is_same = variables.get(os.fsencode(name)) == os.fsencode(value)
            return name if _is_environ(owner) and not is_same else None
        case ast.Expr(ast.Call(ast.Attribute(owner, "setdefault"), [ast.Constant(str(name)), _])):
            return name if _is_environ(owner) and os.fsencode(name) not in variables else None
        case ast.Expr(ast.Call(ast.Attribute(owner, "setdefault" | "update" | "pop"))):
            return ANY if _is_environ(owner) else None
        case ast.Expr(ast.Call(function)):
            return ANY if _last_name(function) in ("putenv", "unsetenv", "load_dotenv") else None
        case ast.Assign(targets) | ast.Delete(targets):
            return ANY if any(map(_is_environ, targets)) else None
        case ast.AugAssign(target):
            return ANY if _is_environ(target) else None
    return None


def _is_environ(node: ast.expr) -> bool:
    """Or an item of it."""
    return _last_name(node.value if isinstance(node, ast.Subscript) else node) == "environ"


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _package(module: str) -> str:
    return module.partition(".")[0]

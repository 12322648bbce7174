"""Carries a function and its arguments to the ranks, and their values back, through a folder.

The ranks are no children of the caller, so they cannot be forks of it, or inherit its queues.
"""

import contextlib
import marshal
import multiprocessing.spawn
import os
import pickle
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from string import Template
from types import CodeType
from typing import Any

import cloudpickle

from safelaunch.torch_api.errors import Unsupported

CALL = "call"

_is_importing_main = False


def store(folder: Path, function: Callable[..., Any], args: Sequence[Any], method: str) -> None:
    """A fork would not import the main module again, so what that defines travels by value."""
    if _is_importing_main:
        raise RuntimeError(
            "a rank imports the main module, which launches again; "
            'put the launch under `if __name__ == "__main__":`'
        )
    base: Any = cloudpickle.Pickler if method == "fork" else pickle.Pickler

    class Pickler(base):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> None:
            if isinstance(value, sys.modules["torch"].Tensor) and value.is_shared():
                raise TypeError("a tensor in shared memory or on a GPU would only be copied")

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, CodeType):  # cloudpickle drops its file, which a verdict names
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value) if method == "fork" else NotImplemented

    with open(folder / CALL, "wb") as file:
        pickle.dump(_describe_process(method), file)
        try:
            Pickler(file).dump((function, tuple(args)))
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            raise Unsupported(
                f"the function and its arguments must be picklable: {error}"
            ) from None


def python_flags(method: str) -> list[str]:
    """Those that multiprocessing gives a process that it spawns. A fork has every `-X` option."""
    flags = []
    words = iter(subprocess._args_from_interpreter_flags())  # type: ignore[attr-defined]
    for word in words:
        flags.append(word + next(words) if word == "-X" else word)
    for name, value in sys._xoptions.items() if method == "fork" else ():
        flags.append(f"-X{name}" if value is True else f"-X{name}={value}")
    return [each for each in flags if each != "-S"]  # with which a rank would not find us


def values(folder: Path, ranks: Iterable[int]) -> dict[int, Any]:
    """None for a rank that has called `sys.exit(0)`."""
    files = {rank: _value_file(folder, rank) for rank in ranks}
    return {
        rank: pickle.loads(file.read_bytes()) if file.exists() else None
        for rank, file in files.items()
    }


def run_in_rank() -> None:
    global _is_importing_main
    folder, local_rank, rank = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
    value_file = _replace_earlier_attempts(_value_file(folder, rank))
    with open(folder / CALL, "rb") as file:
        _is_importing_main = True
        multiprocessing.spawn.prepare(pickle.load(file))
        _is_importing_main = False
        function, args = pickle.load(file)
    args = [
        Template(each).safe_substitute(local_rank=local_rank) if type(each) is str else each
        for each in args
    ]
    value_file.write_bytes(cloudpickle.dumps(function(*args)))


def _replace_earlier_attempts(link: Path) -> Path:
    """Points it to a file that is this process's alone, so that no late writer can reach it."""
    own = link.with_name(f"{link.name}-{uuid.uuid4().hex}")
    with contextlib.suppress(FileNotFoundError):
        link.resolve().unlink()  # a value may be large
    link.unlink(missing_ok=True)
    link.symlink_to(own.name)
    return own


def _value_file(folder: Path, rank: int) -> Path:
    return folder / f"value-{rank}"


def _describe_process(method: str) -> dict[str, Any]:
    """multiprocessing's own `get_preparation_data` would fix the caller's start method for good."""
    data = {
        "sys_path": [each or os.getcwd() for each in sys.path],
        "sys_argv": sys.argv,
        "start_method": method,
    }
    main = sys.modules["__main__"]
    if method == "fork":
        return data
    if name := getattr(main.__spec__, "name", None):
        return data | {"init_main_from_name": name}
    path = os.path.abspath(getattr(main, "__file__", ""))
    return data | {"init_main_from_path": path} if os.path.isfile(path) else data

"""Tells from a checkpoint's own files that it is incomplete. Whatever is in doubt counts as whole.

To watch the ranks write was rejected: a save may be over between two looks, and a lost node tells
nothing of its last one.
"""

import contextlib
import json
import math
import os
import re
import time
import zipfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from safelaunch_agent.model.checkpoints import SHARDS_INDEX

STEP_FOLDER = re.compile(r"(checkpoint|ckpt|(global_?)?step|iter|epoch)[-_=]?\d+", re.IGNORECASE)
OF_A_STEP = re.compile(r"step|iter|epoch|checkpoint-\d", re.IGNORECASE)
OF_A_PART = re.compile(r"rank|shard|part|node|gpu|worker|seed|fold|-of-", re.IGNORECASE)
TENSORS = (".pt", ".pth", ".ckpt", ".safetensors", ".pkl", ".npy", ".npz", ".bin")
ZIP = b"PK\x03\x04"  # as `torch.save` and `numpy.savez` write
NUMPY = b"\x93NUMPY\x01"
LARGEST_JSON = 16 << 20
SHARD = ".distcp"
POINTER = re.compile(r"(last|latest|newest)\w*(\.txt)?", re.IGNORECASE)  # holds a name or a step
LARGEST_POINTER = 4096


def group(paths: Iterable[str], roots: Collection[str]) -> dict[str, list[str]]:
    """Into checkpoints: the folder of one step with all its files, or else a file by itself."""
    found = defaultdict(list)
    outside = {each for root in map(Path, roots) for each in (root, *root.parents)}
    for path in paths:
        file = Path(path)
        nearby = (each for each in (file, file.parent, file.parent.parent) if each not in outside)
        steps = (each for each in nearby if STEP_FOLDER.fullmatch(each.name))
        found[str(next(steps, file.parent if file.suffix == SHARD else file))].append(path)
    for folder, files in list(found.items()):
        kinds = defaultdict(list)
        for path in files:
            kinds[_kind(path)].append(os.path.basename(path))
        if any(kind.endswith(TENSORS) and _are_steps(names) for kind, names in kinds.items()):
            del found[folder]  # it is a whole run's, such as `ckpt_0512`
            found.update({str(Path(each)): [each] for each in files})
    return found


def earlier_steps(path: str, older: Sequence[str]) -> list[str]:
    """Those beside it whose names differ only in their numbers."""
    folder, name = os.path.split(path)
    beside = (each for each in older if os.path.dirname(each) == folder)
    alike = [each for each in beside if _kind(os.path.basename(each)) == _kind(name)]
    return alike if _are_steps([name, *map(os.path.basename, alike)]) else []


def of_same_step(path: str, others: Sequence[str]) -> list[str]:
    """For a file: those beside it with the same numbers in their names."""
    folder, name = os.path.split(path)
    numbers = re.findall(r"\d+", name) if os.path.isfile(path) else []
    beside = (each for each in others if each != path and os.path.dirname(each) == folder)
    return [e for e in beside if numbers and re.findall(r"\d+", os.path.basename(e)) == numbers]


def is_pointer(path: str) -> bool:
    return bool(POINTER.fullmatch(os.path.basename(path))) and os.path.isfile(path)


def pointer_to(path: str) -> str:
    """In its folder or the one above: a link to it, or a small file with its name or its step."""
    target = Path(os.path.realpath(path))
    numbers = {int(each) for each in re.findall(r"\d+", target.name)}
    for place in target.parents[:2]:
        with contextlib.suppress(OSError), os.scandir(place) as entries:
            for entry in entries:
                with contextlib.suppress(OSError, ValueError):
                    if entry.is_symlink() and Path(os.path.realpath(entry)).is_relative_to(target):
                        return entry.path
                    if is_pointer(entry.path) and entry.stat().st_size <= LARGEST_POINTER:
                        text = Path(entry).read_text().strip()
                        if target.name in Path(text).parts or int(text) in numbers:
                            return entry.path
    return ""


def _are_steps(names: Sequence[str]) -> bool:
    """And not the parts of one save, which count from 0 if their names do not say so."""
    if len(names) < 2 or OF_A_PART.search(names[0]):
        return False
    is_first = (not re.search(r"[1-9]", name) for name in names)
    return bool(OF_A_STEP.search(names[0])) or not any(is_first)


def flaws(
    path: str, earlier: Sequence[str], deadline: float, same_ranks: bool = False
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Its files that end early, and those that it lacks though all the `earlier` ones have them.

    Unless `same_ranks` have written them all, one rank's file stands for any rank's.
    """
    if not os.path.isdir(path):
        return (os.path.basename(path),) * _is_cut_off(Path(path), in_step=False), ()
    own = _files_in(path)
    usual, kinds = [_files_in(each) for each in earlier], Counter(map(_kind, own))
    counts = [Counter(map(_kind, each)) for each in usual]
    missing = {
        name
        for name in set(usual[0] if usual else ()).difference(own)
        if kinds[kind := _kind(name)] < min(each[kind] for each in counts)
        and (same_ranks or not kinds[kind])
    }
    suffixes = {name[name.rfind(".") :] for name in own}
    if SHARD in suffixes and SHARDS_INDEX not in suffixes:
        missing.add(SHARDS_INDEX)
    in_time = (name for name in own if time.monotonic() < deadline)
    cut_off = [name for name in in_time if _is_cut_off(Path(path, name), in_step=True)]
    return tuple(cut_off), tuple(sorted(missing))


def _kind(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _files_in(folder: str) -> list[str]:
    paths = (os.path.join(place, name) for place, _, names in os.walk(folder) for name in names)
    return sorted(os.path.relpath(path, folder) for path in paths)


def _is_cut_off(path: Path, in_step: bool) -> bool:
    """A file that cannot be read, or is of another format than its name says, shows nothing."""
    with contextlib.suppress(
        OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError
    ):
        if not path.is_file():  # to open a pipe would block
            return False
        size = path.stat().st_size
        with open(path, "rb") as file:
            start = file.read(8)
            if start.startswith(ZIP):
                return not zipfile.is_zipfile(file)
            if start.startswith(NUMPY):
                return size < _size_of_array(file.read(4096))
            if path.suffix == ".safetensors":
                return size < _size_of_safetensors(int.from_bytes(start, "little"), size, file)
            if path.suffix == ".json" and in_step and size <= LARGEST_JSON:
                return _json_ends_early((start + file.read()).decode().strip())
        return not size and (path.suffix in TENSORS or (not in_step and is_pointer(str(path))))
    return False


def _size_of_safetensors(header: int, size: int, file: BinaryIO) -> int:
    if header > LARGEST_JSON:
        return 0
    tensors = json.loads(file.read(header)).values() if 8 + header <= size else ()
    return 8 + header + int(max((e["data_offsets"][1] for e in tensors if "dtype" in e), default=0))


def _size_of_array(rest: bytes) -> int:
    """Of plain numbers. `rest` follows the first 8 bytes."""
    header = 10 + int.from_bytes(rest[:2], "little")
    found = re.search(rb"'descr': '.[biufc](\d+)'.*?'shape': \((.*?)\)", rest[:header])
    sizes = re.findall(rb"\d+", b" ".join(found.groups())) if found else [b"0"]
    return header + math.prod(map(int, sizes))


def _json_ends_early(text: str) -> bool:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        is_in_last_word = re.fullmatch(r"[\w.+-]*", text[error.pos :]) is not None
        return text[:1] in "{[" and (is_in_last_word or error.msg.startswith("Unterminated"))
    return False

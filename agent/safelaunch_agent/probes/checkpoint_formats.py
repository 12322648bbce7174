"""Tells from a checkpoint's own files that it is incomplete. Whatever is in doubt counts as whole.

To watch the ranks write was rejected: a save may be over between two looks, and a lost node tells
nothing of its last one.
"""

import contextlib
import json
import os
import re
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path

STEP_FOLDER = re.compile(r"(checkpoint|ckpt|step|iter|epoch)[-_=]?\d+$", re.IGNORECASE)
NEVER_EMPTY = (".pt", ".pth", ".ckpt", ".safetensors", ".pkl", ".npy", ".npz", ".bin")
ZIP = b"PK\x03\x04"  # as `torch.save` and `numpy.savez` write
LARGEST_JSON = 16 << 20
SHARD, SHARDS_INDEX = ".distcp", ".metadata"  # torch's distributed checkpoint writes that last


def checkpoint_of(path: str) -> str:
    """The folder of the step to which a file belongs, or else the file."""
    file = Path(path)
    steps = (
        each for each in (file, file.parent, file.parent.parent) if STEP_FOLDER.search(each.name)
    )
    return str(next(steps, file.parent if file.suffix == SHARD else file))


def of_its_kind(path: str, others: Sequence[str]) -> list[str]:
    """Those beside it whose names differ only in their numbers."""
    folder, name = os.path.split(path)
    beside = (each for each in others if os.path.dirname(each) == folder)
    return [each for each in beside if _kind(os.path.basename(each)) == _kind(name)]


def flaws(
    path: str, earlier: Sequence[str], deadline: float
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Its files that end early, and those that it lacks though all the `earlier` ones have them."""
    if not os.path.isdir(path):
        return (os.path.basename(path),) * _is_cut_off(Path(path), in_step=False), ()
    own = _files_in(path)
    usual = [{_kind(name): name for name in _files_in(each)} for each in earlier]
    kinds = set(map(_kind, own))
    lacking = usual[0].keys() - kinds if usual else ()
    missing = {usual[0][kind] for kind in lacking if all(kind in each for each in usual)}
    if any(name.endswith(SHARD) for name in own) and SHARDS_INDEX not in map(os.path.basename, own):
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
    """A file that cannot be read shows nothing."""
    with contextlib.suppress(OSError):
        if not path.is_file():  # to open a pipe would block
            return False
        size = path.stat().st_size
        with open(path, "rb") as file:
            start = file.read(8)
            try:
                if path.suffix == ".safetensors":
                    length = int.from_bytes(start, "little")
                    if not 8 < 8 + length <= size or length > LARGEST_JSON:
                        return size < 8 + length <= LARGEST_JSON
                    tensors = json.loads(file.read(length)).values()
                    ends = (each["data_offsets"][1] for each in tensors if "data_offsets" in each)
                    return bool(size < 8 + length + max(ends, default=0))
                if path.suffix == ".json" and in_step and size <= LARGEST_JSON:
                    json.JSONDecoder().raw_decode((start + file.read()).decode().lstrip())
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                return path.suffix == ".json"
            if start.startswith(ZIP):
                return not zipfile.is_zipfile(file)
        return not size and path.suffix in NEVER_EMPTY
    return False

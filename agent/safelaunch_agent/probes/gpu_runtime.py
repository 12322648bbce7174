"""Tells ROCm from CUDA. The variables cannot, since SLURM sets both makers' by default."""

import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Mapping
from pathlib import Path

from safelaunch_agent.model.visible_gpus import Visibility

AMDS_DRIVER, NVIDIAS_DRIVER = "/dev/kfd", "/dev/nvidiactl"


def visibility(variables: Mapping[str, str] = os.environ) -> Visibility:
    return Visibility.of(variables, is_rocm())


@functools.cache
def is_rocm() -> bool:
    """The drivers count too, since a wrapper may lead the ranks to another torch than ours."""
    has_only_amds = os.path.exists(AMDS_DRIVER) and not os.path.exists(NVIDIAS_DRIVER)
    return has_only_amds or _torch_is_built_for_rocm()


def torch_version() -> str:
    """Empty if there is no torch."""
    found = re.search(r"(?m)^__version__\b.*= *['\"](.+)['\"]", _torchs_version_file())
    return found[1] if found else ""


def _torch_is_built_for_rocm() -> bool:
    return bool(re.search(r"(?m)^hip\b.*= *['\"]", _torchs_version_file()))


@functools.cache
def _torchs_version_file() -> str:
    """The agent never imports torch."""
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin:
        with contextlib.suppress(OSError):
            return Path(torch.origin).with_name("version.py").read_text(errors="replace")
    return ""

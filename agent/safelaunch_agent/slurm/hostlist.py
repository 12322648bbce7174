"""Expands SLURM's node lists, such as `gpu[01-03,07],login`, without a SLURM command."""

import re
from itertools import product

_HOST_PATTERN = re.compile(r"(?:[^\[\],\s]+|\[[^\[\]]*\])+")
_RANGES = re.compile(r"\[([^\]]*)\]")


def expand(hostlist: str) -> list[str]:
    """Raises `ValueError` for what is not a node list."""
    if _HOST_PATTERN.sub("", hostlist).strip(", \t\n"):
        raise ValueError(f"unbalanced brackets in {hostlist!r}")
    hosts: list[str] = []
    for pattern in _HOST_PATTERN.findall(hostlist):
        pieces = enumerate(_RANGES.split(pattern))
        choices = [_numbers(piece) if index % 2 else [piece] for index, piece in pieces]
        hosts += map("".join, product(*choices))
    return hosts


def _numbers(ranges: str) -> list[str]:
    spans = (span.partition("-") for span in ranges.split(","))
    return [
        str(number).zfill(len(first))
        for first, _, last in spans
        for number in range(int(first), int(last or first) + 1)
    ]

"""Reads and writes node lists, such as `gpu[01-03,07],login`, without a SLURM command."""

import re
from collections.abc import Iterable
from itertools import groupby, product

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


def compress(hosts: Iterable[str]) -> str:
    """In the order given, since scripts take the first for rank 0's."""
    patterns = []
    numbered = (re.split(r"(\d+)$", host, maxsplit=1)[:2] for host in hosts)
    for (stem, has_number), run in groupby(numbered, lambda each: (each[0], len(each) > 1)):
        names = list(run)
        if has_number and len(names) > 1:
            patterns.append(f"{stem}[{_ranges(number for _, number in names)}]")
        else:
            patterns += map("".join, names)
    return ",".join(patterns)


def _ranges(numbers: Iterable[str]) -> str:
    spans: list[list[str]] = []
    for number in numbers:
        if spans and number == str(int(spans[-1][1]) + 1).zfill(len(spans[-1][0])):
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join("-".join(dict.fromkeys(span)) for span in spans)


def _numbers(ranges: str) -> list[str]:
    spans = (span.partition("-") for span in ranges.split(","))
    return [
        str(number).zfill(len(first))
        for first, _, last in spans
        for number in range(int(first), int(last or first) + 1)
    ]

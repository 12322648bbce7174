"""Small phrases that many notices share."""

import signal
from collections.abc import Iterable
from itertools import groupby

MOST_SPANS = 12

NOBODY_SINGLED_OUT = "the evidence does not single out a rank"
SPARED = "--on-hang warn lets the job run on"
GIVE_SECRET = "give all nodes the same SAFELAUNCH_SECRET or --secret-file"
NODE_LOST_ADVICE = "check the node and its network, and exclude it if this happens again"
SAME_CALLS = "make every rank call the same collectives in the same order, whatever its data"
SAME_STEPS = "give every rank the same number of steps, and let none return early"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`numbered("rank", [0, 1, 2, 4])` is "ranks 0-2,4"."""
    ordered = sorted(set(numbers))
    spans = []
    for _, run in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    more = f",... ({len(ordered)} in all)" if len(spans) > MOST_SPANS else ""
    return f"{noun}{'s' if len(ordered) > 1 else ''} {','.join(spans[:MOST_SPANS])}{more}"


def printable(text: str) -> str:
    """A rank's text stays text: it can neither steer a terminal nor forge a line of ours."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def some_of(names: Iterable[str], most: int = 4) -> str:
    listed = list(names)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def advise_excluding(hosts: str = "the node") -> str:
    return f"exclude {hosts} (--exclude), and tell the administrator"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def describe_end(returncode: int) -> str:
    if returncode < 0:
        return f"was killed by {signal_name(-returncode)}"
    return f"exited with code {returncode}"


def exit_code(returncode: int) -> int:
    """As a shell reports it."""
    return 128 - returncode if returncode < 0 else returncode


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def size(count: float) -> str:
    """Of bytes."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} TiB"


def duration(seconds: float) -> str:
    if seconds < 99.95:
        return f"{seconds:.1f} s"
    minutes = round(seconds / 60)
    return f"{seconds / 60:.1f} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"

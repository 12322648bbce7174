"""Shows a job's status: a table on a terminal, and plain lines anywhere else."""

from collections.abc import Callable

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from safelaunch_agent.model.ctl_messages import JobAnswer, RankVitals
from safelaunch_agent.model.wording import numbered, printable, some_of

MOST_ROWS = 32
COLUMNS: dict[str, tuple[Callable[[RankVitals], float | None], str]] = {
    "heartbeat": (lambda rank: rank.last_heartbeat, "{:.1f} s"),
    "collectives/s": (lambda rank: rank.collectives_per_second, "{:.1f}"),
    "step": (lambda rank: rank.step, "{}"),
    "step time": (lambda rank: rank.step_seconds, "{:.2f} s"),
    "CPU": (lambda rank: rank.cpu_percent, "{:.0f}%"),
    "memory": (lambda rank: rank.memory_bytes and rank.memory_bytes / 2**20, "{:.0f} MiB"),
    "waiting": (lambda rank: rank.waiting_share, "{:.0%}"),
}
HEADINGS = ("node", "ranks", "state", *COLUMNS, "waits for")
NO_LIMIT = 300 * 86400  # SLURM gives a year to a job without one
SHORT_HEADINGS = {"heartbeat": "beat", "collectives/s": "coll./s", "step time": "takes"}


def show(job: JobAnswer, console: Console) -> None:
    seconds = job.seconds_left
    left = "" if seconds is None or seconds > NO_LIMIT else f", {max(seconds, 0) / 60:.0f} min left"
    console.print(
        f"{job.phase}, attempt {job.attempt}, {len(job.nodes)} node(s){left}", style="bold"
    )
    if console.is_terminal:
        console.print(_table(rows(job)))
        for line in _waits(job):
            console.print(line, soft_wrap=True)
    else:
        for row in rows(job):
            console.print(_plain(row), soft_wrap=True)
    if job.unanswered:
        console.print(printable(job.unanswered), style="yellow", soft_wrap=True)
    for node in job.nodes:
        if any(rank.rank == job.straggler for rank in node.ranks):
            who = f"rank {job.straggler} on {printable(node.host)}"
            text = f"straggler: {who}; the others keep waiting for it"
            console.print(text, style="yellow", soft_wrap=True)
    for line in (line for note in job.slow for line in f"slow: {note}".split("\n")):
        console.print(printable(line), soft_wrap=True)


def _table(rows: list[list[str]]) -> Table:
    """Without the waits, so that it fits into 80 columns."""
    columns = (Column(SHORT_HEADINGS.get(name, name), overflow="fold") for name in HEADINGS[:-1])
    table = Table(*columns, box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(Text, row[:-1]))
    return table


def _waits(job: JobAnswer) -> list[str]:
    waiters: dict[str, list[int]] = {}
    for rank in (rank for node in job.nodes for rank in node.ranks if rank.waits_for):
        waiters.setdefault(rank.waits_for, []).append(rank.rank)
    return [
        printable(f"{numbered('rank', ranks)}: waiting for {wait}")
        for wait, ranks in list(waiters.items())[:MOST_ROWS]
    ]


def _plain(row: list[str]) -> str:
    hosts, ranks, state, *cells = row
    named = (f"{name} {cell}" for name, cell in zip(HEADINGS[3:], cells, strict=True) if cell)
    who = f"{ranks} on {hosts}" if ranks else hosts
    return ", ".join([f"{who}: {state}", *named])


def rows(job: JobAnswer) -> list[list[str]]:
    """In a large job, ranks that are in one state share a row, and the straggler keeps its own."""
    folded = sum(len(node.ranks) or 1 for node in job.nodes) > MOST_ROWS
    groups: dict[object, tuple[str, list[str], list[RankVitals]]] = {}
    for index, node in enumerate(job.nodes):
        for rank in node.ranks:
            key = (
                (rank.state, rank.waits_for) if folded and rank.rank != job.straggler else rank.rank
            )
            _, hosts, ranks = groups.setdefault(key, (rank.state, [], []))
            hosts.append(node.host)
            ranks.append(rank)
        if not node.ranks:
            state = node.state if folded else f"{node.state}, heard {node.last_heartbeat:.0f} s ago"
            groups.setdefault(state if folded else f"node {index}", (state, [], []))[1].append(
                node.host
            )
    shown = (
        sorted(groups.values(), key=lambda group: len(group[2]))
        if folded
        else list(groups.values())
    )
    return [list(map(printable, _row(*group))) for group in shown[:MOST_ROWS]]


def _row(state: str, hosts: list[str], ranks: list[RankVitals]) -> list[str]:
    cells = []
    for value_of, form in COLUMNS.values():
        values = [value for value in map(value_of, ranks) if value is not None]
        cells.append(
            " to ".join(dict.fromkeys(form.format(end(values)) for end in (min, max) if values))
        )
    who = numbered("rank", (rank.rank for rank in ranks)) if ranks else ""
    return [
        some_of(dict.fromkeys(hosts), 2),
        who,
        state,
        *cells,
        ranks[0].waits_for if ranks else "",
    ]

"""Shows a job's status: a table on a terminal, and plain lines anywhere else."""

from collections.abc import Callable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from safelaunch_agent.protocol.control import JobAnswer, RankVitals
from safelaunch_agent.protocol.wording import numbered, printable, some_of

MOST_ROWS = 32
COLUMNS: dict[str, tuple[Callable[[RankVitals], float | None], str]] = {
    "heartbeat": (lambda rank: rank.last_heartbeat, "{:.1f} s"),
    "collectives/s": (lambda rank: rank.collectives_per_second, "{:.1f}"),
    "step": (lambda rank: rank.step, "{}"),
    "CPU": (lambda rank: rank.cpu_percent, "{:.0f}%"),
    "memory": (lambda rank: rank.memory_bytes and rank.memory_bytes / 2**20, "{:.0f} MiB"),
    "waiting": (lambda rank: rank.waiting_share, "{:.0%}"),
}
HEADINGS = ("node", "ranks", "state", *COLUMNS, "waits for")


def show(job: JobAnswer, console: Console) -> None:
    left = "" if job.seconds_left is None else f", {max(job.seconds_left, 0) / 60:.0f} min left"
    console.print(
        f"{job.phase}, attempt {job.attempt}, {len(job.nodes)} node(s){left}", style="bold"
    )
    table = rows(job)
    if console.is_terminal:
        grid = Table(*HEADINGS, box=None)
        for row in table:
            grid.add_row(*map(Text, row))
        console.print(grid)
    else:
        for row in table:
            cells = (
                f"{name} {cell}" for name, cell in zip(HEADINGS[3:], row[3:], strict=True) if cell
            )
            console.print(
                ", ".join([f"{row[1] or 'no ranks'} on {row[0]}: {row[2]}", *cells]), soft_wrap=True
            )
    for node in job.nodes:
        if any(rank.rank == job.straggler for rank in node.ranks):
            who = f"rank {job.straggler} on {printable(node.host)}"
            text = f"straggler: {who}; the others keep waiting for it"
            console.print(text, style="yellow", soft_wrap=True)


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

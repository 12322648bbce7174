"""The table of `safelaunch-ctl status`."""

import io

from rich.console import Console

from safelaunch.ctl.status_view import rows, show
from safelaunch_agent.model.ctl_messages import JobAnswer, NodeView, RankVitals


def test_a_large_job_is_folded_but_for_its_straggler():
    nodes = tuple(
        NodeView(
            f"n{n}",
            "running",
            0.1,
            tuple(RankVitals(8 * n + r, "running", step=n) for r in range(8)),
        )
        for n in range(512)
    )
    table = rows(JobAnswer("", nodes=nodes, straggler=77))
    assert [row[:2] for row in table] == [
        ["n9", "rank 77"],
        ["n0, n1 and 510 more", "ranks 0-76,78-4095"],
    ]
    assert "0 to 511" in table[1]


def on_a_terminal(*nodes):
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, width=80, color_system=None)
    show(JobAnswer("", "running", nodes=nodes), console)
    return screen.getvalue().splitlines()[1:]


def test_the_table_fits_a_narrow_terminal():
    figures = 0.3, 12.5, 12000, 99.0, 2**33, 0.25
    waits = "rank 7 in barrier #4"
    ranks = tuple(RankVitals(n, "running", 1, *figures, waits, step_seconds=1.5) for n in (0, 1))
    _, first, _, waits = on_a_terminal(NodeView("gpu-node-001", "running", 0.1, ranks))
    assert (
        " ".join(first.split())
        == "gpu-node-001 rank 0 running 0.3 s 12.5 12000 1.50 s 99% 8192 MiB 25%"
    )
    assert waits == "ranks 0-1: waiting for rank 7 in barrier #4"


def test_a_hosts_name_stays_text():
    _, row = on_a_terminal(NodeView("[red]n\x1b[2J", "running", 0.1, (RankVitals(0, "running"),)))
    assert "[red]n" in row and "\x1b" not in row

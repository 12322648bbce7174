"""The judgements behind `--preflight` and `safelaunch-ctl status`."""

import io

import pytest
from msgspec.structs import replace
from rich.console import Console

from safelaunch.ctl.status_view import rows, show
from safelaunch_agent.diagnosis.failures.fitness import Facts, find_problems
from safelaunch_agent.model.ctl_messages import JobAnswer, NodeView, RankVitals

FIT = Facts("node", {"torch": "2.13.0"}, "train.py", "digest", 8, 8, 2**30, 1024)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"versions": {"torch": "2.4.1"}}, "has torch 2.4.1, and others 2.13.0"),
        ({"script_digest": None}, "cannot read train.py"),
        ({"script_digest": "other"}, "has another train.py"),
        ({"gpus": 7}, "has 7 GPU(s) for 8 rank(s)"),
        ({"gpus": 0}, "has 0 GPU(s)"),
        ({"shm_free": 64 * 2**20}, "64 MiB free in /dev/shm"),
        ({"descriptors": 256}, "allows 256 open files"),
        ({"unreachable": "at 127.0.1.1"}, "cannot be reached at 127.0.1.1"),
    ],
)
def test_the_odd_node_is_named_even_if_it_is_the_head(change, words):
    ((index, problem),) = find_problems([replace(FIT, **change), FIT, FIT])
    assert index == 0 and words in problem and "; " in problem


def test_a_cluster_without_gpus_is_fit():
    assert find_problems([replace(FIT, gpus=0)] * 2) == []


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
    ranks = tuple(RankVitals(n, "running", 1, *figures, "rank 7 in barrier #4") for n in (0, 1))
    _, first, _, waits = on_a_terminal(NodeView("gpu-node-001", "running", 0.1, ranks))
    assert (
        " ".join(first.split()) == "gpu-node-001 rank 0 running 0.3 s 12.5 12000 99% 8192 MiB 25%"
    )
    assert waits == "ranks 0-1: waiting for rank 7 in barrier #4"


def test_a_hosts_name_stays_text():
    _, row = on_a_terminal(NodeView("[red]n\x1b[2J", "running", 0.1, (RankVitals(0, "running"),)))
    assert "[red]n" in row and "\x1b" not in row

"""Unusual healthy scripts, under torchrun and under us: same code, output and files.

torchrun puts nothing into a rank, and costs an import of torch. So most scripts that need no torch
are compared with bare Pythons, unless TEST_ALWAYS_TORCHRUN is set.
"""

import os
import re
import shutil
import sys

import pytest

from cases.odd_scripts.catalogue import SCRIPTS
from harness import Nodes, without_torch

# Our warnings of a long wait; and lines of torch's, which have times and pids.
NOT_THE_SCRIPTS = (
    r"(?m)^(safelaunch: .*\n(  .*\n)*|(\[Gloo\] |USDT:).*\n|(\[rank\d\]:)?\[[EW]\d{3,4} .*\n)"
)
MAY_BE_WARNED_OF = re.compile("timeout|deadlock")
ALWAYS_TORCHRUN = bool(os.environ.get("TEST_ALWAYS_TORCHRUN"))
# Those that look at what a launcher hands down: streams, descriptors, children and variables.
ALSO_UNDER_TORCHRUN = {
    "output_in_order",
    "gets_the_lowest_descriptors",
    "runs_other_pythons",
    "maps_over_process_pools",
    "signal_storm",  # its child goes on until the rank is reaped
}


def launch(lab, module, name, folder):
    ranks = 3 if "pending" in name else 2
    command = sys.executable, "-m", module, "--standalone", f"--nproc-per-node={ranks}"
    return Nodes([lab.command(*command, SCRIPTS[name], name, cwd=folder)])


def start_bare(lab, name, folder):
    """As torchrun starts its ranks, which test_against_torchrun.py pins down."""
    command = sys.executable, "-u", SCRIPTS[name], name
    places = ({"RANK": rank, "WORLD_SIZE": "2"} for rank in "01")
    return Nodes(lab.command(*command, env=place, cwd=folder) for place in places)


def outcome(job, folder):
    codes = set(job.finish())
    lines = [line for line in re.sub(NOT_THE_SCRIPTS, "", job.output).splitlines() if line]
    lines.sort(key=lambda line: line.partition(":")[0] if line[0].isdigit() else "")  # by rank
    files = (each for each in folder.glob("**/*") if each.is_file())
    return codes, lines, {each.relative_to(folder): each.read_bytes() for each in files}


def as_case(name):
    needs_torch = ALWAYS_TORCHRUN or SCRIPTS[name].stem == "collectives"
    is_bare = not needs_torch and name not in ALSO_UNDER_TORCHRUN
    return pytest.param(name, is_bare, id=name, marks=[without_torch] * is_bare)


@pytest.mark.parametrize(("name", "is_bare"), list(map(as_case, SCRIPTS)))
def test_same_as_under_torchrun(lab, name, is_bare):
    lab.env["OMP_NUM_THREADS"] = "1"
    (theirs := lab.folder / "theirs").mkdir()
    (ours := lab.folder / "ours").mkdir()
    if is_bare:
        reference = start_bare(lab, name, theirs)
    else:
        reference = launch(lab, "torch.distributed.run", name, theirs)
    job = launch(lab, "safelaunch", name, ours)
    expected, seen = outcome(reference, theirs), outcome(job, ours)
    for torchruns in lab.temp.glob("torchelastic_*"):
        shutil.rmtree(torchruns)
    assert expected[0] == {0}
    assert seen == expected
    if name == "refuses_to_be_audited":  # as soon as a rank is asked where it stands
        assert all("watched only from outside" in each for each in job.notices)
    else:
        assert job.notices == [] or MAY_BE_WARNED_OF.search(name)

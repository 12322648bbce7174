"""Unusual healthy scripts, under the real torchrun and under us: same code, output and files."""

import re
import shutil
import sys

import pytest

from cases.odd_scripts.catalogue import SCRIPTS

# Our warnings of a long wait; and lines of torch's, which have times and pids.
NOT_THE_SCRIPTS = (
    r"(?m)^(safelaunch: .*\n(  .*\n)*|(\[Gloo\] |USDT:).*\n|(\[rank\d\]:)?\[[EW]\d{3,4} .*\n)"
)
MAY_BE_WARNED_OF = re.compile("timeout|deadlock")


def start(lab, module, name):
    (folder := lab.folder / module).mkdir()
    ranks = 3 if "pending" in name else 2
    command = sys.executable, "-m", module, "--standalone", f"--nproc-per-node={ranks}"
    env = {"OMP_NUM_THREADS": "1"}
    return lab.command(*command, SCRIPTS[name], name, env=env, cwd=folder), folder


def outcome(run, folder):
    code = run.finish()
    lines = [line for line in re.sub(NOT_THE_SCRIPTS, "", run.output).splitlines() if line]
    lines.sort(key=lambda line: line.partition(":")[0] if line[0].isdigit() else "")  # by rank
    files = (each for each in folder.glob("**/*") if each.is_file())
    return code, lines, {each.relative_to(folder): each.read_bytes() for each in files}


@pytest.mark.parametrize("name", SCRIPTS)
def test_same_as_under_torchrun(lab, name):
    theirs, ours = (start(lab, module, name) for module in ("torch.distributed.run", "safelaunch"))
    expected, seen = outcome(*theirs), outcome(*ours)
    for torchruns in lab.temp.glob("torchelastic_*"):
        shutil.rmtree(torchruns)
    assert expected[0] == 0
    assert seen == expected
    assert ours[0].notices == [] or MAY_BE_WARNED_OF.search(name)

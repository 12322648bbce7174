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


def observe(lab, module, name):
    ranks = 3 if "pending" in name else 2
    command = sys.executable, "-m", module, "--standalone", f"--nproc-per-node={ranks}"
    run = lab.command(*command, SCRIPTS[name], name, env={"OMP_NUM_THREADS": "1"})
    code = run.finish()
    lines = re.sub(NOT_THE_SCRIPTS, "", run.output).splitlines()
    lines.sort(key=lambda line: line.partition(":")[0] if line[:1].isdigit() else "")
    files = {each: each.read_bytes() for each in lab.folder.glob("out/**/*") if each.is_file()}
    shutil.rmtree(lab.folder / "out", ignore_errors=True)
    return run, (code, [line for line in lines if line], files)


@pytest.mark.parametrize("name", SCRIPTS)
def test_same_as_under_torchrun(lab, name):
    _, theirs = observe(lab, "torch.distributed.run", name)
    for leftover in lab.temp.glob("torchelastic_*"):
        shutil.rmtree(leftover)
    run, ours = observe(lab, "safelaunch", name)
    assert theirs[0] == 0
    assert ours == theirs
    assert run.notices == [] or MAY_BE_WARNED_OF.search(name)

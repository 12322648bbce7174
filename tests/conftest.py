import shutil
import signal
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "simulated_job", "gpu_lab")

from gpu_lab import Gpus  # noqa: E402
from harness import Lab  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def _signals_are_not_ignored():
    """A shell's `&` and nohup pass "ignore" down, and safelaunch would respect that."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def lab(tmp_path):
    """Every test that uses it also asserts that no process or temporary file is left."""
    lab = Lab(tmp_path, Path(tempfile.mkdtemp(prefix="lab-")))
    yield lab
    left = lab.leftovers()
    shutil.rmtree(lab.temp)
    for run in lab.runs:
        print(f"--- {run.process.args}\n{run.output[-6000:]}")
    assert left == []


@pytest.fixture
def gpus(lab):
    return Gpus(lab)


@pytest.fixture(params=["fresh", "forked"])
def both_starts(lab, request):
    """Runs a test once with fresh interpreters, and once with `--preload torch`."""
    if request.param == "forked":
        lab.env["SAFELAUNCH_PRELOAD"] = "torch"

import shutil
import signal
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "simulated_job", "gpu_lab")

from gpu_lab import Gpus  # noqa: E402
from harness import Lab, fresh_torch  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="only the pure tests, and those that are marked quick"
    )


def pytest_collection_modifyitems(config, items):
    """Whatever starts a process does so through `lab`, so a test without one is pure."""

    def is_slow(item):
        return "lab" in item.fixturenames and not item.get_closest_marker("quick")

    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[each for each in items if is_slow(each)])
        items[:] = [each for each in items if not is_slow(each)]


@pytest.fixture(scope="session", autouse=True)
def _signals_are_not_ignored():
    """A shell's `&` and nohup pass "ignore" down, and safelaunch would respect that."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def lab(tmp_path, request):
    """Every test that uses it also asserts that no process or temporary file is left."""
    lab = Lab(tmp_path, Path(tempfile.mkdtemp(prefix="lab-")))
    match request.node.get_closest_marker("torch", fresh_torch).args:
        case ("absent",):
            lab.hide_torch()
        case ("preloaded",):
            lab.preload_torch()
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
        lab.preload_torch()

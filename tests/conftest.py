import shutil
import signal
import tempfile
import zlib
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "simulated_job", "gpu_lab")

from gpu_lab import Gpus  # noqa: E402
from harness import Lab, fresh_torch  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="only the pure tests, and those that are marked quick"
    )
    parser.addoption("--all", action="store_true", help="also what CI has no time for")


def pytest_collection_modifyitems(config, items):
    """Whatever starts a process does so through `lab`, so a test without one is pure."""
    slow = [
        each
        for each in items
        if "lab" in each.fixturenames
        and (_is_on_older_slurm(each) or not each.get_closest_marker("quick"))
    ]
    was_chosen = config.getoption("keyword") or config.args_source is config.ArgsSource.ARGS
    if config.getoption("quick"):
        left_out = set(slow)
    elif config.getoption("all") or was_chosen:
        return
    else:
        left_out = set(_beyond_ci(slow))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [each for each in items if each not in left_out]


def _is_on_older_slurm(item):
    return "release" in item.fixturenames and item.callspec.params["release"] != "newest"


def _beyond_ci(items):
    """Long tests, and two in three cases of each test whose jobs import torch.

    SLURM's others all run on its newest release. On the rest, one case of those that are marked.
    """
    cases, sampled = {}, set()
    for item in items:
        test = item.nodeid.partition("[")[0]
        if item.get_closest_marker("long"):
            yield item
        elif "release" in item.fixturenames:
            sample = test, item.callspec.params["release"]
            if item.get_closest_marker("each_release") and sample not in sampled:
                sampled.add(sample)
            elif _is_on_older_slurm(item):
                yield item
        elif item.get_closest_marker("torch", fresh_torch).args != ("absent",):
            cases.setdefault(test, []).append(item)
    for test, own in cases.items():
        first = zlib.crc32(test.encode()) % min(len(own), 3)  # or all would skip the same fixtures
        yield from (each for each in own if each not in own[first::3])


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

"""Taking other threads' frames must start no garbage collection, which could freeze the rank."""

import re
import sys

import pytest

from harness import ROOT

PROBE = """
    import gc, sys, threading
    from safelaunch_agent.rank.evidence import live_frames

    stop, inside = threading.Event(), []
    for _ in range(50):
        threading.Thread(target=stop.wait, daemon=True).start()

    # The audit event comes as the call begins, with the collector as the call will find it.
    sys.addaudithook(lambda event, _: "sys._current" in event and inside.append(gc.isenabled()))
    for enabled in (True, False):
        (gc.enable if enabled else gc.disable)()
        assert len(live_frames.frames()) == 51 and live_frames.exceptions() is not None
        assert gc.isenabled() == enabled
    print(inside)
"""


@pytest.mark.quick
def test_the_collector_is_off_inside_and_as_it_was_afterwards(lab):
    run = lab.command(sys.executable, lab.script(PROBE))
    assert (run.finish(), run.output) == (0, f"{[False] * 4}\n")


WALKED_WHILE_RETURNING = """
    import gc, os, sys, threading, time
    from safelaunch_agent.rank.evidence import live_frames, positions

    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(0)

    def wander():
        while True:
            descend(30)
            (lambda a=None, b=None, c=None: [time.sleep(0) for _ in range(3)])()

    def let_the_other_run(phase, _):
        if threading.get_ident() != other.ident:
            time.sleep(0.0001)

    other = threading.Thread(target=wander, daemon=True)
    other.start()
    gc.set_threshold(3)
    gc.callbacks.append(let_the_other_run)  # as a tensor's finalizer does
    for _ in range(100):
        stack = live_frames.stack_of(other.ident) + positions.of_threads()[other.ident].frames
        for frame in stack:
            assert frame.f_code.co_filename in (__file__, threading.__file__)
            assert isinstance(live_frames.variables_of(frame).get("depth", 0), int)
    os._exit(0)
"""


def test_a_thread_may_return_while_its_stack_is_walked(lab):
    run = lab.command(sys.executable, lab.script(WALKED_WHILE_RETURNING))
    assert (run.finish(), run.output) == (0, "")


def test_no_other_module_walks_a_frame_that_may_be_another_threads():
    for file in (ROOT / "agent/safelaunch_agent/rank").rglob("*.py"):
        lines = [] if file.name == "live_frames.py" else file.read_text().splitlines()
        for line in lines:
            is_own = re.search(r"_getframe\(|own_frame\(|tb_frame", line)
            assert is_own or not re.search(r"\.f_back|f_locals|walk_stack|_current_frames", line)

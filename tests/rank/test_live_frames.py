"""Taking other threads' frames must start no garbage collection, which could freeze the rank."""

import sys

import pytest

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

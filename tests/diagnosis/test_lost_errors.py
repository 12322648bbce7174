"""Real ranks that wait after an error that they never got, or that end without a word."""

import os
import signal
import sys

import pytest

from harness import Nodes, line_of, without_torch

pytestmark = without_torch

PREAMBLE = """
    import multiprocessing, queue, threading, traceback
    from concurrent.futures import ThreadPoolExecutor
    def produce():
        raise KeyError("label")
    def logged():
        try:
            produce()
        except KeyError:
            traceback.print_exc()
"""
LOSSES = {
    "q = multiprocessing.Queue(); q.put(threading.Lock())": "gone on: TypeError: cannot pickle",
    "threading.Thread(target=logged).start()": "in produce and gone on: KeyError: 'label'",
    "ThreadPoolExecutor().submit(produce)": "its future at .* in produce: KeyError: 'label'",
}


@pytest.mark.parametrize(("loss", "words"), LOSSES.items())
def test_the_warning_and_the_verdict_quote_the_error(lab, loss, words):
    run = lab.launch("--hang-timeout=6", lab.script(f"{PREAMBLE}    {loss}; queue.Queue().get()"))
    assert run.finish() == 1
    run.expect(f"safelaunch: warning: .*{words}")
    run.expect(f"safelaunch: root cause: .*{words}")


def test_the_error_of_a_future_that_was_read_is_not_quoted(lab):
    script = lab.script(f"""{PREAMBLE}
    ThreadPoolExecutor().submit(produce).exception()
    try:
        ThreadPoolExecutor().submit(produce).result()
    except KeyError as error:
        print([each.name for each in traceback.extract_tb(error.__traceback__)])
    queue.Queue().get()
    """)
    run = lab.launch("--hang-timeout=2", script)
    assert run.finish() == 1 and "KeyError" not in run.output
    if sys.version_info >= (3, 11):
        assert "['<module>', 'result', '__get_result', 'run', 'produce']" in run.output


def test_a_rank_that_is_killed_has_its_last_place(lab):
    script = lab.script("""
        import os, time
        def fill_memory():
            print("pid", os.getpid()); time.sleep(600)
        fill_memory()
    """)
    run = lab.launch("--hang-warning=2", script)
    run.expect("warning: .* in fill_memory")  # so it has beaten there
    os.kill(int(run.expect(r"pid (\d+)\n")[0]), signal.SIGKILL)
    assert run.finish() == 137
    run.expect(rf"last seen at \S+{line_of(script, 'sleep')}in fill_memory, [\d.]+ s before")
    assert "time.sleep(600)" in Nodes([run]).diagnosis


def test_a_source_file_that_cannot_be_read_does_not_hold_the_verdict(lab):
    """Opening a named pipe blocks, as a hung mount does."""
    os.mkfifo(source := lab.folder / "model.py")
    script = lab.script(f"""
        import os
        exec(compile("os.abort()", {str(source)!r}, "exec"))
    """)
    run = lab.launch(script)
    assert run.finish() == 134
    assert 'model.py", line 1' in Nodes([run]).diagnosis


def test_a_source_file_that_hangs_costs_no_other_file_its_lines(lab):
    os.mkfifo(source := lab.folder / "model.py")
    script = lab.script(f"""
        import os
        def crash():
            os.abort()  # beneath the file that hangs
        exec(compile("crash()", {str(source)!r}, "exec"))
    """)
    run = lab.launch(script)
    assert run.finish() == 134
    assert "beneath the file that hangs" in Nodes([run]).diagnosis

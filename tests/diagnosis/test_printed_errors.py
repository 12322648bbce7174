"""Tracebacks as scripts print them, and which of them explains an end."""

import pytest

from safelaunch_agent.diagnosis.failures.printed_errors import find_last_error, find_the_dead
from safelaunch_agent.model.incidents import Cause

PLAIN = """Traceback (most recent call last):
  File "train.py", line 9, in <module>
    step()
  File "train.py", line 4, in step
    labels[4711]
    ~~~~~~^^^^^^
IndexError: label 4711
"""
IN_THREAD = """Exception in thread prefetch:
Traceback (most recent call last):
  File "/usr/lib/python3.11/threading.py", line 1045, in _bootstrap_inner
    self.run()
  File "data.py", line 7, in fill
OSError: no shard
"""
FORMS = {
    "plain": PLAIN,
    "tagged by torch": "".join(f"[rank12]: {line}\n" for line in PLAIN.splitlines()),
    "after a progress bar": f"\r 10%|#   | 1/10{PLAIN}",
    "coloured": PLAIN.replace("IndexError", "\x1b[1;35mIndexError\x1b[0m"),
    "chained": f"{IN_THREAD}\nDuring handling of the above exception, another occurred:\n\n{PLAIN}",
    "with a farewell": f"{PLAIN}aborting the job\n",
}


@pytest.mark.parametrize("stderr", FORMS.values(), ids=FORMS)
def test_the_last_exception_is_read(stderr):
    error = find_last_error(stderr, 0.1, 1)
    assert error.text == "IndexError: label 4711"
    assert [(each.line, each.source) for each in error.frames] == [
        (9, "step()"),
        (4, "labels[4711]"),
    ]


@pytest.mark.parametrize(
    ("stderr", "silence", "returncode"),
    [
        (PLAIN + "step done\n" * 20, 0, 1),
        (PLAIN, 60, 1),
        (PLAIN, 5, -9),
        (PLAIN[:60], 0, 1),
        ("", 0, 1),
    ],
    ids=["it trained on", "long ago", "killed later", "cut short", "nothing"],
)
def test_one_that_the_script_has_outlived_explains_nothing(stderr, silence, returncode):
    assert find_last_error(stderr, silence, returncode) is None


def test_a_victim_with_such_a_hook_is_still_a_victim():
    lost = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
    stderr = PLAIN.replace("IndexError: label 4711", lost)
    assert find_last_error(stderr, 0, 1).kind is Cause.LOST_PEER


def test_only_a_threads_traceback_is_a_dead_thread():
    (dead,) = find_the_dead(PLAIN + IN_THREAD + "step done\n" * 100 + PLAIN)
    assert (dead.title, str(dead.frames[-1])) == (
        "prefetch, which has died of OSError: no shard",
        "data.py:7 in fill",
    )


DROPPED = """Traceback (most recent call last):
  File "/usr/lib/python3.11/multiprocessing/queues.py", line 244, in _feed
TypeError: cannot pickle
"""


def test_a_dropped_batch_counts_whatever_has_followed_and_the_scripts_own_error_only_if_recent():
    stderr = DROPPED + "step done\n" * 3 + PLAIN

    def errors(last_is_recent):
        return [each.died_of for each in find_the_dead(stderr, last_is_recent)]

    assert errors(False) == ["TypeError: cannot pickle"]
    assert errors(True) == ["TypeError: cannot pickle", "IndexError: label 4711"]

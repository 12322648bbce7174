"""The last screen of every kind of ending. After a change, read the whole file through again."""

import os
from pathlib import Path

import endings

from safelaunch_agent.model.incidents import MOST_LINES, Cause, Incident
from safelaunch_agent.model.stacks import Frame

EXPECTED = Path(__file__).with_name("endings.txt")


def test_every_ending_reads_as_expected():
    verdicts = [*endings.failures(4), *endings.hangs(4)]
    text = "\n".join(f"# {name}\n{verdict.describe()}\n" for name, verdict in verdicts)
    if os.environ.get("TEST_REWRITE_ENDINGS"):
        EXPECTED.write_text(text)
    assert text == EXPECTED.read_text(), "TEST_REWRITE_ENDINGS=1 rewrites the file"


def test_in_a_large_job_each_fits_on_a_screen_and_has_its_advice():
    say_it_all = "an exception", "an exit code", "a hook that exits", "a failed check"
    for name, verdict in [*endings.failures(16), *endings.hangs(1024)]:
        lines = verdict.describe().splitlines()
        assert len(lines) <= 25 and max(map(len, lines)) < 300, name
        needs_none = name in say_it_all or verdict.outcome == "stopped"
        assert lines[-1].startswith("  try: ") != needs_none, name


def test_however_much_is_known_the_innermost_line_and_the_advice_stay():
    frames = tuple(Frame("train.py", line, "f", "f()") for line in range(40))
    details = tuple(map(str, range(40)))
    text = Incident(Cause.HANG, "a", "b", frames=frames, details=details, advice="c").in_full()
    assert len(text.splitlines()) == MOST_LINES
    assert "line 39" in text and text.endswith("try: c")

"""Which files an exception is about."""

import traceback

from safelaunch_agent.rank.ending import error_paths


def test_the_source_files_of_a_quoted_traceback_are_not_among_them(tmp_path):
    missing = tmp_path / "no" / "model.pt"
    try:
        missing.write_bytes(b"")
    except OSError:
        relayed = RuntimeError(f"rank 1 has failed:\n{traceback.format_exc()}")
    assert list(error_paths.find([relayed]).named) == [str(missing)]

"""Which exceptions came from outside: as the rank holds them, and as it prints them."""

import errno
import http.client
import multiprocessing.connection
import socket
import subprocess
import sys
import traceback
import urllib.error

import pytest

from harness import without_torch
from safelaunch_agent.diagnosis.failures.printed_errors import find_last_error
from safelaunch_agent.rank.ending.errors import summarise

STALE, REFUSED = (errno.ESTALE, "Stale file handle"), (errno.ECONNREFUSED, "Connection refused")
LOST_PEER = "[gloo/transport/tcp/pair.cc:547] Connection closed by peer"


def raised(error, cause=None, context=None):
    try:
        raise error
    except BaseException:
        error.__context__ = context and raised(context)
        if cause:
            error.__cause__ = raised(cause)
    return error


def printed(error):
    return "".join(traceback.format_exception(error))


def named(name, *words):
    return type(name, (Exception,), {"__module__": "library.errors"})(*words)


def http_error(status):
    return urllib.error.HTTPError("http://data", status, "no", None, None)


def lost_worker():
    ours, theirs = multiprocessing.connection.Pipe()
    theirs.close()
    with ours, pytest.raises(BrokenPipeError) as caught:
        ours.send("index")
    return caught.value


OUTSIDE = {
    "refused": ConnectionRefusedError(),
    "timeout": TimeoutError("timed out"),
    "stale": OSError(*STALE),
    "I/O": OSError(errno.EIO, "Eingabe-/Ausgabefehler"),
    "no route": OSError(errno.EHOSTUNREACH, "No route to host"),
    "no name": socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution"),
    "cut short": http.client.IncompleteRead(b""),
    "half a download": urllib.error.ContentTooShortError("incomplete", None),
    "slow command": subprocess.TimeoutExpired("fetch", 5),
    "503": http_error(503),
    "429": http_error(429),
    "a library's type": named("ReadTimeout"),
    "a library's status": named("HTTPStatusError", "Server error '502 Bad Gateway' for url"),
    "S3": named("ClientError", "An error occurred (SlowDown) when calling PutObject"),
    "Rust": named("SafetensorError", "I/O error: Stale file handle (os error 116)"),
    "torch.save": RuntimeError("PytorchStreamWriter failed writing file data/0: file write failed"),
    "gloo": RuntimeError("Gloo connectFullMesh failed with [gloo/transport/tcp/pair.cc:144]"),
    "reason": urllib.error.URLError(OSError(*REFUSED)),
    "cause": raised(ValueError("no data"), cause=OSError(*STALE)),
    "context": raised(KeyError(), context=raised(ValueError(), cause=OSError(*REFUSED))),
}
OWN = {
    "value": ValueError("Connection refused: timeout, Stale file handle"),
    "words": RuntimeError("bad config\nTimeoutError: 30"),
    "missing": FileNotFoundError(errno.ENOENT, "No such file", "[Errno 5]"),
    "forbidden": PermissionError(errno.EACCES, "Permission denied"),
    "404": http_error(404),
    "a number": ValueError("got 503 rows"),
    "a like name": named("TimeoutSettingError"),
    "gloo's sizes": RuntimeError("[gloo/transport/tcp/pair.cc:456] op.preamble.length <= nbytes"),
    "a collective in its wake": raised(RuntimeError(LOST_PEER), context=ValueError()),
    "its own worker": raised(RuntimeError("worker exited"), cause=lost_worker()),
}


def is_from_outside(error):
    return summarise(error, lambda trace: None).from_outside


@pytest.mark.parametrize("name", OUTSIDE | OWN)
def test_an_error_is_known_by_its_type_or_number(name):
    error = raised(error) if (error := (OUTSIDE | OWN)[name]).__traceback__ is None else error
    assert is_from_outside(error) == (name in OUTSIDE)
    earlier = printed(raised(TimeoutError("an earlier one, which it has got over")))
    assert find_last_error(earlier + printed(error), 0, 1).from_outside == (name in OUTSIDE)


def test_so_is_one_that_no_traceback_shows():
    class Away(ConnectionError):
        pass

    hidden = raised(ValueError(), context=Away())
    hidden.__suppress_context__ = True
    assert is_from_outside(hidden)
    assert is_from_outside(raised(SystemExit(1), context=OSError(*STALE)))
    hidden.__context__ = hidden
    assert not is_from_outside(hidden)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
@pytest.mark.parametrize("member", [OSError(*STALE), KeyError()], ids=["stale", "key"])
def test_a_group_is_looked_into(member):
    inner = raised(ExceptionGroup("reads", [raised(ValueError()), raised(member)]))  # noqa: F821
    group = raised(ExceptionGroup("tasks", [inner]))  # noqa: F821
    assert is_from_outside(group) == isinstance(member, OSError)


@without_torch
@pytest.mark.parametrize(("error", "may_pass"), [("TimeoutError", True), ("KeyError", False)])
def test_an_error_that_is_logged_before_a_bare_exit_counts(lab, error, may_pass):
    script = lab.script(f"""
        import logging, sys
        try:
            raise {error}
        except Exception:
            logging.exception("failed")
        sys.exit(1)
    """)
    run = lab.launch(script)
    assert run.finish() == 1 and "exited with code 1" in run.notices[-1]
    assert ("if the fault is transient" in run.output) == may_pass


@without_torch
@pytest.mark.parametrize("helper", ["threading.Thread", "multiprocessing.Process"])
@pytest.mark.parametrize(("error", "may_pass"), [("TimeoutError", True), ("KeyError", False)])
def test_so_does_one_that_has_ended_a_thread_or_a_child(lab, helper, error, may_pass):
    script = lab.script(f"""
        import multiprocessing, threading

        def fetch():
            raise {error}

        if __name__ == "__main__":
            (helper := {helper}(target=fetch)).start()
            helper.join()
            raise RuntimeError("no batch has come")
    """)
    run = lab.launch(script)
    assert run.finish() == 1 and "no batch has come" in run.notices[-1]
    assert ("if the fault is transient" in run.output) == may_pass


def test_an_error_in_a_loaders_worker_keeps_its_origin(lab):
    script = lab.script("""
        import errno, urllib.error
        from torch.utils.data import DataLoader
        from safelaunch_agent.rank.ending.errors import summarise

        def read(error):
            raise error

        stale, busy = OSError(errno.ESTALE, ""), urllib.error.HTTPError("", 503, "", None, None)
        for error in stale, busy, OSError(errno.ENOENT, ""), ValueError("timeout"):
            try:
                list(DataLoader([0], num_workers=1, collate_fn=lambda _: read(error),
                                multiprocessing_context="fork"))
            except Exception as passed_on:
                print("outside:", summarise(passed_on, lambda trace: None).from_outside)
    """)
    run = lab.command(sys.executable, script)
    assert run.finish() == 0
    assert run.expect(r"outside: (\w+)", 4) == ["True", "True", "False", "False"]

"""Healthy scripts that use profilers, debuggers, test runners, loggers and the like."""

import asyncio
import builtins
import code
import contextlib
import cProfile
import doctest
import faulthandler
import importlib
import io
import logging.handlers
import multiprocessing
import os
import pstats
import queue
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import unittest
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from common import own_file, run, say

BEATS = 2.2  # long enough for two


def _square(number):
    return number * number


def mocks_the_standard_library():
    names = "time.sleep time.monotonic time.time os.write os.getpid os.fstat select.poll"
    with contextlib.ExitStack() as stack:
        mocks = [stack.enter_context(mock.patch(name)) for name in names.split()]
        stack.enter_context(mock.patch.object(builtins, "open", side_effect=AssertionError))
        threading.Event().wait(BEATS)
    say([each.call_count for each in mocks])


def leaves_its_mocks_on():
    for name in ("time.monotonic", "os.getpid", "socket.socket", "signal.signal", "json.loads"):
        mock.patch(name, side_effect=AssertionError).start()


def swaps_modules_everywhere():
    """As pyfakefs and freezegun do."""
    fake, swapped = mock.Mock(), []
    for module in [each for each in sys.modules.values() if each is not threading]:
        for name, value in list(getattr(module, "__dict__", {}).items()):
            is_module = isinstance(value, type(sys)) and value.__name__ in ("os", "time", "select")
            if is_module or value is threading._time:
                swapped.append((module, name, value))
    for module, name, _ in swapped:
        vars(module)[name] = fake
    threading.Event().wait(BEATS)
    for module, name, value in swapped:
        vars(module)[name] = value
    say(fake.mock_calls)


def own_modules():
    folder = own_file("modules")
    folder.mkdir()
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    for name in ("zmq", "msgspec", "psutil"):
        (folder / f"{name}.py").write_text("OWN = True\n")
        importlib.invalidate_caches()
        say(importlib.import_module(name).OWN)
    time.sleep(BEATS)


def uses_the_libraries_that_we_use():
    import msgspec
    import zmq

    class Point(msgspec.Struct):
        x: int

    say(msgspec.json.decode(b'{"x": 1}', type=Point), msgspec.__spec__.loader.name)
    zmq.Context.instance().destroy()
    time.sleep(BEATS)


def forgets_its_modules():
    for name in list(sys.modules):
        if name.partition(".")[0] not in (*sys.stdlib_module_names, "__main__"):
            del sys.modules[name]
    sys.meta_path[:] = [each for each in sys.meta_path if isinstance(each, type)]
    time.sleep(BEATS)


def profiles_itself():
    with cProfile.Profile() as profile:
        time.sleep(BEATS)
        _square(3)
    say([calls[0] for key, calls in pstats.Stats(profile).stats.items() if key[2] == "_square"])


def samples_itself_on_a_timer():
    samples = []
    signal.signal(signal.SIGPROF, lambda number, frame: samples.append(frame))
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    while len(samples) < 100:
        _square(3)
    signal.setitimer(signal.ITIMER_PROF, 0)


def traces_every_thread():
    called = set()
    threading.settrace(lambda frame, *_: called.add(frame.f_code.co_name))
    sys.settrace(lambda frame, *_: called.add(frame.f_code.co_name))
    time.sleep(BEATS)
    _square(3)
    sys.settrace(None)
    say(called)


def traces_its_memory():
    tracemalloc.start(10)
    kept = bytes(10**6)
    time.sleep(BEATS)
    say(tracemalloc.take_snapshot().statistics("lineno")[0].size > len(kept))


def refuses_to_be_audited():
    def refuse(event, arguments):
        if event.startswith(("socket.", "sys._current", "ctypes.")):
            raise PermissionError(event)

    sys.addaudithook(refuse)
    time.sleep(BEATS)


def dumps_its_own_stacks():
    with own_file("stacks").open("w+") as file:
        faulthandler.enable(file)
        faulthandler.register(signal.SIGUSR2, file, all_threads=False)
        signal.raise_signal(signal.SIGUSR2)
        faulthandler.disable()
        faulthandler.unregister(signal.SIGUSR2)


def steps_through_pdb():
    import pdb

    shown = io.StringIO()
    commands = io.StringIO("step\nstep\nargs\ncontinue\n")
    pdb.Pdb(stdin=commands, stdout=shown, nosigint=True, readrc=False).run("_square(4)", globals())
    say("number = 4" in shown.getvalue())


def runs_unittest():
    class Test(unittest.TestCase):
        def test_exit(self):
            with self.assertRaises(SystemExit) as caught:
                sys.exit(2)
            self.assertEqual(caught.exception.code, 2)

    runner = unittest.TextTestRunner(io.StringIO(), buffer=True, warnings="error")
    result = runner.run(Test("test_exit"))
    sys.exit(not result.wasSuccessful())


def runs_pytest_and_forgives_it():
    import pytest

    sys.dont_write_bytecode = True
    test = own_file("test").with_suffix(".py")
    test.write_text(f"import time\ndef test(capfd): time.sleep({BEATS}); assert 0\n")
    with contextlib.redirect_stdout(io.StringIO()):
        outcome = pytest.main([str(test), "-p", "no:cacheprovider", "--noconftest"])
    say(outcome)


def runs_doctest():
    test = doctest.DocTestParser().get_doctest(">>> 1 + 1\n2\n", {}, "sum", None, 0)
    say(doctest.DocTestRunner().run(test))


def runs_cells_like_a_notebook():
    console = code.InteractiveConsole()
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(SystemExit):
        for cell in ("x = 1", "x / 0", "def (", "raise SystemExit(9)"):
            console.push(cell)
    say(type(sys.last_value).__name__)


def tees_its_output():
    tee = subprocess.Popen(["tee", own_file("log")], stdin=subprocess.PIPE)
    saved = os.dup(1)
    os.dup2(tee.stdin.fileno(), 1)
    say("through tee")
    os.dup2(saved, 1)
    tee.communicate()


def logs_through_a_queue():
    records = queue.Queue()
    listener = logging.handlers.QueueListener(records, logging.FileHandler(own_file("log")))
    logging.basicConfig(level=0, handlers=[logging.handlers.QueueHandler(records)])
    logging.captureWarnings(True)
    warnings.simplefilter("always")
    listener.start()
    logging.info("before")
    time.sleep(BEATS)
    listener.stop()


def replaces_its_streams():
    class Sink:
        write = own_file("sink").open("w", buffering=1).write

        def flush(self):
            pass

    sys.stdout = sys.stderr = Sink()
    time.sleep(BEATS)


def maps_over_process_pools():
    for method in ("fork", "spawn", "forkserver"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
            with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                say(list(pool.map(_square, range(3))))


def runs_an_event_loop():
    async def main():
        woken = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, woken.set)
        child = await asyncio.create_subprocess_exec("kill", "-USR1", str(os.getpid()))
        await woken.wait()
        say(await child.wait())

    asyncio.run(main())


if __name__ == "__main__":
    run(globals())

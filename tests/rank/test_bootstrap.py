"""To a script, the bootstrap looks like plain Python but for two variables."""

import os
import signal
import sys
import venv

import pytest

from harness import without_torch

INTROSPECT = """
    import multiprocessing, os, pickle, signal, sys, threading, traceback, warnings

    class Config:
        pass

    def in_child(config):
        print("child", __name__, type(config).__module__, sys.argv[1:], flush=True)

    def fail():
        raise ValueError("for the traceback")

    if __name__ == "__main__":
        print(sorted(globals()), __file__, __spec__ and __spec__.name, type(__loader__))
        print(sys.argv, sys.orig_argv, sys.path, sys.flags)
        print([each for each in ("torch", "zmq") if each in sys.modules])
        print(threading.enumerate()[1:], signal.pthread_sigmask(signal.SIG_BLOCK, []))
        print([signal.getsignal(number) for number in range(1, 32)], type(sys.stdout.buffer))
        print(pickle.dumps(Config()), sys.excepthook is sys.__excepthook__)
        print(getattr(sys.modules.get("sitecustomize"), "OWNER", None))
        traceback.print_stack()
        warnings.warn("from the top", stacklevel=2)
        for method in ("spawn", "fork"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about forking with threads, which torch has too
                context = multiprocessing.get_context(method)
                child = context.Process(target=in_child, args=(Config(),))
                child.start()
            child.join()
        fail()
"""


@pytest.mark.parametrize("target", [["pkg/main.py"], ["-m", "pkg.main"]], ids=["file", "module"])
@pytest.mark.parametrize("own_site", [False, True], ids=["plain", "own sitecustomize"])
@pytest.mark.parametrize("start", [[], ["--preload=json"]], ids=["fresh", "forked"])
def test_same_as_plain_python(lab, target, own_site, start):
    lab.script(INTROSPECT, "pkg/main.py")
    site = lab.script("OWNER = 'user'", "site/sitecustomize.py").parent
    env = {"PYTHONPATH": f"{site}::/nowhere"} if own_site else {}
    plain = lab.command(sys.executable, "-u", *target, "--lr", "3", env=env)
    ours = lab.command(sys.executable, "-m", "safelaunch", *start, *target, "--lr", "3", env=env)
    assert plain.finish() == ours.finish() == 1
    assert "for the traceback" in plain.lines[-1]
    assert ours.output.partition("safelaunch: root cause")[0] == plain.output


@without_torch
@pytest.mark.quick
def test_an_exception_that_was_caught_and_remembered_is_no_failure(lab):
    script = lab.script("""
        import code, sys
        code.InteractiveInterpreter().runsource("1 / 0")
        try:
            sys.exit(3)
        except SystemExit as stop:
            stop.code += 1
            print("caught", stop.code)
    """)
    run = lab.launch(script)
    assert run.finish() == 0
    assert "caught 4" in run.output


def test_an_interpreter_without_our_package_is_supervised_with_a_notice(lab):
    venv.create(lab.folder / "bare")
    script = lab.script("import os; print('rank', os.environ['RANK']); exit(6)")
    run = lab.launch(script, env={"PYTHON_EXEC": str(lab.folder / "bare/bin/python")})
    assert run.finish() == 6
    assert "rank 0" in run.lines and "supervised as processes" in run.notices[0]


@without_torch
def test_a_python_beneath_a_wrapper_is_watched(lab):
    script = lab.script("""
        import os, time
        print("ready", os.getpid(), flush=True)
        time.sleep(600)
    """)
    shell = f"{sys.executable} -c 'exit(3)'; {sys.executable} {script}; true"
    run = lab.launch("--heartbeat-timeout=2", "--no-python", "sh", "-c", shell)
    os.kill(int(run.expect(r"ready (\d+)")[0]), signal.SIGSTOP)
    assert run.finish() == 1
    assert "was stopped by a signal" in run.notices[-1]


@pytest.mark.parametrize(
    "call", ["os.execv(sys.executable, argv)", "os.execve(sys.executable, argv, os.environb)"]
)
@pytest.mark.usefixtures("both_starts")
def test_a_script_that_replaces_itself_is_still_watched(lab, call):
    script = lab.script(f"""
        import os, sys
        if not sys.argv[1:]:
            argv = [sys.executable, sys.argv[0], "again"]
            {call}
        print("sees", sys.path[1])
        raise ValueError("after the exec")
    """)
    run = lab.launch(script, env={"PYTHONPATH": "/own"})
    assert run.finish() == 1
    assert "sees /own" in run.lines and run.notices[-1].endswith("ValueError: after the exec")

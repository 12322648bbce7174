"""Healthy scripts that do odd things to their process."""

import atexit
import contextlib
import fcntl
import gc
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback

from common import own_file, rank, run, say

BEATS = 2.2  # long enough for two


def threads_and_garbage():
    def nap():
        time.sleep(0.2)

    def poll():
        while True:
            nap()

    for _ in range(200):
        threading.Thread(target=poll, daemon=True).start()
    gc.set_threshold(100)
    for _ in range(300):
        cycle = [threading.local()]
        cycle.append(cycle)
        del cycle
        time.sleep(0.01)


def switches_the_collector_off():
    gc.disable()
    time.sleep(BEATS)
    say(gc.isenabled())


def exit_passed_on():
    try:
        sys.exit(0)
    except SystemExit as error:
        say("caught", error.args)
        sys.exit(error)


def exit_as_attribute():
    class App:
        quit = sys.exit

    say(sys.exit, pickle.loads(pickle.dumps(sys.exit)) is sys.exit, sys.exit.__name__)
    App().quit(0)


def exit_misused():
    for arguments, keywords in [((1, 2), {}), ((), {"code": 1}), (((1, 2),), {}), (("text",), {})]:
        try:
            sys.exit(*arguments, **keywords)
        except (TypeError, SystemExit) as error:
            frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            say(repr(error), sys.version_info >= (3, 11) and frames)


def exit_code_as_property():
    class Done(SystemExit):
        code = property(lambda self: 0)

    raise Done(7)


def exits_in_threads():
    thread = threading.Thread(target=sys.exit, args=(3,))
    thread.start()
    thread.join()


def joins_every_thread():
    threading.Timer(0.5, say, ["timer"]).start()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
    say(threading.active_count())


def leaves_files_to_the_interpreter():
    global unclosed
    unclosed = own_file("unclosed").open("w")
    unclosed.write("from the script, ")
    atexit.register(unclosed.write, "and from its exit handler")


def runs_exit_handlers_itself():
    atexit.register(say, "handler")
    atexit._run_exitfuncs()
    time.sleep(BEATS)


def big_write():
    if rank == 0:
        sys.stdout.write(("x" * 79 + "\n") * 100_000)
    sys.exit()


def output_in_order():
    if rank == 0:
        print("buffer: one", end=" ")
        sys.stdout.buffer.write(b"two\n")
        print("descriptor: one", end=" ")
        os.write(1, b"two\n")
        print("child: one", end=" ")
        subprocess.run(["echo", "two"])
        print("stderr: one", end=" ")
        print("two", file=sys.stderr)
    sys.exit()


def closes_its_streams():
    for number in range(3):
        os.close(number)
    files = [own_file(f"stream{number}").open("w") for number in range(3)]
    time.sleep(BEATS)
    for file in files:
        file.write(str(file.fileno()))
        file.flush()
    os._exit(0)


def out_of_descriptors():
    threading.Timer(BEATS, say, ["saved"]).start()
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with contextlib.suppress(OSError):
        while True:
            os.open(os.devnull, os.O_RDONLY)


def closes_descriptors():
    os.closerange(3, 65536)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"mine")
        time.sleep(BEATS)
        say(os.pread(file.fileno(), 99, 0))


def takes_every_number_over():
    with own_file("reused").open("wb", buffering=0) as file:
        for name in os.listdir("/proc/self/fd"):
            if int(name) > 2:
                os.dup2(file.fileno(), int(name))
        time.sleep(BEATS)


def gets_the_lowest_descriptors():
    say([os.open(os.devnull, os.O_RDONLY) for _ in range(3)])


def holds_a_record_lock():
    with own_file("lock").open("w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        time.sleep(BEATS)
        probe = (
            f"import fcntl; fcntl.lockf(open({file.name!r}, 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        )
        say(subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode)


def sets_a_socket_timeout():
    socket.setdefaulttimeout(1e-6)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    time.sleep(BEATS)


def signal_storm():
    signal.signal(signal.SIGWINCH, lambda number, frame: None)
    subprocess.Popen(["sh", "-c", f"while kill -WINCH {os.getpid()}; do :; done 2>/dev/null"])
    time.sleep(1)


def waits_for_a_blocked_signal():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    os.kill(os.getpid(), signal.SIGUSR2)
    say(signal.sigwait([signal.SIGUSR2]))


def clears_its_surroundings():
    os.environ.clear()
    os.chdir("/")
    os.umask(0o777)
    sys.path.clear()
    sys.setrecursionlimit(40)
    time.sleep(BEATS)


def forks_and_waits_for_all():
    if not os.fork():
        sys.exit(5)
    with contextlib.suppress(ChildProcessError):
        while True:
            say(os.waitstatus_to_exitcode(os.wait()[1]))


def replaces_itself():
    if len(sys.argv) < 3:
        os.execve(sys.executable, [sys.executable, *sys.argv, "again"], os.environ)


def runs_other_pythons():
    for flags in ([], ["-I"], ["-W", "error", "-X", "dev"]):
        code = "import os, sys; print(len(os.listdir('/proc/self/task')), len(sys.path)); 1 / 0"
        done = subprocess.run([sys.executable, *flags, "-c", code], capture_output=True)
        say(done.returncode, done.stdout, done.stderr)


if __name__ == "__main__":
    run(globals())

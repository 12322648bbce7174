"""Starts real commands, follows their output, and checks that they leave nothing behind."""

import contextlib
import itertools
import json
import os
import re
import select
import socket
import subprocess
import sys
import textwrap
import threading
import uuid
from importlib import metadata
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
SAFELAUNCH = str(Path(sys.executable).with_name("safelaunch"))
TORCH = tuple(map(int, metadata.version("torch").split(".")[:2]))
HAS_RECORDER_FROM = (2, 8)
CTL = f"{SAFELAUNCH}-ctl"

# Only there to turn a hang into a failure. Whatever must not be waited out is set to 600 s.
PATIENCE = float(os.environ.get("TEST_PATIENCE", 120))

REMINDER = re.compile(r"safelaunch: (waiting for|\S+ waits for) ")

TORCH_PREAMBLE = """
import atexit, os, sys, threading, time
import torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""

_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_ports = itertools.count(10000 + 500 * _worker)  # below the ephemeral ones, which anyone may take


def free_port():
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("", port)):
            return port
    raise AssertionError


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


needs_recorder = pytest.mark.skipif(
    TORCH < HAS_RECORDER_FROM, reason="it has no flight recorder for gloo"
)

# Importing torch is most of what a test costs: 2 to 3 s of CPU in each rank.
# These marks say how a test's jobs get it. A test's own mark overrides its module's.
fresh_torch = pytest.mark.torch("fresh")  # the default: each process imports it
preloaded_torch = pytest.mark.torch("preloaded")  # once a node, where the start is not the point
without_torch = pytest.mark.torch("absent")  # no rank imports it, so the store gets a stand-in


class Run:
    """One command. stdout and stderr are read into `output` together, unless one is given."""

    def __init__(self, command, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        streams["stderr"] = subprocess.PIPE if "stdout" in options else subprocess.STDOUT
        # Linux shares the CPU out by session, and each rank has its own. In pytest's, all agents
        # together would get what one rank gets, and be late with their heartbeats.
        self.process = subprocess.Popen(
            [str(each) for each in command], start_new_session=True, **streams | options
        )
        self.raw = b""
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout or self.process.stderr as stream:
            while not self._closed:
                data = stream.read1()
                with self._changed:
                    self.raw += data
                    self._closed = not data
                    self._changed.notify_all()

    @property
    def output(self):
        return self.raw.decode(errors="replace")

    @property
    def lines(self):
        """Without the reminders that any wait earns on a busy machine."""
        return [line for line in self.output.splitlines() if not REMINDER.match(line)]

    @property
    def notices(self):
        return [line for line in self.lines if re.match(r"safelaunch: (?!event )", line)]

    @property
    def events(self):
        return [json.loads(each) for each in re.findall(r"safelaunch: event (.*)", self.output)]

    def expect(self, pattern, count=1):
        def found():
            return re.findall(pattern, self.output)

        with self._changed:
            self._changed.wait_for(lambda: len(found()) >= count or self._closed, PATIENCE)
        assert len(found()) >= count, f"no {pattern!r} in:\n{self.output}"
        return found()

    def signal(self, number):
        self.process.send_signal(number)

    def finish(self):
        """The exit code, once no process is left that could write any more."""
        with self._changed:
            assert self._changed.wait_for(lambda: self._closed, PATIENCE), f"hung:\n{self.output}"
        return self.process.wait(PATIENCE)


class Nodes(list):
    """The agents of one job."""

    def finish(self):
        return [run.finish() for run in self]

    @property
    def output(self):
        return "".join(run.output for run in self)

    @property
    def notices(self):
        return [notice for run in self for notice in run.notices]

    @property
    def verdict(self):
        """The last line, which must be the same on every node, with the host's name as HOST."""
        (line,) = {run.notices[-1] for run in self}
        return re.sub(rf"\b{re.escape(socket.gethostname())}\b", "HOST", line)

    @property
    def diagnosis(self):
        """The verdict with the lines beneath it, which must also be the same on every node."""
        (text,) = {run.output.rpartition("safelaunch: ")[2] for run in self}
        return text

    def times(self, event):
        return [each["time"] for run in self for each in run.events if each["event"] == event]


class Lab:
    """One test's folder, environment and processes."""

    def __init__(self, folder, temp):
        self.folder = folder
        self.temp = temp
        self.runs = []
        self.safelaunch = SAFELAUNCH
        self._mark = uuid.uuid4().hex
        ours = ("SLURM_", "PET_", "SAFELAUNCH_", "TORCHELASTIC_", "OMP_", "PYTHON")
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(ours)}
        self.env |= {"TMPDIR": str(temp), "TEST_MARK": self._mark}
        self.env["XDG_STATE_HOME"] = str(folder / ".state")
        self.env["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads would starve the other tests
        self.env["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")

    def script(self, source, name="script.py"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return path

    def torch_script(self, body):
        return self.script(TORCH_PREAMBLE + textwrap.dedent(body))

    def preload_torch(self):
        self.env["SAFELAUNCH_PRELOAD"] = "torch"

    def hide_torch(self):
        self.env["PYTHONPATH"] = str(CASES / "no_torch")

    def allow_any_time(self, *constants):
        """Lifts those of the agent's short limits that a busy machine could exceed."""
        lines = [f"#!{sys.executable}", "from safelaunch.main import main"]
        for each in constants:
            name = f"safelaunch_agent.{each}"
            lines += [f"import {name.rpartition('.')[0]}", f"{name} += 600"]
        launcher = self.script("\n".join([*lines, "main()"]), "patient/launcher")
        launcher.chmod(0o755)
        self.safelaunch = str(launcher)

    def plugin(self, group, name, source, attribute):
        """Installs an entry point in a folder, and returns the variables that make it visible."""
        module = self.script(source, "plugins/plugin.py")
        self.script("Name: plugin\nVersion: 1\n", "plugins/plugin-1.dist-info/METADATA")
        entry = f"[{group}]\n{name} = plugin:{attribute}\n"
        self.script(entry, "plugins/plugin-1.dist-info/entry_points.txt")
        return {"PYTHONPATH": str(module.parent)}

    def gate(self, name="gate"):
        """A named pipe: a script that reads it waits until the test calls `write_text`."""
        os.mkfifo(self.folder / name)
        return self.folder / name

    def command(self, *command, env=None, **options):
        run = Run(command, env=self.env | (env or {}), **{"cwd": self.folder} | options)
        self.runs.append(run)
        return run

    def launch(self, *arguments, **options):
        return self.command(self.safelaunch, *arguments, **options)

    def nodes(self, *arguments, count=2, **options):
        meeting = f"--nnodes={count}", f"--master-port={free_port()}"
        return Nodes(
            self.launch(*meeting, f"--node-rank={rank}", *arguments, **options)
            for rank in range(count)
        )

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def leftovers(self):
        """Ends the processes that it finds, all of which this test started."""
        left = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                left.append(" ".join(process.cmdline()))
                process.kill()
        # Python's multiprocessing leaves such a folder behind in any process that is killed.
        return left + [str(each) for each in self.temp.iterdir() if each.name[:5] != "pymp-"]


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_exit(*pids):
    """Of processes that are not our children. Neither a kill nor the end of output is one yet."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(int(pid))) as process:
            assert select.select([process], [], [], PATIENCE)[0], f"process {pid} is still running"


def assert_quiet(job):
    """A clean ending says nothing."""
    assert job.notices == []
    for noise in ("Traceback", "Broken pipe", "terminate called", "not called", "Exception"):
        assert noise not in job.output


def assert_attempts_wrote_in_turn(lab):
    """After `cases/shared_checkpoint.py`: a job of two nodes, and then one job of one."""
    sizes = (lab.folder / "checkpoint").read_text().split()
    assert sizes[sizes.index("1") :] == ["1"] * 40


def line_of(script, marker):
    """The place of the line that holds `marker`, as a report gives it."""
    lines = Path(script).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if marker in line]
    return f"{Path(script).name}:{number} "

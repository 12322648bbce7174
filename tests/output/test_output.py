"""What ranks print reaches its reader whole and at once, and no reader can harm the job."""

import collections
import contextlib
import fcntl
import json
import os
import pty
import re
import select
import shutil
import signal
import struct
import subprocess
import termios
from pathlib import Path

import psutil
import pytest

from harness import (
    CASES,
    PATIENCE,
    free_port,
    fresh_torch,
    preloaded_torch,
    wait_for_exit,
    without_torch,
)

pytestmark = without_torch

FLOOD = """
    import os, sys
    for _ in range(2000):
        print("x" * 999)
    open("flooded" + os.environ["RANK"], "w").close()
"""


@fresh_torch
def test_chatty_ranks(lab):
    lab.allow_any_time("output.relay.HOLD")
    run = lab.launch("--nproc-per-node=4", CASES / "chatty_ranks.py")
    assert run.finish() == 0
    assert sum(bool(re.fullmatch(r"rank \d step \d+", line)) for line in run.lines) == 800
    assert run.raw.endswith(b"\rprogress 4/5\rprogress 5/5\n")


@pytest.mark.parametrize("tee", ["0", "3"])
def test_prints_of_several_lines_and_pieces_stay_whole(lab, tee):
    lab.allow_any_time("output.relay.HOLD")
    script = lab.script("""
        for step in range(3000):
            print("one\\ntwo", step, "end", flush=step % 2)
    """)
    run = lab.launch("--nproc-per-node=3", f"--tee={tee}", script)
    assert run.finish() == 0
    assert len(run.lines) == 18000
    assert all(re.fullmatch(r"(\[default\d\]:)?(one|two \d+ end)", line) for line in run.lines)


@pytest.mark.parametrize("tee", ["0", "3"])
def test_unfinished_lines_show_at_once_and_bytes_pass_unchanged(lab, tee):
    gate = lab.gate()
    script = lab.script(f"""
        import os, sys
        if os.environ["RANK"] == "0":
            sys.stdout.write("working...")
            open("{gate}").read()
            sys.stdout.buffer.write(b"\\xff\\x00\\x1b[0m")
    """)
    run = lab.launch("--nproc-per-node=2", f"--tee={tee}", script)
    run.expect(r"working\.\.\.")
    gate.write_text("")
    assert run.finish() == 0
    assert run.raw.removeprefix(b"[default0]:") == b"working...\xff\x00\x1b[0m"


def test_a_terminal_stays_a_terminal(lab):
    controller, terminal = pty.openpty()
    script = lab.script(
        "import sys; print(sys.stdin.isatty(), sys.stdout.isatty(), file=sys.stderr)"
    )
    run = lab.launch("--nproc-per-node=2", script, stdin=terminal, stdout=terminal)
    assert run.finish() == 0
    assert run.lines == ["True True"] * 2
    os.close(controller)
    os.close(terminal)


@pytest.mark.parametrize("options", [[], ["--local-ranks-filter=0", "--tee=3", "--log-dir=logs"]])
@fresh_torch
def test_a_debugger_prompts_on_any_rank(lab, options):
    script = CASES / "debugger_prompt.py"
    run = lab.launch("--nproc-per-node=2", *options, script, 1, stdin=subprocess.PIPE)
    with run.process.stdin as keyboard:
        for prompts, command in enumerate([b"p 'answer', 6 * 7\n", b"continue\n"], 1):
            run.expect(r"\(Pdb\)", prompts)
            keyboard.write(command)
            keyboard.flush()
    assert run.finish() == 0
    assert "('answer', 42)" in run.output and "resumed" in run.output


@preloaded_torch
def test_the_arrow_keys_work_in_torchs_debugger(lab):
    keyboard, terminal = os.openpty()
    script = lab.torch_script("dist.breakpoint()\npass")
    run = lab.launch(script, stdin=terminal, stdout=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    screen = b""
    for prompts, keys in enumerate([b"p 6 * 7\n", b"\x1b[A0\n", b"continue\n"], 1):
        while screen.count(b"(Pdb)") < prompts:
            assert select.select([keyboard], [], [], PATIENCE)[0], screen
            screen += os.read(keyboard, 4096)
        os.write(keyboard, keys)
    assert run.finish() == 0 and b"420" in screen
    os.close(keyboard)


def test_a_reader_that_stalls_holds_up_no_heartbeat_and_loses_nothing(lab):
    source, sink = os.pipe()
    script = lab.script("import time; time.sleep(5)")
    flood = lab.script(FLOOD, "flood.py")
    meeting = "--nnodes=2", f"--master-port={free_port()}", "--heartbeat-timeout=2"
    stalled = lab.launch(*meeting, "--tee=1", flood, stdout=sink)
    other = lab.launch(*meeting, "--node-rank=1", "--event-log-handler=console", script)
    os.close(sink)
    other.expect("rank reaped")
    assert not (lab.folder / "flooded0").exists()  # it is held back, not buffered
    with open(source, "rb") as reader:
        assert len(reader.readlines()) == 2000
    assert (stalled.finish(), other.finish()) == (0, 0)


def test_a_signal_ends_the_wait_for_a_reader(lab):
    source, sink = os.pipe()
    run = lab.launch("--tee=1", lab.script(FLOOD), stdout=sink)
    os.close(sink)
    with open(source, "rb", buffering=0) as reader:
        assert reader.read(1)
        run.signal(signal.SIGTERM)
        assert run.finish() == 143


def test_a_closed_pipe_costs_neither_the_job_nor_the_log(lab):
    source, sink = os.pipe()
    os.close(source)
    run = lab.launch("--tee=1", "--log-dir=logs", lab.script(FLOOD), stdout=sink)
    os.close(sink)
    assert run.finish() == 0
    (log,) = lab.folder.glob("logs/*/attempt_0/0/stdout.log")
    assert log.stat().st_size == 2000 * 1000


PLUGIN = """
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

    class FullDisk(DefaultLogsSpecs):
        def reify(self, envs):
            destinations = super().reify(envs)
            destinations.stdouts[0] = destinations.tee_stdouts[0] = "/dev/full"
            envs[0]["FROM_PLUGIN"] = "yes"
            return destinations
"""


@fresh_torch
def test_a_logs_plugin_that_logs_to_a_full_disk(lab):
    env = lab.plugin("torchrun.logs_specs", "full", PLUGIN, "FullDisk")
    script = lab.script("import os; print(os.environ['FROM_PLUGIN']); print('again')")
    run = lab.launch("--logs-specs=full", "--log-dir=logs", "--tee=1", script, env=env)
    assert run.finish() == 0
    assert [line for line in run.lines if "[" in line] == ["[default0]:yes", "[default0]:again"]
    assert run.notices == ["safelaunch: warning: /dev/full is incomplete: No space left on device"]


def test_output_that_exists_only_in_files_is_kept_and_pointed_to(lab):
    run = lab.launch("--redirects=3", "--no-python", "echo", "hidden")
    assert run.finish() == 0
    folder = Path(run.expect(r"are in (\S+)")[0])
    assert [each.read_text() for each in folder.glob("*/attempt_0/0/stdout.log")] == ["hidden\n"]
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("record(lambda: 1 / 0)()", "ZeroDivisionError: division by zero"),
        ("open(os.environ['TORCHELASTIC_ERROR_FILE'], 'w').write('{'); exit(1)", "with code 1"),
    ],
    ids=["@record", "half written"],
)
@fresh_torch
def test_error_files(lab, source, words):
    imports = "import os; from torch.distributed.elastic.multiprocessing.errors import record"
    env = {"TORCHELASTIC_ERROR_FILE": "agent.json"}
    assert lab.launch("--log-dir=logs", lab.script(f"{imports}; {source}"), env=env).finish() == 1
    assert len(list(lab.folder.glob("logs/*/attempt_0/0/error.json"))) == 1
    message = json.loads((lab.folder / "agent.json").read_text())["message"]
    assert message["message"].endswith(words) and message["errorCode"] == 1


@pytest.mark.parametrize(
    "call",
    [
        "os._exit(0)",
        "os.execvp('true', ['true'])",
        "os.execvpe('true', ['true'], os.environb)",
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 1)",
    ],
)
def test_an_unfinished_line_is_not_lost(lab, call):
    run = lab.launch("--nproc-per-node=2", lab.script(f"import os; print(end='half'); {call}"))
    assert (run.finish(), run.output) == (0, "halfhalf")


@pytest.mark.quick
def test_a_ranks_streams_keep_their_order_whoever_writes(lab):
    script = lab.script("""
        import os, sys
        for step in range(500):
            print(step, end=" ")
            os.write(2, b"native ")
            print("end", file=sys.stderr)
        os.system("echo child >&2; echo last")
    """)
    run = lab.launch(script)
    assert run.finish() == 0
    assert run.lines == [*(f"{step} native end" for step in range(500)), "child", "last"]


def test_a_crash_is_quoted_on_a_terminal_of_the_users_size(lab):
    controller, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 31, 117, 0, 0))
    script = lab.script("""
        import ctypes, os
        print(os.isatty(1), *os.get_terminal_size(2))
        ctypes.CDLL(None).__assert_fail(b"size > 0", b"kernel.c", 7, b"run")
    """)
    status = subprocess.call(
        [lab.safelaunch, script], stdout=terminal, stderr=terminal, env=lab.env, timeout=PATIENCE
    )
    os.close(terminal)
    shown = b""
    with open(controller, "rb", buffering=0) as screen, contextlib.suppress(OSError):
        while True:
            shown += screen.read(4096)
    assert status == 134 and shown.startswith(b"True 117 31\r\n")
    assert re.search(rb"root cause: .*SIGABRT: .*kernel.c:7: run: Assertion `size > 0' fail", shown)


@pytest.mark.parametrize("option", ["--tee=3", "--redirects=3", "--local-ranks-filter=0"])
def test_a_crash_is_quoted_wherever_stderr_leads(lab, option):
    shell = 'test $RANK = 0 && exec sleep 600; echo "libfoo gives up" >&2; kill -ABRT 0'
    run = lab.launch(
        "--nproc-per-node=2", "--log-dir=logs", option, "--no-python", "sh", "-c", shell
    )
    assert run.finish() == 134
    assert "  its last line of output: libfoo gives up" in run.lines


def test_a_reader_that_has_gone_ends_the_job_as_under_torchrun(lab):
    source, sink = os.pipe()
    os.close(source)
    run = lab.launch(lab.script("while True: print('more')"), stdout=sink)
    os.close(sink)
    assert run.finish() == 1
    assert "BrokenPipeError" in run.notices[-1]


def test_a_full_disk_behind_stdout_gets_one_warning(lab):
    with open("/dev/full", "w") as full:
        run = lab.launch(lab.script(FLOOD), stdout=full)
    assert run.finish() == 0
    assert len(run.lines) == 1 and run.lines[0].endswith("incomplete: No space left on device")


def test_a_descendant_that_is_kept_can_still_print(lab):
    gate = lab.gate()
    run = lab.launch("--keep-descendants", "--no-python", "sh", "-c", f"(cat {gate}; echo end) &")
    assert run.process.wait(PATIENCE) == 0
    kept = [each.pid for each in lab.processes()]
    gate.write_text("late ")
    assert (run.finish(), run.output) == (0, "late end\n")
    wait_for_exit(*kept)


def test_a_script_may_sync_its_log(lab):
    script = lab.script("""
        import os, sys
        os.fsync(sys.stdout)
        os.fdatasync(fd=2)
        try:
            os.fsync(os.pipe()[1])
        except OSError:
            print("but not another pipe")
    """)
    with open(lab.folder / "log", "w") as log:
        assert lab.launch(script, stdout=log).finish() == 0
    assert (lab.folder / "log").read_text() == "but not another pipe\n"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_on_a_terminal_unless_it_is_turned_off(lab, no_color):
    screen, terminal = pty.openpty()
    env = {"NO_COLOR": no_color, "TERM": "xterm"}
    run = lab.launch("--no-python", "false", env=env, stderr=terminal)
    assert run.finish() == 1
    assert os.read(screen, 4096).startswith(b"safelaunch: root" if no_color else b"\x1b[1;31msafe")
    os.close(screen)
    os.close(terminal)


@pytest.mark.quick
def test_the_metrics_file_ends_with_the_exit_code(lab):
    families = pytest.importorskip("prometheus_client.parser").text_string_to_metric_families
    job = lab.nodes(
        "--metrics-file=job.prom", "--max-restarts=1", "--no-python", "sh", "-c", "exit 7"
    )
    assert job.finish() == [7, 7]
    samples = [
        each
        for family in families((lab.folder / "job.prom").read_text())
        for each in family.samples
    ]
    values = {each.labels.get("phase", each.name): each.value for each in samples}
    assert values["finished"] == values["safelaunch_restarts"] == 1
    assert (values["running"], values["safelaunch_exit_code"]) == (0, 7)


@pytest.mark.parametrize(("length", "lines"), [(10_000, 300), (1_500_000, 2)])
@pytest.mark.parametrize("tee", ["0", "3"])
def test_long_lines_of_a_local_cluster_do_not_mix(lab, length, lines, tee):
    lab.allow_any_time("output.relay.HOLD")
    script = lab.script(f"""
        import os
        rank = int(os.environ["RANK"])
        open(f"gate{{rank % 2}}", "rw"[rank // 2]).close()
        for _ in range({lines}):
            print(str(rank) * {length})
    """)
    lab.gate("gate0"), lab.gate("gate1")
    source, sink = os.pipe()
    size = "--nnodes=2", "--nproc-per-node=2"
    run = lab.launch("--local-cluster", *size, f"--tee={tee}", script, stdout=sink)
    os.close(sink)
    with open(source) as reader:
        texts = (re.sub(r"^\[default\d\]:", "", line[:-1]) for line in reader)
        found = collections.Counter((len(text), *set(text)) for text in texts)
    assert run.finish() == 0
    assert found == {(length, rank): lines for rank in "0123"}


def test_a_line_of_a_local_cluster_does_not_continue_another_nodes(lab):
    first, second = lab.gate("gate0"), lab.gate("gate1")
    script = lab.script("""
        import os
        if (rank := os.environ["RANK"]) == "0":
            print(end="working...")
        print(open(f"gate{rank}").read())
    """)
    run = lab.launch("--local-cluster", "--nnodes=2", "--tee=3", script)
    run.expect("working")
    second.write_text("news")
    run.expect("news")
    first.write_text("done")
    assert run.finish() == 0
    assert run.lines == ["[default0]:working...", "[default0]:news", "[default0]:done"]


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_an_agent_that_is_lost_in_the_middle_of_a_line_holds_up_no_other(lab, number):
    script = lab.script("""
        import os, psutil, time
        if os.environ["RANK"] == "1":
            print(psutil.Process().parent().ppid(), "x" * 500_000)
        time.sleep(600)
    """)
    source, sink = os.pipe()
    options = "--local-cluster", "--nnodes=2", "--heartbeat-timeout=3"
    command = "sh", "-c", 'exec "$@" 2>&1', "sh", lab.safelaunch, *options, script
    run = lab.command(*command, stdout=sink)
    os.close(sink)
    with open(source, "rb") as reader:
        agent = psutil.Process(int(reader.read1(16).split()[0]))
        agent.send_signal(number)
        assert any(b"root cause" in line for line in reader)
        with contextlib.suppress(psutil.NoSuchProcess):
            agent.kill()
        reader.read()
    assert run.finish() != 0

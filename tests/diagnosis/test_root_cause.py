"""What the last screen and the report say of a failure."""

import json
import os
import re
import uuid
from pathlib import Path

import pytest

from harness import CASES, Nodes, free_port, fresh_torch, without_torch

pytestmark = without_torch

FAILS = """
    import os, sys, time

    def load():
        {fault}

    if os.environ["RANK"] == "1":
        {call}
    time.sleep(600)
"""


def failing(lab, fault, call="load()"):
    return lab.script(FAILS.format(fault=fault, call=call))


def test_the_exception_shows_on_every_node_despite_a_rank_filter(lab):
    meet = f"open('{lab.gate()}', 'rw'[int(os.environ['RANK'])]).close()"  # so that both start
    source = FAILS.replace("sys, time", f"sys, time; {meet}")
    script = lab.script(source.format(fault="import json; json.loads('{')", call="load()"))
    job = lab.nodes("--local-ranks-filter=5", script)
    assert job.finish() == [1, 1]
    assert "rank 1 on HOST: json.decoder.JSONDecodeError" in job.verdict
    assert re.findall(r'File "(.*)", line (\d+)', job.diagnosis) == [
        (str(script), "7"),
        (str(script), "4"),
    ]
    assert "affected: rank 0 had to be stopped" in job.diagnosis and "try: " not in job.diagnosis


def test_an_exception_that_became_an_exit_code_is_still_named(lab):
    call = "\n        ".join(["try: load()", "except Exception: sys.exit(3)"])
    job = lab.nodes(failing(lab, "raise KeyError('label')", call))
    assert job.finish() == [3, 3]
    assert job.verdict.endswith("rank 1 on HOST: KeyError: 'label'")


def test_an_exit_code_shows_the_line_that_gave_it(lab):
    script = failing(lab, "import atexit; atexit.register(time.sleep, 1); sys.exit(3)")
    job = lab.nodes(script)
    assert job.finish() == [3, 3]
    assert re.findall(r'File "(.*)", line (\d+)', job.diagnosis) == [
        (str(script), "7"),
        (str(script), "4"),
    ]


def test_the_interpreters_way_out_is_not_shown_as_the_place(lab):
    fault = "import threading; threading.Timer(1, int).start(); raise SystemExit(3)"
    job = lab.nodes(failing(lab, fault))
    assert job.finish() == [3, 3]
    assert "threading.py" not in job.diagnosis


def test_a_script_that_does_not_compile(lab):
    run = lab.launch(lab.script("x = 1\ndef broken(:\n"))
    assert run.finish() == 1
    assert "SyntaxError" in run.notices[-1]
    assert "line 2, in <module>\n      def broken(:" in run.output


@fresh_torch
def test_a_loader_workers_own_error_is_named(lab):
    script = lab.script("""
        from torch.utils.data import DataLoader
        next(iter(DataLoader(["/no/such/shard"], num_workers=1, collate_fn=lambda x: open(x[0]))))
    """)
    run = lab.launch("--preload=torch", script)
    assert run.finish() == 1
    assert run.notices[-1].endswith("No such file or directory: '/no/such/shard'")


@fresh_torch
def test_the_victims_are_listed_as_such(lab):
    job = lab.nodes(CASES / "uneven_inputs.py")
    assert job.finish() == [1, 1]
    assert re.search(r"affected: rank 0 lost a peer at \S+uneven_inputs.py:8", job.diagnosis)


@pytest.mark.quick
def test_a_segfault_shows_its_python_stack(lab):
    job = lab.nodes(failing(lab, "import ctypes; ctypes.string_at(0)"))
    assert job.finish() == [139, 139]
    assert "line 4, in load\n      import ctypes; ctypes.string_at(0)" in job.diagnosis


def test_a_ranks_text_stays_text(lab):
    script = failing(lab, r"raise ValueError('\x1b[2J[red]\udcff\rsafelaunch: forged')")
    job = lab.nodes("--local-ranks-filter=5", "--report=report.json", script)
    assert job.finish() == [1, 1]
    assert job.verdict.endswith(r"ValueError: \x1b[2J[red]\udcff\rsafelaunch: forged")
    assert (
        "\x1b"
        not in job.output
        + json.loads((lab.folder / "report.json").read_text())["root_cause"]["what"]
    )


@pytest.fixture
def small_cgroup():
    """A child of this process's own memory cgroup, with a limit of 400 MiB."""
    entries = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    parent, limit = (
        (f"memory/{entries['memory']}", "limit_in_bytes")
        if "memory" in entries
        else (entries[""], "max")
    )
    folder = Path(f"/sys/fs/cgroup/{parent}/test-{uuid.uuid4().hex}")
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a memory cgroup: {error}")
    try:
        if not (folder / f"memory.{limit}").exists():
            pytest.skip("the memory controller is not delegated to this cgroup")
        (folder / f"memory.{limit}").write_text(str(400 * 2**20))
        yield folder
    finally:
        folder.rmdir()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            "[b'x' * 2**20 * (1 + n % 2) for n in range(2000)]",
            r"ran out of memory \(limit 400 MiB, peak \d+ MiB\)",
        ),
        ("os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
    ],
    ids=["by the kernel", "by somebody else"],
)
def test_sigkill_is_out_of_memory_only_if_the_cgroup_says_so(small_cgroup, lab, fault, words):
    def enter():
        (small_cgroup / "cgroup.procs").write_text(str(os.getpid()))

    arguments = "--nnodes=2", f"--master-port={free_port()}"
    script = failing(lab, fault)
    job = Nodes(
        [
            lab.launch(*arguments, script),
            lab.launch(*arguments, "--node-rank=1", script, preexec_fn=enter),
        ]
    )
    assert job.finish() == [137, 137]
    assert re.search(f"rank 1 on HOST: {words}$", job.verdict)


@pytest.mark.quick
def test_the_report_has_every_attempt_and_every_rank(lab):
    gate = lab.gate()
    script = lab.script(f"""
        import os, time
        rank = int(os.environ["RANK"])
        open("{gate}", "rw"[rank]).close()
        if rank == 1:
            raise ValueError("diverged")
        time.sleep(600)
    """)
    job = lab.nodes("--report=out/report.json", "--max-restarts=1", script)
    assert job.finish() == [1, 1]
    (path,) = (lab.folder / "out").iterdir()
    report = json.loads(path.read_text())
    assert (report["format_version"], report["outcome"], report["exit_code"]) == (1, "failed", 1)
    assert report["root_cause"]["rank"] == 1 and report["root_cause"]["frames"][-1]["line"] == 5
    assert job[0].notices[-1].endswith(report["root_cause"]["summary"])
    assert len(report["attempts"]) == 2 and report["origin"]["whole_job"]
    for attempt in report["attempts"]:
        assert [each["event"] for each in attempt["timeline"]][:3] == [
            "running",
            "stopping",
            "closing",
        ]
        ends = [(each["returncode"], each["end"]) for each in attempt["ranks"]]
        assert ends == [(-15, "was killed by SIGTERM from safelaunch"), (1, "ValueError: diverged")]
        assert any(0 in each["ranks"] for each in attempt["stacks"])


def test_a_log_folder_gets_a_report_unasked(lab):
    job = lab.nodes("--log-dir=logs", "--no-python", "true")
    assert job.finish() == [0, 0] and job.output == ""
    reports = [json.loads(each.read_text()) for each in lab.folder.glob("logs/*/report.json")]
    assert sorted(len(each["attempts"][0]["ranks"]) for each in reports) == [1, 2]
    assert {each["outcome"] for each in reports} == {"succeeded"}


@pytest.mark.parametrize("path", [".", "/dev/null/report.json"])
def test_a_report_that_cannot_be_written_is_refused_at_the_start(lab, path):
    run = lab.launch(f"--report={path}", "--no-python", "echo", "ran")
    assert run.finish() == 2
    assert len(run.lines) == 1 and "--report" in run.output


def test_an_error_whose_words_begin_on_a_later_line(lab):
    run = lab.launch(lab.script(r"raise ValueError('\n\n  corrupt sample\nmore')"))
    assert run.finish() == 1 and run.notices[-1].endswith("ValueError: corrupt sample")

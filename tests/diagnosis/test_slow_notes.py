"""Slow jobs on real processes. A test waits for its note, and checks no figure that load moves."""

import json
import os
import re
import runpy
import sys

import pytest

from harness import CASES, CTL, Nodes, assert_quiet, line_of, preloaded_torch, without_torch

ANSWERS = runpy.run_path(str(CASES / "slow_answers.py"))["ANSWERS"]
SLOW_LOADER = """
    import safelaunch
    from torch.utils.data import DataLoader

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                end = time.monotonic() + 0.2 * rank
                while time.monotonic() < end: pass  # DECODE
                yield 0

    stop = torch.zeros(1)
    for step, _ in enumerate(DataLoader(Rows(), num_workers=1)):
        stop += os.path.exists("stop")
        dist.all_reduce(stop)
        safelaunch.heartbeat(step)
        if step == 3:
            print("training")
        if stop:
            break
"""


def name_of(lab, script):
    listing = lab.command(CTL, "list")
    assert listing.finish() == 0
    (name,) = re.findall(rf"(\w+) \(pid .*{script}", listing.output)
    return name


def ctl(lab, *arguments, code=0):
    run = lab.command(CTL, *arguments)
    assert run.finish() == code, run.output
    return run.output


@preloaded_torch
def test_a_note_reaches_all_who_listen_and_a_profile_shows_the_same(lab):
    script = lab.torch_script(SLOW_LOADER)
    options = "--slow-warning=4", "--report=report.json", "--metrics-file=metrics"
    job = lab.nodes(*options, "--on-event=cat >> events", script)
    job[0].expect(r"slow: rank 1 on \S+ costs the job \d+% of its time; it waits for data")
    name, place = name_of(lab, script), line_of(script, "DECODE").strip()

    status = json.loads(ctl(lab, "status", name, "--json"))
    assert status["straggler"] == 1 and "it waits for data" in status["slow"][0]
    assert all(each["ranks"][0]["step_seconds"] >= 0.1 for each in status["nodes"])

    text = ctl(lab, "profile", name, "--seconds=3", "--output=profile.json")
    assert re.search(r"rank 0 on .*: a step takes .*\n +\d+%  waiting for peers", text)
    assert re.search(r"rank 1 on .*\n +\d+%  data", text) and place in text
    saved = json.loads((lab.folder / "profile.json").read_text())
    frames = [each["name"] for each in saved["shared"]["frames"]]
    assert f"__iter__ ({place})" in frames and len(saved["profiles"]) == 4
    for each in saved["profiles"]:
        assert len(each["samples"]) == len(each["weights"]) > 0
    metrics = (lab.folder / "metrics").read_text()
    assert re.search(r'safelaunch_time_share{run="\w+",use="data"} 0\.\d', metrics)
    assert "safelaunch_step_seconds{" in metrics

    (lab.folder / "stop").touch()
    assert job.finish() == [0, 0]
    note = json.loads((lab.folder / "report.json").read_text())["slow"][0]
    assert (note["kind"], note["ranks"]) == ("data", [1])
    assert job[0].notices.count(f"safelaunch: slow: {note['summary']}") == 2
    assert job[1].notices == []
    events = [json.loads(each) for each in (lab.folder / "events").read_text().splitlines()]
    assert events[0]["event"] == "slow" and events[0]["slow"] == note
    assert note["summary"] in ctl(lab, "report", "report.json")


@pytest.mark.long
@preloaded_torch
@pytest.mark.parametrize("kind", ANSWERS)
def test_each_kind_in_a_real_job(lab, kind):
    style = "pipeline" if kind == "stage" else "ddp"
    arguments = CASES / "slow_job.py", kind, 1, 1, style, 90 if kind == "slower" else 600
    env = {"STEP_SECONDS": "0.1"}
    run = lab.launch("--nproc-per-node=2", "--slow-warning=20", *arguments, env=env)
    words = {"uneven": "is uneven", "slower": "has become slower", "stage": "pipeline stage"}
    _, names_rank, function = ANSWERS[kind]
    who = "rank 1 on" if names_rank else ""
    run.expect(rf"slow: {who}.*{words.get(kind, '')}.*\n(  .*\n)*.*{function or ''}")
    (lab.folder / "stop").touch()
    assert run.finish() == 0


@without_torch
def test_a_cause_that_sets_in_at_the_low_rate_gets_its_note(lab):
    script = lab.script("""
        import os, time, safelaunch
        from safelaunch_agent.rank.timing.sampler import Sampler

        spreads, spread_over = [0], Sampler.spread_over
        Sampler.spread_over = lambda *args: (spreads.append(args[1]), spread_over(*args))

        def get_batch():
            time.sleep(0.2 * (max(spreads) > 4))

        for step in range(10**6):
            get_batch()
            time.sleep(0.2 - time.monotonic() % 0.2)  # the pace holds on a busy machine too
            safelaunch.heartbeat(step)
            if os.path.exists("stop"):
                break
    """)
    run = lab.launch("--slow-warning=4", script)
    run.expect(r"slow: .*wait.* for data.*\n(  .*\n)*.*get_batch")
    (lab.folder / "stop").touch()
    assert run.finish() == 0


@without_torch
def test_without_instruments_a_neighbour_shows_from_outside(lab):
    cpu = min(os.sched_getaffinity(0))
    spin = f"import os\nos.sched_setaffinity(0, [{cpu}])\nwhile not os.path.exists('stop'): pass"
    script = lab.script(
        f"import os\nif os.environ['RANK'] == '1': exec({spin!r})\nelse: open('gate')"
    )
    gate, neighbour = lab.gate(), lab.command(sys.executable, "-c", spin)
    run = lab.launch("--nproc-per-node=2", "--no-instrument", "--slow-warning=4", script)
    run.expect(r"slow: rank 1 on .* up to \d+% of its time; it waits for a CPU\n.*waits for a CPU")
    (lab.folder / "stop").touch()
    gate.write_text("")
    assert run.finish() == neighbour.finish() == 0


@without_torch
def test_with_notes_off_a_profile_still_works(lab):
    script = lab.script("""
        import os, time, safelaunch
        def get_batch():
            time.sleep(0.05)
        print("training")
        for step in range(10**6):
            get_batch()
            safelaunch.heartbeat(step)
            if os.path.exists("stop"):
                break
    """)
    job = Nodes([lab.launch("--slow-warning=0", script)])
    job[0].expect("training")
    name = name_of(lab, script)
    assert re.search(r"%  data +get_batch", ctl(lab, "profile", name, "--seconds=5"))
    assert "the folder no does not exist" in ctl(lab, "profile", name, "--output=no/file", code=1)
    for seconds in ("0", "nan", "301"):
        assert "--seconds" in ctl(lab, "profile", name, f"--seconds={seconds}", code=2)
    (lab.folder / "stop").touch()
    assert job.finish() == [0]
    assert_quiet(job)


@without_torch
@pytest.mark.parametrize("seconds", ["1", "-5", "nan"])
def test_too_little_evidence_is_refused(lab, seconds):
    run = lab.launch(f"--slow-warning={seconds}", lab.script(""))
    assert run.finish() == 2 and "--slow-warning" in run.notices[-1]

"""Who could still wake a finished rank or its descendants, as tables of what was seen."""

import bisect
import itertools

import pytest

from safelaunch_agent.diagnosis.ranks.bystanders import Monitors, Program
from safelaunch_agent.diagnosis.ranks.holders import Holders
from safelaunch_agent.diagnosis.ranks.orphans import OrphanPatience, Orphans
from safelaunch_agent.diagnosis.ranks.wakers import Waiter, Waker
from safelaunch_agent.model.outlook import Hold
from safelaunch_agent.model.rank_messages import ThreadView
from safelaunch_agent.model.stacks import Frame, ThreadStack

THREAD, PROCESS, CLIENT, TIMER, OUTSIDE = Waker
RANK = 1
ids = itertools.count(100)


def thread(waker, *files, sleep=0.0, **view):
    """Its `files` are the user's if they have no folder."""
    paths = [f"/venv/site-packages/{each}" if "/" in each else each for each in files or ["a.py"]]
    frames = tuple(Frame(each, 1, "run") for each in ["/lib/python3.11/threading.py", *paths])
    number, view = next(ids), {"in_python_lock": waker is THREAD} | view
    waiter = Waiter(RANK, number, waker, sleep, sleep)
    return waiter, ThreadView(number, ThreadStack("name", frames), **view)


def holder(waker, *files, **view):
    return thread(waker, *files, holds_exit=True, **view)


def native(waker, name):
    return Waiter(RANK, next(ids), waker, name=name), None


def child(waker, name="python", sleep=0.0):
    pid = next(ids)
    return Waiter(pid, pid, waker, sleep, sleep), Program(pid, RANK, name, "python a.py")


def outlook(*parts, **options):
    views = [each for _, each in parts if isinstance(each, ThreadView)]
    children = [each for _, each in parts if isinstance(each, Program)]
    return Holders(RANK, views, [waiter for waiter, _ in parts], children, **options).outlook


SAVER = holder(THREAD)
LOADER = "torch/utils/data/dataloader.py"
WORKER = child(TIMER, "pt_data_worker")
BAR = thread(TIMER, "tqdm/_monitor.py")
WANDB = thread(OUTSIDE, "wandb/sdk/lib/asyncio_manager.py")
BLOCKED = {
    "alone": [SAVER],
    "a blocked daemon": [SAVER, thread(THREAD)],
    "a child that nobody waits for": [SAVER, child(TIMER)],
    "an idle pool": [SAVER, thread(PROCESS), child(PROCESS)],
    "an abandoned loader": [SAVER, thread(PROCESS), thread(TIMER, LOADER), WORKER],
    "a progress bar": [holder(THREAD, "a.py", "tqdm/std.py"), BAR],
    "a logger": [SAVER, WANDB, thread(TIMER, "tensorboard/summary/writer/event_file_writer.py")],
    "gloo's transport": [SAVER, native(OUTSIDE, "gloo_tcp_loop")],
    "a destroy": [holder(TIMER, in_destroy=True), thread(TIMER)],
}
WAKEABLE = {
    "a poller": [holder(TIMER)],
    "a sleeping daemon": [SAVER, thread(TIMER)],
    "a daemon's child": [SAVER, thread(PROCESS), child(OUTSIDE)],
    "a server": [SAVER, thread(CLIENT)],
    "an alarm": [SAVER, thread(THREAD, alarm=5.0)],
    "a collective": [holder(THREAD, "a.py", "torch/distributed/distributed_c10d.py")],
    "a native client": [SAVER, native(OUTSIDE, "tokio-runtime-w")],
    "a loader in use": [SAVER, thread(PROCESS, "a.py", LOADER), WORKER],
    "a logger that is waited for": [holder(THREAD, "wandb/sdk/wandb_run.py"), WANDB],
    "the user's code beneath a library": [SAVER, thread(TIMER, "tqdm/std.py", "a.py")],
}


@pytest.mark.parametrize("case", BLOCKED | WAKEABLE)
def test_who_could_wake_a_rank(case):
    expected = Hold.BLOCKED if case in BLOCKED else Hold.WAKEABLE
    assert outlook(*(BLOCKED | WAKEABLE)[case]).hold is expected


def test_only_a_rank_with_nothing_but_locks_is_inert():
    inert = {case for case, parts in (BLOCKED | WAKEABLE).items() if outlook(*parts).inert}
    assert inert == {"alone", "a blocked daemon", "gloo's transport"}


@pytest.mark.parametrize(("in_lock", "hold"), [(True, Hold.BLOCKED), (False, Hold.WAKEABLE)])
def test_a_drivers_nameless_thread_can_wake_only_native_code(in_lock, hold):
    parts = holder(THREAD, in_python_lock=in_lock), native(TIMER, "python")
    assert outlook(*parts, drivers_name="python").hold is hold


@pytest.mark.parametrize(
    ("its_child", "hold"),
    [(child(TIMER), Hold.WAKEABLE), (child(PROCESS), Hold.BLOCKED), (WORKER, Hold.BLOCKED)],
    ids=["asleep", "blocked", "a loader's"],
)
def test_a_child_can_reach_a_signal_handler(its_child, hold):
    assert outlook(SAVER, its_child, handles_signals=True).hold is hold


def test_the_longest_sleep_counts_unless_it_means_for_ever():
    sleepers = thread(TIMER, sleep=20), child(TIMER, sleep=900), thread(TIMER, sleep=1e9)
    assert outlook(SAVER, *sleepers).asleep_for == 900


def ended_at(behaviour, held_up_until=0):
    """`behaviour` gives a waker, the seconds left of a sleep, and whether it has just worked."""
    patience = OrphanPatience(exit_timeout=60, now=0)
    for now in range(2000):
        waker, sleep, working = behaviour(now)
        waiter = Waiter(2, 2, waker, sleep, sleep, sleeps=int(now + sleep) if sleep else 0)
        orphans = Orphans([Program(2, 1, "sh", "sh")], [waiter], working)
        if not patience.lasts(orphans, now < held_up_until, now):
            return now
    return None


@pytest.mark.parametrize(
    ("behaviour", "end"),
    [
        (lambda now: (PROCESS, 0, False), 1),
        (lambda now: (CLIENT, 0, False), 1),
        (lambda now: (TIMER, 1, False), 5),
        (lambda now: (TIMER, 600 - now, False), 1),
        (lambda now: (TIMER, 30 - now % 30, now % 30 == 0 < now), 31),
        (lambda now: (TIMER, max(30 - now, 1), 30 < now <= 50), 70),
        (lambda now: (TIMER, 1, now <= 500), 560),
        (lambda now: (OUTSIDE, 0, False), 60),
        (lambda now: (TIMER if now < 30 else OUTSIDE, max(30 - now, 0), False), 90),
        (lambda now: (TIMER, 1, True), None),
    ],
    ids=[
        *("blocked", "a server", "a poller", "too long a sleep", "sleeps in a loop"),
        *("sleeps, then works", "works for long", "no answer", "sleeps, then asks", "works"),
    ],
)
def test_when_descendants_are_ended(behaviour, end):
    assert ended_at(behaviour) == end


def sleeper_ended_at(lengths, age=0.0, reads=0, writes=0):
    """It sleeps for each of `lengths` in turn, and moves those bytes in between."""
    patience = OrphanPatience(exit_timeout=60, now=0)
    ends = list(itertools.accumulate(lengths))
    for now in range(int(ends[-1])):
        count = bisect.bisect(ends, now)
        left, moved = ends[count] - now, {"read": reads * count, "written": writes * count}
        waiter = Waiter(2, 2, TIMER, left, left, "", count, age + now, only_sleeps=True, **moved)
        if not patience.lasts(Orphans([Program(2, 1, "sh", "sh")], [waiter]), False, now):
            return now
    return None


@pytest.mark.parametrize(
    ("lengths", "traits", "end"),
    [
        ([1, 2, 4, 8, 16, 32], {}, None),
        ([1, 2, 4, 8], {"age": 900}, None),
        ([4, 8], {}, None),
        ([4, 8, 8, 8], {}, 13),
        ([4, 30, 30], {"age": 900}, 5),
        ([1] * 99, {}, 5),
        ([0.5] * 999, {}, 5),
        ([0.05] * 9999, {}, 60),
        ([0.1] * 999, {"reads": 16}, 60),
        ([0.1] * 999, {"reads": 2000}, 5),
        ([0.1] * 999, {"writes": 10}, 5),
    ],
)
def test_a_retry_is_told_from_a_monitor(lengths, traits, end):
    assert sleeper_ended_at(lengths, **traits) == end


def test_a_late_answer_leaves_time_to_show_work():
    assert ended_at(lambda now: (OUTSIDE if now <= 30 else TIMER, 0, False)) == 35


def test_time_in_which_we_hold_their_output_up_does_not_count():
    assert ended_at(lambda now: (OUTSIDE, 0, False), held_up_until=301) == 360


@pytest.mark.parametrize(
    ("name", "command", "is_monitor"),
    [
        ("nvidia-smi", "/usr/bin/nvidia-smi -l 1", True),
        ("tensorboard", "/venv/bin/python /venv/bin/tensorboard --logdir runs", True),
        ("python", "python /venv/bin/tensorboard --logdir runs", True),
        ("tail", "tail -n 5 -F log", True),
        ("sh", "/bin/sh -c while true; do date; nvidia-smi >> log; sleep 1; done", True),
        ("tail", "tail -c +100 my-file", False),
        ("sh", "sh -c nvidia-smi; upload", False),
        ("sh", "sh -c while read f; do cp $f top; done", False),
        ("rsync", "rsync -a tensorboard far:", False),
        ("top-up.sh", "/bin/sh top-up.sh", False),
    ],
)
def test_monitors_are_known_by_name(name, command, is_monitor):
    assert bool(Monitors().among([Program(2, 1, name, command)])) == is_monitor


def test_a_monitors_loop_and_readers_only_watch_too_but_not_the_loops_upload():
    monitors = Monitors()
    loop, upload = Program(2, 1, "sh", "sh a.sh", "", "pipe:[7]"), Program(3, 2, "aws", "aws s3")
    programs = [loop, upload, Program(4, 1, "tee", "tee log", "pipe:[7]")]
    found = []
    for pid in (10, 10, 11):
        monitors.note(Program(pid, 2, "nvidia-smi", "nvidia-smi"))
        found.append(monitors.among(programs))
    assert found == [set(), set(), {2, 4}]

"""From tables of evidence to who is blamed and when."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from safelaunch_agent.diagnosis.failures.post_mortem import explain
from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.stalls import find_stalls
from safelaunch_agent.diagnosis.hangs.watch import HangWatch
from safelaunch_agent.model.incidents import Cause, Incident, Verdict
from safelaunch_agent.model.pace import Pace
from safelaunch_agent.model.rank_messages import Section
from safelaunch_agent.model.rank_snapshot import Activity
from safelaunch_agent.model.stacks import Frame, Stacks, ThreadStack, describe_stacks, fold
from safelaunch_agent.model.timeouts import Timeouts
from safelaunch_agent.model.waits import (
    Escape,
    RecorderProblem,
    Wait,
    WaitKind,
    WayOut,
    from_spans,
    to_spans,
)
from safelaunch_agent.probes import dump_formats
from snapshots import NCCL, PAIR, WORLD, call, nodes_of, rank, recv


def watch(ranks, until=1000, **timeouts):
    """When the job is ended, for what, and the warnings on the way."""
    watcher, warnings = HangWatch(Pace(Timeouts(**timeouts))), []
    for now in range(until):
        finding = watcher.review(list(nodes_of(ranks, now, watcher.stack_request)), now)
        if isinstance(finding, Incident):
            return now - 1, finding, warnings  # the last second went to the stack_request
        warnings += [(now - 1, finding.text)] if finding else []
    return math.inf, None, warnings


waiter, spinner = rank(call()), rank(call(**NCCL))
ended = {"activity": Activity.ENDED, "returned": True}
in_init = rank(Wait(WaitKind.INIT, "init", members=to_spans(WORLD), timeout=300), initialised=False)
before_init = {"initialised": False, "inits": 0}

# The ranks, when a proof ends the job, the suspects, and words of the verdict.
TABLE = {
    "never arrived": ([waiter, waiter, rank(), waiter], None, [2], "never arrived"),
    "two never arrived": ([waiter, rank(), rank(), waiter], None, [1, 2], "never arrived"),
    "known to be absent, beside one whose evidence is late": (
        [waiter, rank(enqueued={}), rank(), waiter],
        None,
        [2],
        "never arrived",
    ),
    "through a subgroup": ([waiter, waiter, rank(call(PAIR)), rank()], None, [3], "never arrived"),
    "frozen after arriving": (
        [waiter] * 3 + [rank(call(), activity=Activity.FROZEN)],
        None,
        [3],
        "stopped",
    ),
    "the stuck one before the slow one": (
        [waiter, waiter, rank(activity=Activity.WORKING), rank(activity=Activity.IN_KERNEL)],
        None,
        [3],
        "kernel",
    ),
    "another collective": (
        [waiter] * 3 + [rank(call(operation="broadcast"))],
        5,
        [3],
        "different collective",
    ),
    "another collective, than a broadcast that the others have passed": (
        [rank(call(operation="broadcast")), waiter, *[rank(call(sequence=6))] * 2],
        5,
        [1],
        "different collective",
    ),
    "another size": ([rank(call(size=8))] + [waiter] * 3, 5, [0], "different size"),
    "two against two": ([rank(call(size=8))] * 2 + [waiter] * 2, 5, WORLD, "does not single out"),
    "a cycle of two": ([waiter] * 3 + [rank(call(PAIR))], 5, PAIR, "a cycle"),
    "a cycle of receives": ([rank(recv(1)), rank(recv(0)), None, None], 5, [0, 1], "a cycle"),
    "a cycle that a thread may break": (
        [waiter] * 3 + [rank(call(PAIR), blocked=False)],
        None,
        PAIR,
        "a cycle",
    ),
    "all there": ([waiter] * 4, None, WORLD, "does not single out"),
    "before init": ([in_init] * 3 + [rank(**before_init)], None, [3], "before init"),
    "ended before init": ([in_init] * 3 + [rank(**before_init, **ended)], 5, [3], "ended early"),
    "inside init": ([waiter] * 3 + [replace(in_init, enqueued={})], None, [3], "inside init"),
    "nccl: ended early": ([spinner] * 3 + [rank(**ended)], 5, [3], "ended early"),
    "nccl: ended without a word": (
        [spinner] * 3 + [rank(**ended, enqueued={}, progress_at=20)],
        25,
        [3],
        "ended early",
    ),
    "nccl: another collective": (
        [spinner] * 3 + [rank(call(operation="_allgather_base", **NCCL))],
        5,
        [3],
        "different",
    ),
    "nccl: a cycle": ([spinner] * 3 + [rank(call(PAIR, **NCCL))], 5, PAIR, "a cycle"),
}


@pytest.mark.parametrize(("ranks", "when", "suspects", "words"), TABLE.values(), ids=TABLE)
def test_who_is_blamed_and_when(ranks, when, suspects, words):
    assert watch(ranks)[0] == (when or math.inf)  # far beyond the groups' timeouts
    ended_at, incident, _ = watch(ranks, hang=100)
    assert (ended_at, list(incident.suspects or [incident.rank])) == (when or 100, list(suspects))
    assert words in incident.what


@pytest.mark.parametrize(("last_heard", "suspects"), [(1, [2, 3]), (30, [1])])
def test_a_node_that_falls_silent_long_after_a_stall_began_is_not_its_cause(last_heard, suspects):
    ranks = [waiter, rank(), waiter, waiter]
    (audible, _), (_, silent) = nodes_of(ranks, 40), nodes_of(ranks, last_heard)
    (stall,) = find_stalls(JobSnapshot([audible, silent], 40, silent_after=3))
    assert stall.suspects == suspects


ahead = {call().group: 9}
NCCL_STALLS = {
    "never arrived": ([spinner] * 3 + [rank()], [3], "never arrived"),
    "ended, perhaps after it sent its broadcast": (
        [rank(call(operation="broadcast", **NCCL))] * 3 + [rank(**ended, enqueued={})],
        [3],
        "ended",
    ),
    "the CPU has run ahead": (
        [rank(call(**NCCL), in_wait=False, blocked=False, enqueued=ahead)] * 3 + [rank()],
        [3],
        "never arrived",
    ),
    "its GPU has not come to it": (
        [spinner] * 3 + [rank(call(queued=True, **NCCL))],
        [3],
        "waiting for its GPU",
    ),
    "a collective is pending, but its line holds the job": (
        [spinner] * 3
        + [rank(call(PAIR, **NCCL), activity=Activity.IDLE, in_wait=False, blocked=False)],
        [3],
        "it is idle",
    ),
    "two names for one collective": (
        [spinner] * 3 + [rank(call(operation="all_reduce_barrier", **NCCL))],
        WORLD,
        "does not single out",
    ),
    "counts alone suggest a cycle": (
        [spinner] * 3
        + [rank(call(PAIR, recorded=False, **NCCL), recorder_problem=RecorderProblem.OFF)],
        PAIR,
        "a cycle",
    ),
}


@pytest.mark.parametrize(("ranks", "suspects", "words"), NCCL_STALLS.values(), ids=NCCL_STALLS)
def test_on_nccl_a_stall_is_named_but_the_groups_timeout_is_left_to_torch(ranks, suspects, words):
    ended_at, incident, _ = watch(ranks, hang=700)
    assert (ended_at, list(incident.suspects or [incident.rank])) == (700, list(suspects))
    assert words in incident.what


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), min_size=3, max_size=3))
def test_nccl_ranks_that_wait_for_a_live_one_are_never_ended_by_default(choices):
    ranks = [
        rank(
            call(timeout=1, queued=queued, recorded=recorded, **NCCL),
            in_wait=held,
            blocked=held,
            recorder_problem=None if recorded else RecorderProblem.OFF,
        )
        for queued, recorded, held in choices
    ]
    assert watch([*ranks, rank()], until=30)[1] is None


SPARED = {
    "no waits": [rank()] * 4,
    "a debugger": [waiter] * 3 + [rank(activity=Activity.IN_DEBUGGER)],
    "a transfer under way": [rank(call(), activity=Activity.WORKING)] * 4,
    "bytes in flight": [rank(recv(1), sending=True), rank(recv(0)), None, None],
    "a receive from a rank at work": [rank(recv(1)), None, None, None],
    "a wait for an outsider": [rank(Wait(WaitKind.UNKNOWN, "wait()"))] * 4,
    "pending but not awaited": [rank(call(), in_wait=False, blocked=False), None, None, None],
}


@pytest.mark.parametrize("ranks", SPARED.values(), ids=SPARED)
def test_what_is_never_ended_by_default(ranks):
    assert watch(ranks)[1] is None


def test_one_warning_and_then_reminders_that_back_off():
    *_, warnings = watch([rank(call(timeout=None))] * 3 + [rank(activity=Activity.WORKING)])
    times = [time for time, _ in warnings]
    assert times[0] == 60 and [round(each, -1) for each in times] == [60, 120, 240, 490, 980]
    assert "rank 3 on node1" in warnings[0][1] and "working" in warnings[0][1]


@pytest.mark.parametrize(
    ("ranks", "when"),
    [
        ([waiter] * 3 + [rank(activity=Activity.WORKING, work_at=900)], 30),
        ([waiter] * 3 + [rank(progress_at=20)], 50),
        ([rank(call(), wait_at=15)] * 3 + [rank()], 45),
        ([in_init] * 3 + [rank(**before_init, work_at=100)], 130),
        ([rank()] * 3 + [rank(work_at=100)], 130),
        ([rank(calls_heartbeat=True), None, None, None], 30),
        ([waiter] * 3 + [rank(section=Section("load", None))], 30),
        ([waiter] * 3 + [rank(section=Section("load", math.inf))], math.inf),
        ([waiter] * 3 + [None], math.inf),
        ([rank(calls_heartbeat=True), rank(section=Section("save", 900)), None, None], math.inf),
        ([rank(), None, None, None], math.inf),
        ([rank(activity=Activity.FROZEN)] * 4, math.inf),
        ([rank(returned=True)] * 4, math.inf),
    ],
)
def test_what_counts_as_progress_under_a_hang_timeout(ranks, when):
    ended_at, _, warnings = watch(ranks, until=500, hang=30)
    assert ended_at == when
    assert when == math.inf or len(warnings) >= 1


def test_when_nccls_watchdog_aborts_a_rank_the_awaited_one_is_the_cause():
    ranks = [rank(call(**NCCL), activity=Activity.ENDED, timed_out=True), spinner, rank(), spinner]
    abort = Incident(Cause.RANK_FAILED, "node0", "was killed by SIGABRT", 134, rank=0)
    found = explain(abort, [abort], list(nodes_of(ranks, 600)), 600)
    assert (found.rank, found.host, found.exit_code) == (2, "node1", 134)


def test_a_hang_of_32768_ranks_fits_on_one_screen():
    world = range(32768)
    ranks = [rank(call(world, **NCCL))] * len(world)
    ranks[12345] = rank(enqueued={call(world).group: 4})
    watcher = HangWatch(Pace(Timeouts(hang=30)))
    watcher.review(list(nodes_of(ranks, 40, per_node=8)), 40)
    incident = watcher.review(list(nodes_of(ranks, 41, watcher.stack_request, per_node=8)), 41)
    text = Verdict(incident).describe()
    assert text.startswith("root cause: rank 12345 on node1543") and len(text) < 1000


@given(st.sets(st.integers(0, 99)))
def test_spans_keep_every_member(members):
    assert from_spans(to_spans(members), 100) == members


def test_equal_stacks_fold_and_the_odd_one_comes_first():
    def at(line):
        return (ThreadStack("MainThread", (Frame("train.py", line, "main"),)),)

    text = describe_stacks(fold(Stacks((n,), at(7 if n == 3 else 9)) for n in range(512)))
    assert [line for line in text.splitlines() if "rank" in line] == [
        "  rank 3:",
        "  ranks 0-2,4-511:",
    ]


def test_a_crash_in_a_native_thread_shows_the_main_one():
    dump = """Fatal Python error: Aborted

Thread 0x02 (most recent call first):
  File "/x/safelaunch_agent/rank/background.py", line 19 in run

Thread 0x01 (most recent call first):
  File "/x/caf\\xe9.py", line 4 in step
  File "/x/caf\\xe9.py", line 9 in <module>
"""
    assert list(map(str, dump_formats.read_crash(dump).frames)) == [
        "/x/café.py:9 in <module>",
        "/x/café.py:4 in step",
    ]


def test_a_deadlock_with_a_way_out_is_reported_at_once_and_never_ended_unasked():
    ranks = [waiter] * 3 + [rank(call(PAIR), way_out=WayOut(Escape.CATCHES, "a.py:1"))]
    ended_at, _, warnings = watch([replace(each, way_out=ranks[3].way_out) for each in ranks])
    assert ended_at == math.inf and warnings[0][0] == 5
    assert "torch ends the wait after 600 s" in warnings[0][1]
    assert "no proof of a deadlock, since rank 3 may catch" in watch(ranks)[2][0][1]
    assert watch(ranks, hang=30)[0] == 30


@pytest.mark.parametrize("case", TABLE)
def test_on_hang_warn_ends_nothing_and_says_once_that_it_would(case):
    ranks = TABLE[case][0]
    ended_at, _, warnings = watch(ranks, hang=100, only_warns=True)
    assert ended_at == math.inf
    spared = [when for when, text in warnings if "lets the job run on" in text]
    assert spared == [watch(ranks, hang=100)[0]]

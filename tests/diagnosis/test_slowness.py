"""Why a job is slow, as a table of its ranks' summaries."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from safelaunch_agent.diagnosis.slowness import tally
from safelaunch_agent.diagnosis.slowness.judgement import confirm, judge
from safelaunch_agent.diagnosis.slowness.sampling_rate import SamplingRate
from safelaunch_agent.diagnosis.slowness.trend import MOST_BLOCKS, Trend
from safelaunch_agent.diagnosis.slowness.watch import SlowWatch
from safelaunch_agent.model.slowness import Change, Contention, GpuTimes, NodeTimes, RankTimes
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.time_use import CollectiveTimes, Site, StepTimes, TimeSlice, Use
from safelaunch_agent.output.slow_notes import note_of

USES = {
    "forward": Use.COMPUTE,
    "read": Use.DATA,
    "wait": Use.PEERS,
    "item": Use.GPU,
    "log": Use.OTHER,
    "to": Use.OTHER,
    "save": Use.SAVING,
    "gc": Use.COLLECTOR,
    "evaluate": Use.EVALUATING,
    "compile": Use.COMPILING,
}
SITES = {name: Site(use, Frame("train.py", 7, name)) for name, use in USES.items()}


def rank(seen_in=100, more=None, **percent):
    """The rest of its time goes to `forward`."""
    percent.setdefault("forward", 100 - sum(percent.values()))
    spent = [(SITES[name], 0.6 * share, seen_in) for name, share in percent.items()]
    return TimeSlice(tuple(spent), 600, StepTimes(400, 300), collectives=300), more or {}


def on_gpu(idle=0.0, timed=None, clock=1980, slowdowns=(), **more):
    collectives = timed and CollectiveTimes(50, *timed)
    return {"gpu": GpuTimes(idle, clock, slowdowns, collectives), **more}


def job(ranks, per_node=2):
    nodes = []
    for first in range(0, len(ranks), per_node):
        own = dict(enumerate(ranks[first : first + per_node], first))
        tallies = {number: tally.Tally() for number in own}
        for number, (taken, _) in own.items():
            tallies[number].add([taken] if taken else [], 0)
        name = f"node{first // per_node}"
        node = tally.sum_up(NodeTimes(name, name, ()), tallies, list(map(RankTimes, own)))
        node = replace(node, ranks=tuple(replace(e, **own[e.rank][1]) for e in node.ranks))
        nodes.append(msgspec.msgpack.decode(msgspec.msgpack.encode(node), type=NodeTimes))
    return nodes


def said(ranks):
    found = judge(job(ranks))
    return "\n".join(note_of(each, 0).in_full() for each in confirm(found, found))


def one_of_four(odd, usual):
    return [usual, usual, odd, usual]


PIPE = {"in_pipeline": True}
REPLICATED = PIPE | {"has_subgroups": True}
WORKER = {"worker": Site(Use.OTHER, Frame("data.py", 44, "decode"))}
CROWDED = Contention(0.4, cpus=2)


def grown(name, by=0.1):
    return {"change": Change(100, 0.2, 0.3, SITES[name], by)}


SLOW = {
    "one waits for data": (
        one_of_four(rank(read=48, more=WORKER), rank(wait=48)),
        "rank 2 on node1 costs the job 48% of its time; it waits for data\n"
        "  its loader's worker is in decode (data.py:44)\n"
        "  a step takes 0.20 s, and would take 0.10 s\n"
        "  try: more workers, or faster storage on node1",
    ),
    "a node waits for data": (
        [rank(wait=30)] * 2 + [rank(read=30)] * 2,
        "ranks 2-3 on node1 cost the job 30% of its time; they wait for data",
    ),
    "all wait for data": (
        [rank(read=60)] * 4,
        "all ranks wait for data, which costs the job 60% of its time\n"
        "  each spends 60% of its time in read (train.py:7)",
    ),
    "one waits for data far longer than the other": (
        [rank(read=11, wait=37), rank(read=48)],
        "rank 1 on node0 costs the job 37% of its time; it waits for data",
    ),
    "one waits for data a little longer than the other": (
        [rank(read=54, wait=20), rank(read=74)],
        "all ranks wait for data",
    ),
    "one evaluates alone": (
        [rank(evaluate=40), rank(wait=40)],
        "in evaluate (train.py:7)\n  a step takes 0.20 s, and would take 0.12 s\n  try: eval",
    ),
    "the same lines": (
        one_of_four(rank(wait=5), rank(wait=28)),
        "rank 2 on node1 costs the job 23% of its time; it takes longer for the same lines\n"
        "  it spends 95% of its time in forward (train.py:7)",
    ),
    "twelve times as long": (
        one_of_four(rank(forward=0, log=100), rank(forward=0, log=8, wait=92)),
        "92% of its time; it takes longer for the same lines",
    ),
    "too few CPUs": (
        one_of_four(rank(more={"contention": CROWDED}), rank(wait=40)),
        "it waits for a CPU 40% of the time, and may use 2 CPUs",
    ),
    "a quota": (
        one_of_four(rank(more={"contention": replace(CROWDED, is_throttled=True)}), rank(wait=40)),
        "its cgroup's CPU quota is used up",
    ),
    "a neighbour": (
        one_of_four(rank(more={"contention": replace(CROWDED, neighbour="pid 9")}), rank(wait=40)),
        "beside pid 9, which is not of this job",
    ),
    "swap": (
        one_of_four(rank(more={"contention": Contention(swaps=True)}), rank(wait=40)),
        "its memory is being swapped",
    ),
    "a heavy stage": (
        [rank(wait=60, more=PIPE)] * 3 + [rank(wait=20, more=PIPE)],
        "rank 3 on node1 costs the job 30% of its time; its pipeline stage is the heaviest",
    ),
    "a heavy stage with replicas": (
        [rank(wait=60, more=REPLICATED)] * 2 + [rank(wait=20, more=REPLICATED)] * 2,
        "ranks 2-3 on node1 cost the job 20% of its time; their pipeline stage is the heaviest",
    ),
    "one replica of a stage": (
        one_of_four(rank(wait=20, more=REPLICATED), rank(wait=60, more=REPLICATED)),
        "it takes longer for the same lines",
    ),
    "uneven work": (
        [rank(wait=40, more={"needless": 0.35})] * 2,
        "the ranks' work is uneven, which costs the job 35% of its time\n"
        "  the last rank differs from step to step, so no node is at fault",
    ),
    "uneven work, and one rank unlucky": (
        one_of_four(rank(wait=28, more={"needless": 0.28}), rank(wait=40, more={"needless": 0.4})),
        "the ranks' work is uneven, which costs the job at least 37%",
    ),
    "one rank's collector": (one_of_four(rank(gc=20), rank(wait=20)), "collector stops it"),
    "the collectors take turns": (
        [rank(gc=3, wait=21, more={"needless": 0.21})] * 8,
        "Python's collector stops all ranks, which costs the job 24%",
    ),
    "a log": (
        one_of_four(rank(log=15), rank(wait=15)),
        "it works alone between steps\n  it spends 15% of its time in log (train.py:7)",
    ),
    "one rank evaluates": (one_of_four(rank(evaluate=15), rank(wait=15)), "works alone"),
    "one rank saves": (one_of_four(rank(3, save=25), rank(wait=25)), "try: save less often"),
    "all save": ([rank(save=25)] * 4, "all ranks save checkpoints, which costs the job 25%"),
    "slower, by one rank": (
        one_of_four(rank(log=33, more=grown("log")), rank(wait=33, more=grown("wait"))),
        "in log (train.py:7)\n  since about step 100 a step takes 0.30 s, and took 0.20 s before",
    ),
    "slower on all": (
        [rank(log=33, more=grown("log"))] * 4,
        "the time in log (train.py:7) has grown by 0.10 s a step, on all ranks",
    ),
    "a slower network": (
        [rank(wait=33, more=grown("wait"))] * 4,
        "the wait for peers in wait (train.py:7) has grown",
    ),
    "data, while the peers block in an unknown call": (
        one_of_four(rank(read=40, to=55, more=on_gpu(0.4)), rank(to=95, more=on_gpu())),
        "rank 2 on node1 costs the job 40% of its time; it waits for data",
    ),
    "data that the GPU hides in part": (
        [rank(read=90, more=on_gpu(0.25))] * 4,
        "all ranks wait for data, which costs the job 25%",
    ),
    "a slow GPU": (
        one_of_four(
            rank(item=95, more=on_gpu(timed=(0.02, 0.1))),
            rank(item=95, more=on_gpu(timed=(0.22, 0.6))),
        ),
        "rank 2 on node1 costs the job at least 20% of its time; its GPU takes longer",
    ),
    "a hot GPU, without timing": (
        one_of_four(rank(more=on_gpu(clock=990, slowdowns=("heat",))), rank(more=on_gpu())),
        "up to 50% of its time; its GPU takes longer for the same work\n"
        "  the GPU is slowed down by heat\n  try: exclude node1",
    ),
    "uneven work on GPUs": (
        [rank(item=95, more=on_gpu(timed=(0.3, 0.3, 0.25)))] * 4,
        "uneven, which costs the job at least 25%",
    ),
    "a heavy stage on GPUs": (
        [rank(more=on_gpu(timed=(0.1, 0.9, 0, each), **PIPE)) for each in (0.5, 0.2)],
        "rank 1 on node0 costs the job at least 15% of its time; its pipeline stage",
    ),
    "no samples": (
        one_of_four((None, {"contention": CROWDED}), (None, {})),
        "rank 2 on node1 costs the job up to 40% of its time; it waits for a CPU",
    ),
}
HEALTHY = {
    "even": [rank(wait=3, read=2)] * 4,
    "alone": [rank()],
    "a small lead": one_of_four(rank(wait=2), rank(wait=9)),
    "a slow network": [rank(wait=70)] * 4,
    "an evaluation on all": [rank(evaluate=60)] * 4,
    "one rank compiles": one_of_four(rank(compile=50), rank(wait=50)),
    "a single save": one_of_four(rank(1, save=40), rank(wait=40)),
    "a single pause": one_of_four(rank(1, log=40), rank(wait=40)),
    "a bubble": [rank(wait=43, more=PIPE | {"needless": 0.43})] * 4,
    "ranks take turns on a CPU": [rank(wait=40, more={"needless": 0.4, "contention": CROWDED})] * 4,
    "jitter in tiny steps": [rank(wait=50, more={"needless": 0.3, "step_seconds": 0.002})] * 2,
    "ranks that never meet": [
        rank(more=on_gpu(idle, communicates=False)) for idle in (0, 0, 0.5, 0)
    ],
    "data that the GPU hides": [rank(read=50, item=45, more=on_gpu(0.01))] * 4,
    "data, and no word from the GPU": [rank(read=50, item=45, more=on_gpu(None))] * 4,
    "a log that the GPU hides": one_of_four(
        rank(log=30, item=65, more=on_gpu()), rank(item=95, more=on_gpu())
    ),
    "a GPU idles while its host waits": one_of_four(
        rank(wait=30, more=on_gpu(0.3)), rank(more=on_gpu())
    ),
    "a lead of 3% in each of many buckets": one_of_four(
        rank(more=on_gpu(timed=(0.01, 0.1))), rank(more=on_gpu(timed=(0.04, 0.7)))
    ),
    "a faster link": one_of_four(
        rank(more=on_gpu(timed=(0.15, 0.3))), rank(more=on_gpu(timed=(0.3, 0.3)))
    ),
    "a lower clock that nothing explains": one_of_four(
        rank(more=on_gpu(clock=1400)), rank(more=on_gpu())
    ),
    "one rank alone has changed": one_of_four(rank(more=grown("log")), rank()),
    "no samples, and all are crowded": [(None, {"contention": CROWDED})] * 4,
}


@pytest.mark.parametrize(("ranks", "words"), SLOW.values(), ids=SLOW)
def test_each_cause_gets_one_note(ranks, words):
    note = said(ranks)
    assert words in note and sum(not line.startswith(" ") for line in note.splitlines()) == 1


@pytest.mark.parametrize("ranks", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_job_gets_none(ranks):
    assert said(ranks) == ""


def rounds(watch, *jobs, attempt=0):
    """How many notes each round brings."""
    summaries = ([replace(each, attempt=attempt) for each in job(ranks)] for ranks in jobs)
    return [sum(len(watch.hear(each, len(nodes))) for each in nodes) for nodes in summaries]


def test_a_cause_is_told_once_and_only_after_two_rounds_in_a_row():
    watch, fine, slow = SlowWatch(), HEALTHY["even"], SLOW["a log"][0]
    assert rounds(watch, slow, fine, slow, slow, slow) == [0, 0, 0, 1, 0]
    assert rounds(watch, slow, slow, attempt=1) == [0, 0]
    assert rounds(watch, slow[::-1], slow[::-1], attempt=1) == [0, 1]


def test_rough_rounds_bring_no_note_and_take_no_finding_back():
    watch, fine, slow = SlowWatch(), HEALTHY["even"], SLOW["a log"][0]

    def rough_round(ranks):
        first, second = job(ranks)
        return watch.hear(first, 2) + watch.hear(tally.in_brief(second), 2)

    assert rounds(watch, slow) == [0] and rough_round(slow) == rough_round(slow) == []
    assert rounds(watch, slow, slow) == [0, 1]
    rough_round([rank()] * 4), rough_round([rank()] * 4)
    assert len(watch.standing(0)) == 1 and watch.times(0).shares[Use.COMPUTE] == 1
    assert rounds(watch, fine, fine) == [0, 0] and watch.standing(0) == []


@pytest.mark.parametrize(
    ("paces", "rates"),
    [
        ([100, 102, 98, 101, 100], "FF..."),
        ([100, 100, 100, 100, 110, 110, 110, 110], "FF..FFF."),
        ([300, 200, 100, 100, 100, 100], "FFFFF."),
        ([100, 100, 100, 102, 104, 106, 108], "FF...FF"),
        ([0, 0, 0, 100, 100, 100], "FFFFF."),
    ],
    ids=["steady", "slower", "warm-up", "creeping", "no steps"],
)
def test_the_rate_is_full_after_a_round_while_the_pace_is_new(paces, rates):
    rate, seen = SamplingRate(), ""
    for pace in paces:
        rate.close_round([StepTimes(count=10, seconds=pace)] * bool(pace))
        seen += "." if rate.is_low else "F"
    assert seen == rates


def test_a_brief_summary_has_the_mean_of_its_ranks():
    (mean,) = tally.in_brief(*job([rank(read=40), rank(wait=20)])).ranks
    assert mean.shares == pytest.approx({Use.COMPUTE: 0.7, Use.DATA: 0.2, Use.PEERS: 0.1})
    assert mean.step_seconds == pytest.approx(0.2)


def test_a_line_that_keeps_growing_is_told_of_once():
    watch, news = SlowWatch(), []
    for seconds in (0.3, 0.3, 0.6, 0.6, 1.2, 1.2):
        more = {"change": Change(100, 0.2, seconds, SITES["log"], seconds - 0.2)}
        news += watch.hear(*job([rank(log=40, more=more)] * 2), 1)
    assert len(news) == 1


def test_a_node_that_sends_nothing_holds_no_round_up():
    watch, (first, second) = SlowWatch(), job(SLOW["a log"][0])
    notes = [len(watch.hear(each, nodes=3)) for each in (first, second) * 3]
    assert notes == [0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_the_noise_of_sampling_names_none_of_a_thousand_ranks(seed):
    chance, watch = random.Random(seed), SlowWatch()

    def noisy():
        return [rank(wait=chance.gauss(50, 100 * (0.25 / 600) ** 0.5)) for _ in range(1000)]

    assert rounds(watch, *(noisy() for _ in range(8))) == [0] * 8


def test_only_a_wait_beside_a_working_rank_is_needless():
    def waits(first, pattern):
        return [TimeSlice((), 0, StepTimes(), 0, first, bytes(map(int, pattern)))]

    assert tally.count_needless({0: waits(10, "011101"), 1: waits(11, "0110")}) == {0: 1, 1: 0}


def trend_of(paces, name="log", counters=None):
    """Each slice has 20 steps. What is over 0.1 s of a step goes to `name`."""
    trend = Trend()
    for number, pace in enumerate(paces, 1):
        spent = (SITES["forward"], 2.0, 20), (SITES[name], 20 * max(pace - 0.1, 0), 20)
        counter = counters[number - 1] if counters else 0
        trend.add(TimeSlice(spent, 40, StepTimes(20 * number, 20, 20, 20 * pace, counter)))
    return trend


def test_a_change_is_placed_within_its_slice():
    change = trend_of([0.1] * 5 + [0.125] + [0.15] * 20).find_change(30)
    assert (change.step, change.grown) == (110, SITES["log"])
    assert (change.before, change.after, change.growth) == pytest.approx((0.1, 0.15, 0.05))


def test_a_drift_over_days_is_found_in_bounded_memory():
    trend = trend_of(0.1 + n / 50_000 for n in range(2000))
    assert trend.find_change(30).after > 0.139 and len(trend._blocks) == MOST_BLOCKS


@pytest.mark.parametrize(
    "trend",
    [
        trend_of([0.3] * 5 + [0.1] * 30),
        trend_of([0.1] * 20 + [0.2] * 20 + [0.1] * 20),
        trend_of([0.1] * 20 + [0.2] * 20, "evaluate"),
        trend_of([0.1] * 20 + [0.2] * 20, counters=[1] * 20 + [2] * 20),
    ],
    ids=["a warm-up", "a spell that is over", "evaluations", "a second model"],
)
def test_what_is_no_change(trend):
    assert trend.find_change(30) is None


@pytest.mark.parametrize("seed", range(30))
def test_noise_is_no_change(seed):
    chance = random.Random(seed)
    paces = [0.1 * chance.lognormvariate(0, 0.15) for _ in range(200)]
    assert not any(trend_of(paces[:length]).find_change(30) for length in (15, 30, 200))

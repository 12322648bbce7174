"""Finds the ranks that the others wait for, and what they do meanwhile.

All ranks meet in each step, so the one that is last waits least. What its peers wait beyond that is
its lag: the share of the job's time that it costs. A lag has a different measure on each device:

    on a CPU alone     the samples in which the peers wait, and the rank does not
    on a GPU's host    the same, but no more than its GPU idles; or that it idles while theirs spin
    on a GPU           the recorder's times; failing those, a throttled clock
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from safelaunch_agent.diagnosis.slowness.ranks import (
    FEWEST_STEPS,
    Timed,
    mean_share,
    mean_sites,
    median,
    ranks_and_hosts,
    some,
)
from safelaunch_agent.model.slowness import Bound, SlowCause, Slowness
from safelaunch_agent.model.time_use import WAITS, Site, Use

STANDARD_ERRORS = 2
AS_LATE = 0.6  # of the last rank's lag
ONLY_ITS_OWN = 20  # times the peers' share of a line
NOTICEABLE_WAIT = 0.05  # for a CPU, beyond the peers'
CAUSES = {
    Use.DATA: SlowCause.DATA,
    Use.COLLECTOR: SlowCause.COLLECTOR,
    Use.SAVING: SlowCause.OWN_WORK,
}


@dataclass(frozen=True)
class Lag:
    last: Sequence[Timed]
    peers: Sequence[Timed]
    cost: float
    behind_mean: float  # what an even split among all would save
    bound: Bound = Bound.ABOUT


def find_straggler(ranks: Sequence[Timed], least: float) -> Slowness | None:
    """`least` is the smallest cost of interest."""
    if not ranks[1:] or not any(each.times.communicates for each in ranks):
        return None
    host = _find_lag(ranks, _lags_on_host(ranks), least)
    gpu = next(filter(None, _lags_on_gpu(ranks, least)), None)
    if host and not (gpu and host.cost < gpu.cost / 2):
        return _explain(host)
    return _describe(gpu, SlowCause.SAME_LINES, on_gpu=True) if gpu else None


def find_starved(ranks: Sequence[Timed], least: float) -> Slowness | None:
    """With no samples, only from outside."""
    usual = median((each.times.contention.cpu_wait for each in ranks), 0.25)
    lags = [each.times.contention.cpu_wait - usual for each in ranks]
    if lag := _find_lag(ranks, lags, least, Bound.AT_MOST):
        return _describe(lag, SlowCause.STARVED)
    lag = _find_lag(ranks, _lags_by_clock(ranks), least, Bound.AT_MOST)
    return _describe(lag, SlowCause.SAME_LINES, on_gpu=True) if lag else None


def _lags_on_host(ranks: Sequence[Timed]) -> list[float]:
    waiting = median(each.waiting for each in ranks)
    idle = median((each.exposed for each in ranks), 0.49)

    def lag(rank: Timed) -> float:
        own = rank.waiting
        variance = max(waiting * (1 - waiting) + own * (1 - own), 0) / rank.times.samples
        sampled = waiting - own if waiting - own > STANDARD_ERRORS * math.sqrt(variance) else 0.0
        return max(min(sampled, rank.exposed), rank.exposed - idle)

    return list(map(lag, ranks))


def _lags_on_gpu(ranks: Sequence[Timed], least: float) -> Iterator[Lag | None]:
    timed = [each.collectives for each in ranks if each.collectives]
    if len(timed) == len(ranks):
        if any(each.times.in_pipeline for each in ranks):
            lags = _below_median([each.stalled for each in timed])  # a send may stall too
            yield _find_lag(ranks, lags, least, Bound.AT_LEAST)
        else:  # a rank on a faster link has a shorter longest too, but waits for that elsewhere
            longest = _below_median([each.longest for each in timed])
            total = _below_median([each.total for each in timed])
            lags = [min(pair) for pair in zip(longest, total, strict=True)]
            yield _find_lag(ranks, lags, least, Bound.AT_LEAST)
    if any(each.times.gpu and each.times.gpu.slowdowns for each in ranks):
        yield _find_lag(ranks, _lags_by_clock(ranks), least, Bound.AT_MOST)


def _below_median(waits: list[float]) -> list[float]:
    usual = median(waits)
    return [usual - each for each in waits]


def _lags_by_clock(ranks: Sequence[Timed]) -> list[float]:
    gpus = [each.times.gpu for each in ranks]
    usual = median(each.clock for each in gpus if each)
    return [1 - e.clock / usual if e and e.slowdowns and e.clock and usual else 0.0 for e in gpus]


def _find_lag(
    ranks: Sequence[Timed], lags: Sequence[float], least: float, bound: Bound = Bound.ABOUT
) -> Lag | None:
    limit = max(least, AS_LATE * max(lags))
    # One that itself often waits for others is last only by chance. In a pipeline all do.
    late = {
        rank: lag
        for rank, lag in zip(ranks, lags, strict=True)
        if lag >= limit and (lag > rank.needless or rank.times.in_pipeline)
    }
    if not late:
        return None
    cost = median(late.values())
    peers = some([each for each in ranks if each not in late])
    return Lag(list(late), peers, cost, cost - sum(lags) / len(lags), bound)


def _explain(lag: Lag) -> Slowness | None:
    last, half = some(lag.last), lag.cost / 2
    more = {use: mean_share(last, use) - mean_share(lag.peers, use) for use in Use}
    sites, usual = mean_sites(last, FEWEST_STEPS), mean_sites(lag.peers)
    excess = {site: share - usual.get(site, 0.0) for site, share in sites.items()}

    def found(cause: SlowCause, fits: Callable[[Site], bool]) -> Slowness | None:
        site = max(filter(fits, excess), key=excess.__getitem__, default=None)
        if site is None or excess[site] <= 0:
            return None
        worker = last[0].times.worker if cause is SlowCause.DATA else None
        return replace(_describe(lag, cause), site=site, site_share=sites[site], worker=worker)

    def is_only_its_own(site: Site) -> bool:
        return site.use is not Use.COMPUTE and sites[site] > ONLY_ITS_OWN * usual.get(site, 0.0)

    most = max((use for use in Use if use not in WAITS), key=more.__getitem__)
    # A GPU also idles while its host waits on gloo, which is no work of that rank's.
    if most is Use.COMPILING or more[Use.PEERS] >= half:
        return None
    if most in CAUSES and more[most] >= half:
        return found(CAUSES[most], lambda site: site.use is most)
    if sum(excess[site] for site in excess if is_only_its_own(site)) >= half:
        return found(SlowCause.OWN_WORK, is_only_its_own)
    once = mean_sites(last).items() - sites.items()
    if sum(share for _, share in once) >= half:
        return None
    return found(SlowCause.SAME_LINES, lambda site: site.use is most)


def _describe(lag: Lag, cause: SlowCause, on_gpu: bool = False) -> Slowness:
    first = lag.last[0].times
    usual_wait = median(each.times.contention.cpu_wait for each in lag.peers)
    held_back = first.contention.cpu_wait - usual_wait >= NOTICEABLE_WAIT or first.contention.swaps
    contention = first.contention if held_back and not on_gpu else None
    slowdowns = first.gpu.slowdowns if first.gpu and on_gpu else ()
    # A stage's replicas are as late as it is. So if it has some, a single rank is no stage.
    is_stage = first.in_pipeline and (bool(lag.last[1:]) or not first.has_subgroups)
    cost = lag.cost
    if cause is SlowCause.SAME_LINES and is_stage and not (contention or slowdowns):
        cause, cost = SlowCause.STAGE, lag.behind_mean
    return Slowness(
        cause,
        min(cost, 0.99),
        *ranks_and_hosts(lag.last),
        first.step_seconds,
        lag.bound,
        on_gpu=on_gpu,
        contention=contention,
        gpu_slowdowns=slowdowns,
    )

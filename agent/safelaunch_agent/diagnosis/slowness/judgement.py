"""Judges one round of the nodes' summaries. A finding counts once two rounds in a row have it."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from safelaunch_agent.diagnosis.slowness.ranks import (
    FEWEST_STEPS,
    Timed,
    mean_sites,
    median,
    ranks_and_hosts,
    some,
)
from safelaunch_agent.diagnosis.slowness.stragglers import CAUSES, find_starved, find_straggler
from safelaunch_agent.model.slowness import Bound, NodeTimes, SlowCause, Slowness
from safelaunch_agent.model.time_use import WAITS, Use

WORTH_A_NOTE = 0.09  # a step then takes a tenth longer than it could
IN_ONE_ROUND = WORTH_A_NOTE / 2
JITTER = 0.01  # seconds a step, by which a scheduler and our own look set ranks apart


def judge(nodes: Sequence[NodeTimes]) -> list[Slowness]:
    everyone = [Timed(node, each) for node in nodes for each in node.ranks]
    if not (ranks := [each for each in everyone if each.times.samples]):
        starved = find_starved(everyone, IN_ONE_ROUND) if everyone else None
        return [starved] if starved else []
    straggler = find_straggler(ranks, IN_ONE_ROUND)
    shared = list(filter(None, (_find_shared(ranks, use) for use in CAUSES)))
    found = [straggler, *shared] if straggler else shared
    if straggler and (alike := [each for each in shared if _same_use(each, straggler)]):
        found.remove(min(*alike, straggler, key=lambda each: each.cost))  # one cause, one note
    if not (straggler or _collects_in_turn(found)) and (uneven := _find_uneven(ranks)):
        found.append(uneven)
    return _add_change(found, ranks)


def confirm(earlier: Sequence[Slowness], later: Sequence[Slowness]) -> list[Slowness]:
    """The costliest first."""
    confirmed = []
    for second in later:
        first = next((each for each in earlier if is_alike(each, second)), None)
        if first and (cost := (first.cost + second.cost) / 2) >= WORTH_A_NOTE:
            # The earlier round may hold the time before it began.
            cost = second.cost if second.change else cost
            seconds = (first.step_seconds + second.step_seconds) / 2
            in_both = tuple(sorted({*first.ranks} & {*second.ranks}))
            confirmed.append(
                replace(
                    second,
                    cost=cost,
                    ranks=in_both,
                    hosts=tuple(filter({*first.hosts}.__contains__, second.hosts)),
                    step_seconds=second.step_seconds if second.change else seconds,
                    worker=second.worker or first.worker,
                )
            )
    return sorted(confirmed, key=lambda each: -each.cost)


def is_alike(one: Slowness, other: Slowness) -> bool:
    same_ranks = not {*one.ranks}.isdisjoint(other.ranks) or not (one.ranks or other.ranks)
    return one.cause is other.cause and same_ranks


def _find_shared(ranks: Sequence[Timed], use: Use) -> Slowness | None:
    """What most ranks lose time to, so that none waits for another over it."""
    costs = [min(each.share(use), each.exposed) for each in ranks]
    cost = median(costs, 0.25 if ranks[2:] else 0)
    if use is Use.COLLECTOR:  # ranks collect at different moments, and each holds up all
        cost += min(median(each.needless for each in ranks), cost * (len(ranks) - 1))
    sites = mean_sites(some(ranks), FEWEST_STEPS) if cost >= IN_ONE_ROUND else {}
    if not (site := max((e for e in sites if e.use is use), key=sites.__getitem__, default=None)):
        return None
    hit = [rank for rank, own in zip(ranks, costs, strict=True) if own >= cost / 2]
    workers = Counter(each.times.worker for each in some(hit) if each.times.worker)
    return Slowness(
        CAUSES[use],
        cost,
        *(ranks_and_hosts(hit) if use is not Use.COLLECTOR and hit != ranks else ((), ())),
        ranks[0].times.step_seconds,
        site=site,
        site_share=sites[site],
        worker=workers.most_common(1)[0][0] if workers and use is Use.DATA else None,
    )


def _same_use(one: Slowness, other: Slowness) -> bool:
    return bool(one.site and other.site and one.site.use is other.site.use)


def _collects_in_turn(found: Sequence[Slowness]) -> bool:
    return any(each.cause is SlowCause.COLLECTOR for each in found)


def _find_uneven(ranks: Sequence[Timed]) -> Slowness | None:
    """Every rank often waits for another. Ranks that share too few CPUs take turns as well."""
    if any(each.times.in_pipeline for each in ranks):
        return None
    on_gpu = ranks[0].times.gpu is not None
    costs = [e.needless - (0 if on_gpu else e.times.contention.cpu_wait) for e in ranks]
    cost, seconds = sum(costs) / len(costs), ranks[0].times.step_seconds
    if median(costs, 0.1) < cost / 3 or cost < IN_ONE_ROUND or cost * seconds < JITTER:
        return None
    is_whole = not on_gpu and ranks[0].node is ranks[-1].node
    bound = Bound.ABOUT if is_whole else Bound.AT_LEAST
    return Slowness(SlowCause.UNEVEN, cost, step_seconds=seconds, bound=bound, on_gpu=on_gpu)


def _add_change(found: list[Slowness], ranks: Sequence[Timed]) -> list[Slowness]:
    """As a part of the finding that explains it, or else as one of its own."""
    changes = {rank: rank.times.change for rank in ranks if rank.times.change}
    if 2 * len(changes) <= len(ranks):
        return found
    own = {r: c for r, c in changes.items() if c.grown and c.grown.use not in WAITS}
    change = max((own or changes).values(), key=lambda each: each.growth)
    cost = 1 - change.before / change.after
    grown = [rank for rank, each in own.items() if each.growth >= change.growth / 2]
    numbers, hosts = ranks_and_hosts(grown) if 2 * len(grown) <= len(ranks) else ((), ())
    for index, each in enumerate(found):
        same_work = each.site and change.grown and each.site.use is change.grown.use
        same_ranks = not {*numbers}.isdisjoint(each.ranks) or not (numbers or each.ranks)
        if (same_work and same_ranks if own else each.site is None) and each.cost >= cost / 2:
            return [*found[:index], replace(each, change=change), *found[index + 1 :]]
    slower = Slowness(SlowCause.SLOWER, cost, numbers, hosts, change.after, site=change.grown)
    return [*found, replace(slower, change=change)]

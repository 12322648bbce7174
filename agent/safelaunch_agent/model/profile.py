"""The answer to `safelaunch-ctl profile`. Nodes fold their ranks, and the head folds the nodes."""

from collections.abc import Iterable
from itertools import chain

from msgspec import Struct

from safelaunch_agent.model.time_use import MOST_STACKS, Flames, Use

LONGEST_PROFILE = 300.0
ALIKE = 0.1  # in the share of each use
MOST_STACKS_IN_JOB = 40_000


class Profile(Struct, frozen=True):
    """Of ranks that spend their time alike. Seconds are summed over them."""

    ranks: tuple[int, ...]
    hosts: tuple[str, ...]
    step_seconds: float | None
    main: Flames
    workers: Flames = Flames()  # of their loaders, in samples

    @property
    def shares(self) -> dict[Use, float]:
        spent = dict.fromkeys(Use, 0.0)
        for use, _, seconds in self.main.stacks:
            spent[use] += seconds
        total = sum(spent.values()) or 1.0
        return {use: seconds / total for use, seconds in spent.items()}


def stacks_for_each(nodes: int) -> int:
    return max(min(MOST_STACKS, MOST_STACKS_IN_JOB // max(nodes, 1)), len(Use))


def fold(profiles: Iterable[Profile], most_stacks: int) -> tuple[Profile, ...]:
    """The smallest groups first, since the odd rank is mostly the one that matters."""
    groups: list[tuple[dict[Use, float], list[Profile]]] = []
    for profile in profiles:
        own = profile.shares
        like = (each for first, each in groups if all(abs(first[u] - own[u]) < ALIKE for u in Use))
        if (group := next(like, None)) is None:
            groups.append((own, group := []))
        group.append(profile)
    merged = (_merge(group, most_stacks) for _, group in groups)
    return tuple(sorted(merged, key=lambda each: (len(each.ranks), each.ranks)))


def _merge(group: list[Profile], most_stacks: int) -> Profile:
    return Profile(
        tuple(sorted(rank for each in group for rank in each.ranks)),
        tuple(dict.fromkeys(host for each in group for host in each.hosts)),
        next((each.step_seconds for each in group if each.step_seconds), None),
        Flames.of(chain.from_iterable(each.main.paths() for each in group), most_stacks),
        Flames.of(chain.from_iterable(each.workers.paths() for each in group), most_stacks),
    )

"""Turns a job's profile into text, or into a file for speedscope."""

import json
from collections import defaultdict

from safelaunch_agent.model.ctl_messages import JobAnswer
from safelaunch_agent.model.profile import Profile
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.time_use import Flames, Site, Use, site_of
from safelaunch_agent.model.wording import numbered, some_of
from safelaunch_agent.output.slow_notes import describe_site, seconds

NAMES = {
    Use.PEERS: "waiting for peers",
    Use.GPU: "waiting for the GPU",
    Use.COLLECTOR: "Python's collector",
}
SMALLEST_SHARE, SECOND_LINE = 0.005, 0.05
GROUPS_SHOWN = 8


def describe(job: JobAnswer) -> str:
    """Past `GROUPS_SHOWN` it keeps the oddest, and the commonest to compare them with."""
    groups = job.profiles
    shown = [*groups[: GROUPS_SHOWN - 1], *groups[GROUPS_SHOWN - 1 :][-1:]]
    lines = [line for group in shown for line in _describe_group(group)]
    if len(shown) < len(groups):
        lines.append(f"and {len(groups) - len(shown)} other groups, which --output keeps")
    sampled = {rank for group in groups for rank in group.ranks}
    if missing := [each for each in range(job.world_size) if each not in sampled]:
        lines.append(f"no samples from {numbered('rank', missing)}")
    return "\n".join(lines)


def _describe_group(group: Profile) -> list[str]:
    step = f": a step takes {seconds(group.step_seconds)}" if group.step_seconds else ""
    lines, sites = [f"{_who(group)}{step}"], _sites(group.main)
    for use, share in sorted(group.shares.items(), key=lambda pair: -pair[1]):
        if share >= SMALLEST_SHARE:
            first, *others = [each for each in sites if each.use is use]
            lines.append(f"  {share:4.0%}  {_name(use):<20} {_place(first, sites, share)}".rstrip())
            more = [each for each in others if sites[each] >= SECOND_LINE]
            lines += [f"  {'':26} {_place(each, sites, share)}" for each in more]
    if workers := _sites(group.workers):
        busy = {site: share for site, share in workers.items() if site.use is Use.DATA}
        lines.append(f"  the loader's workers are busy {sum(busy.values()):.0%} of the time")
        lines += [
            f"  {share:4.0%}  {describe_site(site)}"
            for site, share in busy.items()
            if share >= SECOND_LINE
        ]
    return lines


def _place(site: Site, sites: dict[Site, float], whole: float) -> str:
    part = "" if whole - sites[site] < SMALLEST_SHARE else f"{sites[site]:.0%} in "
    return f"{part}{describe_site(site)}" if site.line else ""


def _sites(flames: Flames) -> dict[Site, float]:
    """Each with its share, the commonest first."""
    spent: defaultdict[Site, float] = defaultdict(float)
    for (use, frames), time in flames.paths():
        site = site_of(frames)
        spent[Site(use, site.line, site.within)] += time
    whole = sum(spent.values())
    return {site: time / whole for site, time in sorted(spent.items(), key=lambda pair: -pair[1])}


def _who(group: Profile) -> str:
    return f"{numbered('rank', group.ranks)} on {some_of(group.hosts)}"


def _name(use: Use) -> str:
    return NAMES.get(use, use.value)


def for_speedscope(job: JobAnswer) -> bytes:
    """One profile for each group, and one for its workers. A stack's root is its use."""
    frames: dict[Frame, int] = {}

    def encode(name: str, flames: Flames, unit: str, ranks: int) -> dict[str, object]:
        samples, weights = [], []
        for (use, stack), time in sorted(flames.paths(), key=lambda pair: str(pair[0])):
            root = "idle" if unit == "none" and use is Use.OTHER else _name(use)
            path = Frame("", 0, f"[{root}]"), *stack
            samples.append([frames.setdefault(each, len(frames)) for each in path])
            weights.append(time / ranks)
        span = {"unit": unit, "startValue": 0, "endValue": sum(weights)}
        return {"type": "sampled", "name": name, **span, "samples": samples, "weights": weights}

    profiles = []
    for group in job.profiles:
        profiles.append(encode(_who(group), group.main, "seconds", len(group.ranks)))
        if group.workers.stacks:
            profiles.append(encode(f"loader's workers of {_who(group)}", group.workers, "none", 1))
    return json.dumps(
        {
            "$schema": "https://www.speedscope.app/file-format-schema.json",
            "exporter": "safelaunch",
            "shared": {"frames": list(map(_encode_frame, frames))},
            "profiles": profiles,
        }
    ).encode()


def _encode_frame(frame: Frame) -> dict[str, object]:
    if not frame.file:
        return {"name": frame.function}
    name = f"{frame.function} ({frame.file.rpartition('/')[2]}:{frame.line})"
    return {"name": name, "file": frame.file, "line": frame.line}

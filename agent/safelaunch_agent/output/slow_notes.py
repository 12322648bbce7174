"""The words for a slow job."""

from safelaunch_agent.model.report import Line, SlowNote
from safelaunch_agent.model.slowness import Bound, Contention, SlowCause, Slowness
from safelaunch_agent.model.stacks import Frame
from safelaunch_agent.model.time_use import Site, Use
from safelaunch_agent.model.wording import advise_excluding, counted, numbered, some_of

# What one rank does, and what several do.
DOINGS = {
    SlowCause.DATA: ("it waits for data", "they wait for data"),
    SlowCause.COLLECTOR: ("Python's collector stops it", "Python's collector stops them"),
    SlowCause.OWN_WORK: ("it works alone between steps", "they work alone between steps"),
    SlowCause.SAME_LINES: (
        "it takes longer for the same lines",
        "they take longer for the same lines",
    ),
    SlowCause.STAGE: ("its pipeline stage is the heaviest", "their pipeline stage is the heaviest"),
    SlowCause.STARVED: ("it waits for a CPU", "they wait for a CPU"),
}
ON_GPU = ("its GPU takes longer for the same work", "their GPUs take longer for the same work")
OF_ALL = {
    SlowCause.DATA: "all ranks wait for data",
    SlowCause.COLLECTOR: "Python's collector stops all ranks",
    SlowCause.OWN_WORK: "all ranks save checkpoints",
    SlowCause.UNEVEN: "the ranks' work is uneven",
}
CURES = {
    SlowCause.COLLECTOR: "gc.freeze() after the set-up; or gc.disable(), and gc.collect() on all "
    "ranks at the same step",
    SlowCause.STAGE: "move layers from that stage to the others; it is the split, and no node",
    SlowCause.UNEVEN: "give the ranks equal work in each step, as by grouping samples by length",
}


def note_of(found: Slowness, attempt: int) -> SlowNote:
    site = found.worker or found.site
    line = site and site.line
    return SlowNote(
        found.cause.value,
        _headline(found),
        round(found.cost, 3),
        list(found.ranks),
        list(found.hosts),
        Line(line.file, line.line, line.function, "") if line else None,
        list(filter(None, _details(found))),
        _cure(found),
        attempt,
    )


def _headline(found: Slowness) -> str:
    share = f"{found.bound.value}{found.cost:.0%} of its time"
    if found.cause is SlowCause.SLOWER:
        return f"the job has become slower, which costs it {share}"
    if not found.ranks:
        return f"{OF_ALL[found.cause]}, which costs the job {share}"
    several = len(found.ranks) > 1
    on_gpu = found.on_gpu and found.cause is SlowCause.SAME_LINES
    doing = (ON_GPU if on_gpu else DOINGS[found.cause])[several]
    return f"{_who(found)} cost{'' if several else 's'} the job {share}; {doing}"


def _who(found: Slowness) -> str:
    return f"{numbered('rank', found.ranks)} on {some_of(found.hosts)}"


def _details(found: Slowness) -> list[str]:
    is_one = len(found.ranks) == 1
    lines = []
    if found.cause is SlowCause.UNEVEN:
        lines.append("the last rank differs from step to step, so no node is at fault")
    if found.worker:
        whose = "its loader's worker is" if is_one else "their loaders' workers are"
        lines.append(f"{whose} in {describe_site(found.worker)}")
    elif found.site and found.site.line and found.cause is not SlowCause.SLOWER:
        spends = "it spends" if is_one else "each spends"
        lines.append(f"{spends} {found.site_share:.0%} of its time in {describe_site(found.site)}")
    if found.contention:
        lines.append(_describe_contention(found.contention))
    if found.gpu_slowdowns:
        lines.append(f"the GPU is slowed down by {' and '.join(found.gpu_slowdowns)}")
    if change := found.change:
        times = f"{seconds(change.after)}, and took {seconds(change.before)} before"
        lines.append(f"since about step {change.step} a step takes {times}")
    elif found.step_seconds and found.bound is not Bound.AT_MOST:
        would = seconds(found.step_seconds * (1 - found.cost))
        or_less = " or less" if found.bound is Bound.AT_LEAST else ""
        lines.append(f"a step takes {seconds(found.step_seconds)}, and would take {would}{or_less}")
    if change and change.grown and found.cause is SlowCause.SLOWER:
        what = {Use.PEERS: "the wait for peers", Use.GPU: "the wait for the GPU"}
        lines.append(
            f"{what.get(change.grown.use, 'the time')} in {describe_site(change.grown)} has grown "
            f"by {seconds(change.growth)} a step, on {_who(found) if found.ranks else 'all ranks'}"
        )
    return lines


def _describe_contention(held: Contention) -> str:
    if held.swaps:
        return "its memory is being swapped"
    waits = f"it waits for a CPU {held.cpu_wait:.0%} of the time"
    if held.is_throttled:
        return f"{waits}, as its cgroup's CPU quota is used up"
    if held.neighbour:
        return f"{waits}, beside {held.neighbour}, which is not of this job"
    return f"{waits}, and may use {counted(held.cpus, 'CPU')}"


def _cure(found: Slowness) -> str:
    hosts = some_of(found.hosts)
    if held := found.contention:
        if held.swaps:
            return f"use less memory on {hosts}, or ask for more"
        if held.neighbour and not held.is_throttled:
            return f"end that process, or have {hosts} to yourself (--exclusive)"
        return f"more CPUs on {hosts} (--cpus-per-task), or fewer threads and workers"
    if found.gpu_slowdowns:
        return advise_excluding(hosts)
    match found.cause:
        case SlowCause.DATA:
            workers = "more workers" if found.worker else "a DataLoader with workers (num_workers)"
            return f"{workers}, or faster storage{f' on {hosts}' if hosts else ''}"
        case SlowCause.OWN_WORK if found.site and found.site.use is Use.SAVING:
            return "save less often, or in the background (async_save)"
        case SlowCause.OWN_WORK if found.site and found.site.use is Use.EVALUATING:
            return "evaluate on all ranks, each with its share of the data; or less often"
        case SlowCause.OWN_WORK:
            return "do that less often, or in a thread or process of its own"
        case SlowCause.SAME_LINES:
            return f"see whether it gets more work than the others; if not, run without {hosts}"
    return CURES.get(found.cause, "")


def describe_site(site: Site) -> str:
    own = _describe_frame(site.line) if site.line else "torch's own code"
    return f"{_describe_frame(site.within)}, from {own}" if site.within else own


def _describe_frame(frame: Frame) -> str:
    return f"{frame.function} ({frame.file.rpartition('-packages/')[2]}:{frame.line})"


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value >= 0.0995 else f"{1000 * value:.2g} ms"

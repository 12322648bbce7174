"""Finds the rank at fault when an error is about other ranks than the first that has raised it."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from safelaunch_agent.diagnosis.hangs.job_snapshot import JobSnapshot
from safelaunch_agent.diagnosis.hangs.library_calls import SAME_MODEL
from safelaunch_agent.model.ddp_state import DdpState, Parameters, parameters_in
from safelaunch_agent.model.incidents import Cause, Incident
from safelaunch_agent.model.waits import from_spans
from safelaunch_agent.model.wording import NOBODY_SINGLED_OUT, counted, numbered

SIDES_SHOWN = 3


def between_models(cause: Incident, job: JobSnapshot) -> Incident | None:
    """DDP's messages have one shape of the two, and take rank 0's for the right one."""
    first = cause.suspects[0] if cause.suspects else cause.rank
    if first is None or not (own := _state(first, job)).wrapping or not own.outlines:
        return None
    members = from_spans(own.wrapping, job.world_size)
    # Each compares itself with the first, so one that has not raised is like that.
    firsts = _state(min(members, default=first), job).outlines if cause.compared else ()
    by_outlines: dict[tuple[bytes, ...], list[int]] = {}
    for rank in sorted(members):
        # Unless they have been compared, a rank outside the constructor may not have come to it.
        if (state := _state(rank, job)).wrapping or cause.compared:
            by_outlines.setdefault(state.outlines or firsts, []).append(rank)
    by_shapes: dict[object, tuple[Parameters, list[int]]] = {}
    for outlines, ranks in by_outlines.items():
        if model := _counterpart(parameters_in(own.outlines[0]), outlines):
            by_shapes.setdefault(tuple(shape for _, shape in model), (model, []))[1].extend(ranks)
    if len(by_shapes) < 2:
        return None
    *odd, (usual, most) = sorted(by_shapes.values(), key=lambda side: len(side[1]))
    lines = [
        f"{_who_has(ranks)} {_describe_model(model, unlike=usual)}"
        for model, ranks in odd[:SIDES_SHOWN]
    ]
    lines.append(f"{_who_has(most)} {_describe_model(usual, unlike=odd[0][0])}")
    suspects = [rank for _, ranks in odd for rank in ranks]
    what = f"built another model than the other ranks{job.place(suspects[0])}"
    if 2 * len(most) <= len(members):
        suspects, what = suspects + most, f"they built different models; {NOBODY_SINGLED_OUT}"
    frames = job.frames(suspects[0])
    found = Incident(Cause.RANK_FAILED, job.hosts(suspects), what, frames=frames, advice=SAME_MODEL)
    return found.adding(*lines).blaming(suspects)


def _state(rank: int, job: JobSnapshot) -> DdpState:
    return job.main_thread(rank).ddp or DdpState()


def _counterpart(model: Parameters, outlines: Sequence[bytes]) -> Parameters:
    """On NCCL a rank that has found no difference goes on, and it may have several models."""
    models = map(parameters_in, outlines)
    return max(models, key=lambda each: len(dict(each).keys() & dict(model).keys()), default=())


def _who_has(ranks: Sequence[int]) -> str:
    return f"{numbered('rank', ranks)} {'has' if len(ranks) == 1 else 'have'}"


def _describe_model(model: Parameters, unlike: Parameters) -> str:
    """By its count, and the first parameter that the other lacks or has in another shape."""
    if len(model) == len(unlike):
        own = [one for one, other in zip(model, unlike, strict=True) if one[1] != other[1]]
    else:
        others = set(unlike)
        own = [each for each in model if each not in others]
    examples = (f", with {name} of shape {list(shape)}" for name, shape in own)
    return counted(len(model), "parameter") + next(examples, "")


def between_errors(cause: Incident, known: Sequence[Incident], job: JobSnapshot) -> Incident | None:
    """For errors that each set the rank that raises it beside another, in whatever words.

    A rank may also be a tensor's or an adapter's. But then not every message has its raiser's.
    """
    alike = (each for each in known if each.compared and each.exception == cause.exception)
    errors = {each.rank: each for each in alike if each.rank is not None}
    if not cause.compared or any(rank not in each.compared for rank, each in errors.items()):
        return None
    opponents: dict[int, set[int]] = {}
    for one, other in (each.compared for each in errors.values()):
        opponents.setdefault(one, set()).add(other)
        opponents.setdefault(other, set()).add(one)
    if max(opponents) >= job.world_size:
        return None
    majority = max(opponents.values(), key=len)
    if 2 * len(majority) > job.world_size:
        odd = sorted({each for rank in majority for each in opponents[rank]} - majority)
        return _blame(odd, errors, job, singled_out=True)
    if len(errors) == 1 and job.world_size > 2:  # the others have had their time, and agree
        return None
    return _blame(sorted(opponents), errors, job, singled_out=False)


def _blame(
    ranks: list[int], errors: Mapping[int, Incident], job: JobSnapshot, singled_out: bool
) -> Incident:
    own = next((errors[rank] for rank in ranks if rank in errors), None)
    others = [each for each in errors.values() if not own or each.what != own.what][:1]
    what = "differs from the other ranks" if singled_out else f"they differ; {NOBODY_SINGLED_OUT}"
    what += f": {own.what}" if own else ""
    found = replace(own or others[0], host=job.hosts(ranks), what=what)
    return found.adding(*(f"rank {each.rank} raised {each.what}" for each in others)).blaming(ranks)


def behind_relayed(cause: Incident, known: Sequence[Incident], job: JobSnapshot) -> Incident:
    """A subgroup numbers its ranks anew, so a rank counts only if it has raised that error too."""
    alike = (each for each in known if each.relayed == cause.relayed)
    failed = [each for each in alike if each.rank in cause.relayed]
    ranks = [each.rank for each in failed if each.rank is not None]
    return replace(failed[0], host=job.hosts(ranks)).blaming(ranks) if failed else cause

"""Explains a mismatch in which a collective is not the script's own, but DDP's or FSDP's.

The script's own call on the other side is then mostly innocent: it has only met the wrong partner.
"""

from collections.abc import Collection

from safelaunch_agent.diagnosis.known_errors import FIND_UNUSED
from safelaunch_agent.model.ddp_state import Backward, DdpState
from safelaunch_agent.model.origins import Purpose
from safelaunch_agent.model.wording import SAME_STEPS, some_of

SAME_MODEL = "build the same model on every rank, from the same config and code"
EVERY_BACKWARD = "call backward() on every rank or on none; for a bad batch, use a loss of zero"
UNWRAPPED = (
    "to run the model on some ranks only, as in validation, call model.module; "
    "in training, give every rank the same number of steps"
)
SAME_MODULES = (
    "under FSDP every rank must build the same model and run the same layers; "
    "let none skip a layer or a backward(), or evaluate, generate or save alone"
)
EVERY_RANK = "make that call on every rank, even if only one needs its result"
# If several are in one mismatch, the first of them says most.
ADVICE = {
    Purpose.DDP_START: SAME_MODEL,
    Purpose.WHOLE_TENSOR: EVERY_RANK,
    Purpose.CHECKPOINT: EVERY_RANK,
    Purpose.FSDP_GATHER: SAME_MODULES,
    Purpose.FSDP_REDUCTION: SAME_MODULES,
    Purpose.DDP_REDUCTION: f"if a batch may leave parameters unused, {FIND_UNUSED}; "
    "and call backward() equally often on every rank",
    Purpose.DDP_BUFFERS: UNWRAPPED,
    Purpose.DDP_BUCKETS: UNWRAPPED,
    Purpose.BATCH_NORM: "run every SyncBatchNorm on all ranks, or call eval() first",
}


def accuse(
    own: Purpose | None, peers: Purpose | None, call: str, ddp: DdpState | None
) -> tuple[str, str] | None:
    """What the odd rank has done, and the cure. `call` is its own, with its place."""
    if peers is Purpose.DDP_REDUCTION and own is not peers:
        missed = f"{peers.value}, in which its peers wait; it is in {call}"
        if ddp and ddp.backward is Backward.PARTIAL:
            left_out = some_of(ddp.left_out) or "some parameters"
            return f"its backward pass left out {left_out}, and never started {missed}", FIND_UNUSED
        if ddp and ddp.backward is Backward.COMPLETE:
            return f"has made too few backward passes, and not started {missed}", EVERY_BACKWARD
        return f"never started {missed}", ADVICE[peers]
    if own is Purpose.DDP_REDUCTION and own is not peers:
        return f"has made more backward passes than its peers, and is alone in {call}", SAME_STEPS
    if peers in (Purpose.DDP_BUFFERS, Purpose.DDP_BUCKETS) and own is None:
        return f"has made too few forward passes, and is in {call}", f"{SAME_STEPS} or skip a batch"
    if own and own is peers:
        return f"has other tensors than its peers in {call}", ADVICE[own]
    if own:
        return f"is alone in {call}", advice_for({own, peers})
    return (f"never started {peers.value}; it is in {call}", ADVICE[peers]) if peers else None


def advice_for(purposes: Collection[Purpose | None]) -> str:
    return next((advice for purpose, advice in ADVICE.items() if purpose in purposes), "")


def advice_for_absence(purpose: Purpose | None) -> str:
    """For a rank that has finished while its peers wait."""
    if purpose in (Purpose.DDP_REDUCTION, Purpose.FSDP_REDUCTION):
        return f"{SAME_STEPS} or skip a backward()"
    return advice_for([purpose]) or SAME_STEPS

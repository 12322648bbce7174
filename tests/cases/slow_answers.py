"""What must be said of each job of `slow_job.py`."""

import re

STEP, STYLES = 0.2, ("ddp", "fsdp2", "trainer")
# For each kind: the note's kind, whether it names the rank, and its function.
ANSWERS = {
    "one_loader": ("data", True, "read_from_cold_storage"),
    "all_loaders": ("data", False, "read_from_cold_storage"),
    "same_lines": ("same lines", True, "compute"),
    "uneven": ("uneven", False, None),
    "collector": ("collector", True, "after_step"),
    "logging": ("own work", True, "post_metrics"),
    "checkpoint": ("own work", True, "save_checkpoint"),
    "slower": ("slower", False, "post_metrics"),
    "stage": ("stage", True, "compute"),
}
SLOW = [(kind, style) for style in STYLES for kind in ANSWERS if kind != "stage"]
SLOW.append(("stage", "pipeline"))
_FINE = "noise", "lengths", "warm_up", "evaluation", "prefetch", "one_save"
HEALTHY = [
    ("fine", "pipeline"),
    ("fine_compile", "ddp"),
    ("fine_noise", "pipeline"),
    *((f"fine_{kind}", style) for style in STYLES for kind in _FINE),
]
ONLY_ON_GPUS = [("fine_hidden", "ddp")]


def true_cost(kind, rank, slowdown, ranks, output):
    """The time that was planted, as a share of the step that the job has measured itself."""
    (found,) = re.findall(rf"rank {rank} measured (\S+) ([\d.e-]+)", output)
    step, between_steps = map(float, found)
    if kind == "one_loader":  # beyond what a peer takes to get its batch
        peers = re.findall(r"rank \d+ measured \S+ ([\d.e-]+)", output)
        return (between_steps - min(map(float, peers))) / step
    if kind == "stage":  # GPipe has eight batches, and only the first is not held up by it
        return 7 * slowdown * STEP / 4 * (1 - 1 / ranks) / step
    return (between_steps if kind == "collector" else slowdown * STEP) / step


def whats_wrong(notes, kind, rank, on_gpu):
    """Empty if nothing is."""
    expected, names_rank, function = ANSWERS[kind]
    if on_gpu and function == "compute":  # no stack shows where a GPU spends its time
        function = None
    said = [(each["kind"], each["ranks"], (each["line"] or {}).get("function")) for each in notes]
    return "" if said == [(expected, [rank] * names_rank, function)] else f"it said {said}"

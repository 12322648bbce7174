"""The cures for errors whose own words mislead, or leave the cure out."""

import re

from safelaunch_agent.model.wording import SAME_CALLS

FIND_UNUSED = "pass find_unused_parameters=True to DistributedDataParallel"
CURES = {
    r"DataLoader worker .*killed by signal: Killed": (
        "suspect the kernel's OOM killer: ask for more memory (--mem), or use fewer loader workers"
    ),
    r"^(ModuleNotFound|Import)Error": "install it for this Python, on every node",
    r"Expected to have finished reduction in the prior": FIND_UNUSED,
    r"Detected mismatch between collectives": f"{SAME_CALLS}, with tensors of the same shape",
    r"AF_UNIX path too long": "set TMPDIR to a path of 75 bytes or fewer",
}


def cure_by_words(text: str) -> str:
    return next((cure for words, cure in CURES.items() if re.search(words, text)), "")

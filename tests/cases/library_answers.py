"""What the root cause must say for each fault of `library_job.py`."""

import re

DDP, EVERY_STYLE = ("ddp", "trainer"), ("ddp", "fsdp2", "trainer")
REDUCTION = "DDP's reduction of gradients"
FSDP = "FSDP's .* try: under FSDP every rank must"

# The kind, its styles, and a pattern for the root cause's words and advice.
_ANSWERS = [
    ("other_count", DDP, "has 8 parameters, with text.2.weight .* have 6 parameters"),
    ("other_shape", DDP, r"text.0.weight of shape \[12, 8\].* text.0.weight of shape \[8, 8\]"),
    ("other_count", ["fsdp2"], f"other tensors than its peers in {FSDP} build the same model"),
    ("other_shape", ["fsdp2"], f"other tensors than its peers in {FSDP} build the same model"),
    ("unused_branch", DDP, f"never started {REDUCTION}.* try: .*find_unused_parameters"),
    ("skipped_backward", DDP, rf"started {REDUCTION}.* try: .*call backward\(\)"),
    ("validates_alone", DDP, "alone in DDP's broadcast of buffers.* try: .*model.module"),
    ("unused_branch", ["fsdp2"], FSDP),
    ("skipped_backward", ["fsdp2"], FSDP),
    ("validates_alone", ["fsdp2"], FSDP),
    ("stuck_in_save", ["trainer"], r"never arrived .* train_with_trainer, saving \(transformers/"),
    ("disk_full", EVERY_STYLE, r"/small on \S+ is full .*small/model.pt is incomplete"),
    ("no_inodes", EVERY_STYLE, r"/small on \S+ has run out of inodes"),
    ("no_descriptors", EVERY_STYLE, r"run out of file descriptors \(the limit is 200\)"),
    ("long_tmpdir", EVERY_STYLE, "OSError: AF_UNIX path too long.* try: set TMPDIR"),
    ("unpicklable", EVERY_STYLE, "TypeError: cannot pickle '_thread.lock'"),
    ("unread_future", EVERY_STYLE, "its future at .* in read_shard: KeyError: 'shard 4711'"),
    ("killed", EVERY_STYLE, r"SIGKILL .*last seen at \S+ in fill_memory, [\d.]+ s before"),
    ("silent_exit", EVERY_STYLE, r"code 3 .*last seen at \S+ in fill_memory, [\d.]+ s before"),
]
ANSWERS = {(kind, style): pattern for kind, styles, pattern in _ANSWERS for style in styles}
HARMLESS = [
    *((kind, style) for kind in ("fine_unused", "fine_validation") for style in DDP),
    *((kind, style) for kind in ("fine_errors", "fine_full_disk") for style in EVERY_STYLE),
]
NEED_A_TIMEOUT = {"stuck_in_save", "long_tmpdir", "unpicklable", "unread_future"}
# The command that follows runs with its own `small/`.
WITH_SMALL_DISK = [
    *("unshare", "-rm", "sh", "-c"),
    'mkdir small && mount -t tmpfs -o size=1m,nr_inodes=20 small small && exec "$@"',
    "sh",
]


def is_right(cause, kind, style, rank):
    """`cause` is the JSON report's."""
    words = " ".join([cause["what"], *cause["details"], "try:", cause["advice"]])
    return cause["rank"] == rank and bool(re.search(ANSWERS[kind, style], words))

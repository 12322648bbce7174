"""What the root cause must say for each fault of `puzzling_job.py`."""

import re

# A pattern for each variant.
ANSWERS = {
    "alike": ["each is idle at .* in wait_for_build"] * 2,
    "wrong_size": ["in train with world_size=512, but the job has {size} ranks"] * 2,
    "wrong_rank": [r"in train with rank=\d, but its RANK is {rank}"] * 2,
    "wrong_port": [r"with the address 127.0.0.1:9, .* the job's is \S+:\d+"] * 2,
    "stuck_worker": ["its loader's worker stands at .* in fetch_sample"] * 2,
    "spawned_worker": ["worker stands at .* in fetch_sample", "SIGSEGV at .* in decode_sample"],
    "crashed_worker": ["SIGBUS at .* in decode_sample", "SIGSEGV at .* in decode_sample"],
    "crashed_pool": ["SIGBUS at .* in decode_sample", "died at .* in decode_sample of SIGSEGV"],
    "dead_producer": ["has died at .* in check_labels of ValueError: label 4711"] * 2,
    "thread_collective": ["in its thread .* in gather_save_plan"] * 2,
    "hard_exit": ["ValueError: label 4711 .* it printed that exception last"] * 2,
    "segment": [r"SIGKILL .* cache-\d+ \(1 MiB\)"] * 2,
}
END_BY_THEMSELVES = {
    *((kind, variant) for kind in ("crashed_worker", "hard_exit", "segment") for variant in (0, 1)),
    *(("wrong_port", 1), ("spawned_worker", 1), ("crashed_pool", 0)),
}
HARMLESS = ["slow_alike", "slow_worker", "slow_thread", "slow_reversed"]


def is_right(cause, kind, rank, variant, size):
    """`cause` is the JSON report's."""
    all_alike = kind == "alike" or (kind, variant) == ("wrong_size", 1)
    blamed = cause["suspects"] or [cause["rank"]]
    pattern = ANSWERS[kind][variant].format(rank=rank, size=size)
    return (
        blamed == (list(range(size)) if all_alike else [rank])
        and bool(re.search(pattern, " ".join([cause["what"], *cause["details"]])))
        and "network" not in cause["advice"]
    )

"""The counters of both cgroup versions, on made-up files."""

import pytest

from safelaunch_agent.probes.cgroup import MemoryWatch, ProcessWatch

V1 = "4:memory:/job/step", "cgroup cgroup rw,memory", "memory.oom_control"
V2 = "0::/job/step", "cgroup2 cgroup2 rw", "memory.events"


@pytest.mark.parametrize(
    ("membership", "mount", "counter", "limit", "peak", "unlimited"),
    [
        (*V1, "memory.limit_in_bytes", "memory.max_usage_in_bytes", "9223372036854771712"),
        (*V2, "memory.max", "memory.peak", "max"),
    ],
    ids=["v1", "v2"],
)
def test_only_a_new_kill_counts_and_the_tightest_limit_is_named(
    tmp_path, membership, mount, counter, limit, peak, unlimited
):
    step = tmp_path / "mount/job/step"
    step.mkdir(parents=True)
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 / {tmp_path}/mount rw - {mount}\n")
    (step / limit).write_text(unlimited)
    (step.parent / limit).write_text(str(8 * 2**30))
    (step.parent / peak).write_text(str(8 * 2**30 - 4096))
    (step / counter).write_text("oom_kill_disable 0\noom_kill 2\n")
    watch = MemoryWatch(tmp_path)
    assert watch.describe_kill() is None
    (step / counter).write_text("oom_kill_disable 0\noom_kill 3\n")
    assert watch.describe_kill() == "limit 8.0 GiB, peak 8.0 GiB"


def test_processes_have_run_out_only_after_a_new_refusal(tmp_path):
    step = tmp_path / "mount/job/step"
    step.mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 / {tmp_path}/mount rw - {V2[1]}\n")
    (step / "pids.max").write_text("max\n")
    (step.parent / "pids.max").write_text("512\n")
    (step.parent / "pids.events").write_text("max 2\n")
    watch = ProcessWatch(tmp_path)
    assert watch.limit_reached() is None
    (step.parent / "pids.events").write_text("max 3\n")
    assert watch.limit_reached() == 512

"""A private part of torch that has gone costs one feature and one notice, and never the job."""

import re
from pathlib import Path

import pytest

from safelaunch_agent.rank import hooks, torch_private

NATIVE = "torch._C._distributed_c10d"
TABLES = "pg_map pg_names pg_group_ranks pg_backend_config pg_to_tag tags_to_pg default_pg"
# Where these are gone we do without, and lose nothing.
DISPENSABLE = [f"{hooks.C10D}._FR_SELF_RECORDING_BACKENDS", f"{NATIVE}.ProcessGroupNCCL._shutdown"]
PRIVATE = [
    *(".".join(hook.value[:2]) for hook in hooks.IN_TORCH if hook.value[1].startswith("_")),
    f"{hooks.C10D}.rendezvous",
    f"{hooks.C10D}._world",
    *(f"{hooks.C10D}._World.{name}" for name in TABLES.split()),
    NATIVE,
    "torch._inductor",
    *(f"{NATIVE}._dump_{name}_trace{form}" for name in ("fr", "nccl") for form in ("", "_json")),
    f"{NATIVE}.Reducer._check_reducer_finalized",
    f"{NATIVE}.ProcessGroup._device_types",
    f"{NATIVE}.ProcessGroup._get_backend",
    f"{NATIVE}.ProcessGroup.register_pre_hook",
    f"{NATIVE}.ProcessGroup.unregister_pre_hook",
    f"{NATIVE}.PreHookArgs.op_id",
    f"{NATIVE}.Backend._get_sequence_number_for_group",
    f"{NATIVE}.Backend.Options._timeout",
    f"{NATIVE}.ProcessGroupNCCL._group_start",
    f"{NATIVE}.ProcessGroupNCCL._group_end",
    *DISPENSABLE,
]

# It gives us cause to use each of them. A subgroup's destroy makes us read the recorders.
JOB = """
    import torch.utils.data
    start("cpu:gloo,cuda:nccl")
    step(pair := dist.new_group())
    dist.all_reduce(torch.ones(1))
    list(torch.utils.data.DataLoader([0], num_workers=1))
    graph = capture()
    dist.destroy_process_group(pair)
    print("total", step())
"""


def run_without(gpus, paths):
    env = {"HIDE": " ".join(paths)}
    job = gpus.launch(JOB, "--preload=hide_private_api", "--hang-timeout=600", env=env)
    assert job.finish() == [0]
    assert job.output.count("total 2.0") == 2 and "Traceback" not in job.output
    assert all(re.match("safelaunch: this torch has no .*, so we cannot", n) for n in job.notices)
    return job.notices


@pytest.mark.parametrize("path", PRIVATE, ids=lambda path: path.rpartition(".")[2])
@pytest.mark.long
def test_without_each(gpus, path):
    notices = run_without(gpus, [path])
    was_missed = (gpus.lab.folder / "missed").exists()
    if not was_missed:
        pytest.skip("we have no use for it in this torch")
    names = [re.search(r"has no (\w+)", notice)[1] for notice in notices]
    assert names == [path.rpartition(".")[2]] * (path not in DISPENSABLE)


@pytest.mark.parametrize("within", [NATIVE, f"{hooks.C10D}._World", hooks.C10D])
def test_without_many(gpus, within):
    notices = run_without(gpus, [path for path in PRIVATE if path.rpartition(".")[0] == within])
    assert notices and len(set(notices)) == len(notices)


def test_none_is_left_out():
    source = Path(torch_private.__file__).read_text()
    used = set(re.findall(r"""[\w)\]]\.(_[a-z]\w+)|"(_[A-Za-z]\w+)\"""", source))
    assert used and {"".join(each) for each in used} <= {p.rpartition(".")[2] for p in PRIVATE}

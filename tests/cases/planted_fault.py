"""A job on 4 ranks with overlapping subgroups. Arguments: KIND RANK STEP PLACE [MODEL+HABIT].

With the last of them it runs on NCCL, and without as DDP on gloo.
"""

import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

kind, culprit, fatal_step, fatal_place, *style = sys.argv[1:]
model, _, habit = "".join(style).partition("+")
if style:
    import gpu_job
ones = gpu_job.ones if style else torch.ones


def fault(group):
    seconds = 12 if kind.startswith("slow_") else 600
    match kind.removeprefix("slow_"):
        case "sleep":
            time.sleep(seconds)
        case "spin":
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                pass
        case "gil":
            ctypes.PyDLL(None).sleep(seconds)
        case "kernel":
            gpu_job.run_kernel(seconds)
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "raise" | "finally":
            raise ValueError("corrupt sample")
        case "assert":
            gpu_job.fail_assert()
        case "segfault":
            ctypes.string_at(0)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "return":
            sys.exit()
        case "exit":
            os._exit(0)
        case "collective":
            dist.broadcast(ones(300), src=rank, group=group)
        case "size":
            dist.all_reduce(ones(3000), group=group)


def make_gloo_trainer():
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
    return lambda: ddp(torch.randn(4, 16)).sum().backward()


if style:
    gpu_job.start("cpu:gloo,cuda:nccl" if habit == "gloo" else "nccl", eager=habit != "lazy")
else:
    dist.init_process_group("gloo")
rank = dist.get_rank()
trios = [(members, dist.new_group(members)) for members in ([0, 1, 2], [1, 2, 3])]
own = [group for members, group in trios if rank in members]
train = gpu_job.make_trainer(model) if style else make_gloo_trainer()
graph = gpu_job.capture() if habit == "graph" else None
place = "subgroup" if kind in ("collective", "size") else fatal_place
try:
    for step in range(8):
        due = (rank, step) == (int(culprit), int(fatal_step))
        if due and place == "forward":
            fault(None)
        train()
        if habit == "sends":
            gpu_job.exchange()
        if due and place == "subgroup":
            fault(own[0])
        for group in own:
            dist.all_reduce(ones(300), group=group)
        if style:
            torch.cuda.synchronize()
    dist.barrier()
finally:
    if kind == "finally":
        dist.destroy_process_group()
        time.sleep(3 * (rank == int(culprit)))

"""An NCCL job on 4 ranks with overlapping subgroups. Arguments: KIND RANK STEP PLACE STYLE."""

import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from gpu_job import capture, exchange, fail_assert, make_trainer, ones, rank, run_kernel, start

kind, culprit, fatal_step, fatal_place, style = sys.argv[1:]
model, _, habit = style.partition("+")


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
            run_kernel(seconds)
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "raise" | "finally":
            raise ValueError("corrupt sample")
        case "assert":
            fail_assert()
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "return":
            sys.exit()
        case "exit":
            os._exit(0)
        case "collective":
            dist.broadcast(ones(300), src=rank, group=group)


start("cpu:gloo,cuda:nccl" if habit == "gloo" else "nccl", eager=habit != "lazy")
trios = [(members, dist.new_group(members)) for members in ([0, 1, 2], [1, 2, 3])]
own = [group for members, group in trios if rank in members]
train = make_trainer(model)
graph = capture() if habit == "graph" else None
try:
    for number in range(8):
        due = (rank, number) == (int(culprit), int(fatal_step))
        if due and fatal_place == "forward" and kind != "collective":
            fault(None)
        train()
        if habit == "sends":
            exchange()
        if due and (fatal_place == "subgroup" or kind == "collective"):
            fault(own[0])
        for group in own:
            dist.all_reduce(ones(300), group=group)
        torch.cuda.synchronize()
    dist.barrier()
finally:
    if kind == "finally":
        dist.destroy_process_group()
        time.sleep(3 * (rank == int(culprit)))

"""A DDP job on 4 ranks with overlapping subgroups. Arguments: KIND RANK STEP PLACE."""

import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

kind, culprit, fatal_step, fatal_place = (
    sys.argv[1],
    int(sys.argv[2]),
    int(sys.argv[3]),
    sys.argv[4],
)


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
        case "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        case "raise" | "finally":
            raise ValueError("corrupt sample")
        case "segfault":
            ctypes.string_at(0)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "return":
            sys.exit()
        case "exit":
            os._exit(0)
        case "collective":
            dist.broadcast(torch.ones(300), src=rank, group=group)
        case "size":
            dist.all_reduce(torch.ones(3000), group=group)


dist.init_process_group("gloo")
rank = dist.get_rank()
trios = [(members, dist.new_group(members)) for members in ([0, 1, 2], [1, 2, 3])]
own = [group for members, group in trios if rank in members]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
try:
    for step in range(8):
        due = (rank, step) == (culprit, fatal_step)
        if due and fatal_place == "forward" and kind not in ("collective", "size"):
            fault(None)
        model(torch.randn(4, 16)).sum().backward()
        if due and (fatal_place == "subgroup" or kind in ("collective", "size")):
            fault(own[0])
        for group in own:
            dist.all_reduce(torch.ones(300), group=group)
    dist.barrier()
finally:
    if kind == "finally":
        dist.destroy_process_group()
        time.sleep(3 * (rank == culprit))

"""Rank 2 raises, closes its group in finally and is slow to exit, so its peers die first."""

import fcntl
import os

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
alive = os.open("alive", os.O_CREAT)
if rank != 2:
    fcntl.flock(alive, fcntl.LOCK_SH)
dist.init_process_group("gloo")
try:
    for step in range(5):
        if rank == 2 and step == 2:
            print("MARK rank 2 raises", flush=True)
            raise ValueError("corrupt sample")
        dist.all_reduce(torch.ones(1))
finally:
    dist.destroy_process_group()
    if rank == 2:
        fcntl.flock(alive, fcntl.LOCK_EX)  # stands in for flushing a metrics client

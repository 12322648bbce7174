"""Rank 2 raises, closes its group in finally and is slow to exit, so its peers die first."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
try:
    for step in range(5):
        if rank == 2 and step == 2:
            print("MARK rank 2 raises", flush=True)
            raise ValueError("corrupt sample")
        dist.all_reduce(torch.ones(1))
finally:
    dist.destroy_process_group()
    if rank == 2:
        time.sleep(3)  # stands in for flushing a metrics client

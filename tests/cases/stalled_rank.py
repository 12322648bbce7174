"""Rank 1 stops making progress at step 3 while its peers wait in all_reduce."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in range(6):
    if step == 3 and dist.get_rank() == 1:
        print("MARK rank 1 stalls", flush=True)
        time.sleep(600)
    dist.all_reduce(torch.ones(1))
dist.destroy_process_group()

"""Healthy: init, destroy and init again, with the last rank two seconds late the second time."""

import os
import time

import torch
import torch.distributed as dist

last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
for phase in range(2):
    time.sleep(2 if phase and last else 0)
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
    print(f"MARK phase {phase} done", flush=True)

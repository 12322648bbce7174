"""The last rank fails on attempt 0 only, and is 2 s late to init on later attempts."""

import os
import sys
import time

import torch
import torch.distributed as dist

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
rank, last = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1
print(f"MARK rank {rank} attempt {attempt} port {os.environ['MASTER_PORT']}", flush=True)
if attempt and rank == last:
    time.sleep(2)
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if attempt == 0 and rank == last:
    sys.exit(1)
dist.barrier()
dist.destroy_process_group()
print(f"rank {rank} succeeded on attempt {attempt}", flush=True)

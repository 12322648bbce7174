"""A healthy job that runs all_reduce ten times a second for the given number of seconds."""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
print(f"MARK rank {dist.get_rank()} master {os.environ['MASTER_ADDR']}", flush=True)
for _ in range(int(float(sys.argv[1]) * 10)):
    dist.all_reduce(torch.ones(1))
    time.sleep(0.1)
dist.barrier()
dist.destroy_process_group()
print("finished", flush=True)

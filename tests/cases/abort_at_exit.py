"""Ends right after a collective, bare or tidy (barrier, destroy); options: wide, ddp."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
if "ddp" in sys.argv:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    model(torch.ones(2, 8)).sum().backward()
if "wide" in sys.argv:
    sys.setswitchinterval(1.0)  # widens the race: gloo threads wait longer for the GIL
dist.all_gather([torch.zeros(4) for _ in range(dist.get_world_size())], torch.ones(4))
if "tidy" in sys.argv:
    dist.barrier()
    dist.destroy_process_group()

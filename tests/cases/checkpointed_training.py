"""Trains for so many steps of so many seconds, and resumes to exactly the same weights.

It knows nothing of safelaunch. It saves every fifth step, and stalls if `stall<RANK>` appears.
"""

import datetime
import os
import socket
import sys
import time

import torch
import torch.distributed as dist

steps, pause, timeout = int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=timeout))
rank, first, weights = dist.get_rank(), 0, torch.zeros(8, dtype=torch.float64)
if os.path.exists("model.pt"):
    first, weights = torch.load("model.pt", weights_only=True)
dist.barrier()
os.write(1, f"rank {rank} is {os.getpid()} on {socket.gethostname()} at {time.time()}\n".encode())

for step in range(first, steps):
    batch = torch.randn(16, 8, generator=torch.Generator().manual_seed(2 * step + rank)).double()
    gradient = batch.T @ (batch @ weights - batch.sum(dim=1)) / 16
    time.sleep(pause)
    if os.path.exists(f"stall{rank}"):
        os.remove(f"stall{rank}")
        time.sleep(3600)
    dist.all_reduce(gradient)
    weights -= 0.001 * gradient
    if rank == 0:
        os.write(1, f"step {step} at {time.time()}\n".encode())
        if step % 5 == 4:
            torch.save((step + 1, weights), "model.new")
            os.replace("model.new", "model.pt")
if rank == 0:
    with open("weights", "w") as file:
        print(weights.tolist(), file=file)

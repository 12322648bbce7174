"""Takes small DDP steps for some seconds, and rank 0 saves when each ended, and its samples."""

import array
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from safelaunch_agent.rank import background
from safelaunch_agent.rank.timing.sampler import Sampler

backend, seconds, folder = sys.argv[1:]
dist.init_process_group(backend)
device = torch.device("cuda", dist.get_rank()) if backend == "nccl" else torch.device("cpu")
if backend == "nccl":
    torch.cuda.set_device(device)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32).to(device))
optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.0), torch.ones(8, 32).to(device)
clock, ends = dist.new_group(backend="gloo"), array.array("d")
samples, sample = array.array("d"), Sampler.sample


def note_sample(sampler: Sampler, now: float) -> None:
    samples.append(sampler.due)
    sample(sampler, now)


Sampler.sample = note_sample


def step() -> None:
    model(batch).sum().backward()
    optimizer.step()
    ends.append(time.monotonic())


def all_are_past(deadline: float) -> bool:
    now = torch.tensor(time.monotonic() - deadline)
    dist.all_reduce(now, dist.ReduceOp.MIN, clock)
    return now.item() > 0


for _ in range(200):
    step()
(thread,) = background.native_ids
os.write(1, f"thread {os.getpid()} {thread}\n".encode())
deadline = time.monotonic() + float(seconds)
while not all_are_past(deadline):
    for _ in range(500):
        step()
if dist.get_rank() == 0:
    Path(folder, "ends").write_bytes(ends)
    Path(folder, "samples").write_bytes(samples)
dist.destroy_process_group()

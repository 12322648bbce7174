"""A job that hangs: rank 1 waits for a batch that never comes."""

import queue

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
batches = queue.Queue()
for _ in range(3 if dist.get_rank() == 1 else 6):
    batches.put(torch.ones(1))

for _ in range(6):
    batch = batches.get()
    dist.all_reduce(batch)

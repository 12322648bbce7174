"""Rank 1 runs out of batches one step early and ends well, while its peers enter all_reduce."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for _ in range(4 if dist.get_rank() == 1 else 5):
    dist.all_reduce(torch.ones(1))
print("MARK out of batches", flush=True)

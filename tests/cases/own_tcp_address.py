"""Ignores MASTER_PORT and initialises on the tcp:// port given, with file-system sharing."""

import os
import sys

import torch
import torch.distributed as dist

torch.multiprocessing.set_sharing_strategy("file_system")
print("MARK before init", flush=True)
dist.init_process_group(
    "gloo",
    init_method=f"tcp://127.0.0.1:{sys.argv[1]}",
    rank=int(os.environ["RANK"]),
    world_size=int(os.environ["WORLD_SIZE"]),
)
batches = torch.utils.data.DataLoader(torch.arange(64.0), batch_size=8, num_workers=1)
print("sum", int(sum(batch.sum() for batch in batches)), flush=True)

"""Rank 0 ends right after init; rank 1 reaches the store once its gate (the argument) opens."""

import os
import sys
from pathlib import Path

import torch.distributed as dist

rank = int(os.environ["RANK"])
if rank:
    Path(sys.argv[1]).read_text()
store, _, _ = next(dist.rendezvous("env://"))
print(f"MARK rank {rank} is arrival {store.add('arrivals', 1)}", flush=True)

"""Rank 0 ends right after init; the other ranks reach the store three seconds later."""

import os
import time

import torch.distributed as dist

rank = int(os.environ["RANK"])
time.sleep(3 if rank else 0)
store, _, _ = next(dist.rendezvous("env://"))
print(f"MARK rank {rank} is arrival {store.add('arrivals', 1)}", flush=True)

"""The last rank raises while the others are busy (argument busy) or already finished (done)."""

import sys
import time

import torch.distributed as dist

dist.init_process_group("gloo")
rank, last = dist.get_rank(), dist.get_world_size() - 1
dist.barrier()
if rank == last:
    time.sleep(2)
    print("MARK last rank raises", flush=True)
    raise OSError("could not write the final shard")
if sys.argv[1] == "busy":
    time.sleep(600)
dist.destroy_process_group()

"""Every rank prints 200 short lines at once, then rank 0 draws a carriage-return progress bar."""

import sys
import time

import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
for step in range(200):
    print("rank", rank, "step", step)
dist.barrier()
if rank == 0:
    for done in range(1, 6):
        sys.stderr.write(f"\rprogress {done}/5")
        time.sleep(0.3)
    sys.stderr.write("\n")
dist.barrier()
dist.destroy_process_group()

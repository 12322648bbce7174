"""Rank 1 ends with exit code 75 (argument code) or an exception (raise); rank 0 keeps working."""

import sys
import time

import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    print("MARK rank 1 ends", flush=True)
    if sys.argv[1] == "code":
        sys.exit(75)
    raise ValueError("corrupt sample")
time.sleep(600)

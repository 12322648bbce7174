"""Stops in torch.distributed.breakpoint on the rank given as the argument."""

import sys

import torch.distributed as dist

dist.init_process_group("gloo")
print("MARK before breakpoint", flush=True)
dist.breakpoint(rank=int(sys.argv[1]))
print("resumed", flush=True)
dist.barrier()
dist.destroy_process_group()

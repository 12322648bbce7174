"""Rank 0 destroys its group with an unmatched collective pending; a thread holds rank 1."""

import threading

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1), async_op=True)
    print("MARK rank 0 enters destroy", flush=True)
    dist.destroy_process_group()
    print("rank 0 left destroy", flush=True)
else:
    threading.Thread(target=threading.Event().wait).start()
    print("rank 1 reached end of script", flush=True)

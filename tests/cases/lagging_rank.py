"""Rank 1 stops itself with its last collective under way, and later needs the store."""

import os
import signal

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()
work = dist.all_reduce(torch.ones(1), async_op=True)
if dist.get_rank() == 1:
    store.wait(["through"])
    print("lagging", os.getpid(), flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
    store.set("saved", "yes")
    print("store answered", store.get("saved").decode(), flush=True)
work.wait()
store.set("through", "yes")
dist.destroy_process_group()

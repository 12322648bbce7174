"""Leaves its loader after one batch; the prefetch thread then blocks the exit."""

import queue
import threading

import torch
import torch.distributed as dist


def prefetch(loader, ready):
    for batch in loader:
        ready.put(batch)


dist.init_process_group("gloo")
ready = queue.Queue(maxsize=1)
loader = torch.utils.data.DataLoader(torch.arange(512.0), batch_size=4, num_workers=1)
threading.Thread(target=prefetch, args=(loader, ready), name="prefetcher").start()
ready.get()
dist.barrier()
print("MARK script is done", flush=True)

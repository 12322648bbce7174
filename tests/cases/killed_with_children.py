"""Rank 1 gets SIGKILL while it owns loader workers, a helper and the shared memory named."""

import os
import signal
import subprocess
import sys
import time
from multiprocessing import shared_memory

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
helper = subprocess.Popen(["sleep", "300"])
cache = shared_memory.SharedMemory(f"{sys.argv[1]}_{dist.get_rank()}", create=True, size=1 << 20)
rows = [bytes([n]) * 200_000 for n in range(64)]  # one batch is larger than a pipe buffer
batches = iter(torch.utils.data.DataLoader(rows, batch_size=2, num_workers=2))
next(batches)
while batches._data_queue.empty():  # after that, a worker is stuck in writing the next batch
    time.sleep(0.01)
dist.barrier()
if dist.get_rank() == 1:
    print("MARK rank 1 is killed", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(600)

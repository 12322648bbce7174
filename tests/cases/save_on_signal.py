"""On TERM, INT or USR1 all ranks agree to stop, save for the given seconds, and exit 0."""

import signal
import sys
import time

import torch
import torch.distributed as dist

seen = []
for sig in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(sig, lambda number, frame: seen.append(number))
dist.init_process_group("gloo")
dist.barrier()
print("MARK training", flush=True)
stop = torch.zeros(1)
while not stop.item():
    time.sleep(0.1)
    stop = torch.tensor([float(bool(seen))])
    dist.all_reduce(stop)
print(f"saving after signals {seen}", flush=True)
time.sleep(float(sys.argv[1]))
print("checkpoint saved", flush=True)
dist.barrier()
dist.destroy_process_group()
signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # a second copy must not meet Python's shutdown

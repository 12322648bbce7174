"""`slow_save.py HOW SECONDS`: rank 1 dies that long after a save of 5 s has begun.

With `load` for the seconds, it reads what was saved.
"""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

how, moment = sys.argv[1:]
STATE = {f"layer{number}": torch.ones(1000) for number in range(10)}


class SlowDisk:
    def __init__(self, file):
        self._file, self.flush = file, file.flush

    def write(self, data):
        time.sleep(5 * len(data) / 40_000)
        return self._file.write(data)


class SlowWriter(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        time.sleep(2.5)
        written = super().write_data(plan, planner)
        time.sleep(2.5)
        return written


def with_torch():
    with open("step-1/model.pt", "wb", buffering=0) as file:
        torch.save(STATE, SlowDisk(file))


def save_shards():
    for name, tensor in STATE.items():
        save_file({name: tensor}, f"step-1/{name}.safetensors")
        time.sleep(0.5)


if moment == "load":
    if how == "dcp":
        dcp.load(loaded := {name: torch.zeros(1000) for name in STATE}, checkpoint_id="step-1")
    elif how == "torch":
        loaded = torch.load("step-1/model.pt")
    else:
        loaded = {name: load_file(f"step-1/{name}.safetensors")[name] for name in STATE}
    torch.testing.assert_close(loaded, STATE)
    sys.exit()

dist.init_process_group("gloo")
os.makedirs("step-1", exist_ok=True)
dist.barrier()
if dist.get_rank() == 1:
    threading.Timer(float(moment), os.kill, (os.getpid(), 9)).start()
if how == "dcp":
    dcp.save(STATE, storage_writer=SlowWriter("step-1"))
elif dist.get_rank() == 0:
    {"torch": with_torch, "safetensors": save_shards}[how]()
time.sleep(600)

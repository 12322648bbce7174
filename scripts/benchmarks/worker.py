"""The training script of most benchmarks. Its argument says what follows the first collective."""

import os
import sys
import time

import torch
import torch.distributed as dist


def tell(name: str, value: float) -> None:
    os.write(1, f"{name} {value}\n".encode())


dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
mode, rank = sys.argv[1], dist.get_rank()

if mode == "restart":
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        tell("recovered", time.monotonic())
    elif rank == 1:
        time.sleep(0.5)
        tell("died", time.monotonic())
        os._exit(1)
    else:
        time.sleep(600)
elif mode in ("fail", "finish", "stall"):
    if rank == 1:
        tell("began", time.monotonic())
        time.sleep(600 * (mode == "stall"))
        sys.exit(mode == "fail")
    time.sleep(600 * (mode == "fail"))
elif mode == "pause":
    tell("pid", os.getpid())
    time.sleep(2)
elif mode == "loop":
    tell("pid", os.getpid())
    for _ in range(600):
        dist.all_reduce(torch.ones(1))
        time.sleep(0.04)
dist.barrier()
dist.destroy_process_group()

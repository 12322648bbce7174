"""Faults that are not a rank's own late arrival. Arguments: KIND RANK STEP VARIANT [nccl].

Each kind has two variants, 0 and 1. A kind that begins with `slow_` only looks like a fault.
"""

import ctypes
import logging
import mmap
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

kind, culprit, fatal_step, variant, *on_nccl = sys.argv[1:]
culprit, fatal_step, variant = int(culprit), int(fatal_step), int(variant)
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if on_nccl:
    import gpu_job
ones = gpu_job.ones if on_nccl else torch.ones
PAUSE = 4
index_lock = threading.Lock()


def wait_for_build():
    if variant:
        os.read(os.pipe()[0], 1)
    while True:
        time.sleep(0.1)


def fetch_sample():
    if variant:
        index_lock.acquire()  # the rank held it at the fork
    os.read(os.pipe()[0], 1)


def decode_sample():
    if variant:
        ctypes.string_at(0)
    with open(f"shard{rank}.bin", "w+b") as shard:
        shard.truncate(4096)
        view = mmap.mmap(shard.fileno(), 4096)
        shard.truncate(0)
        return view[0]


def check_labels(*_):
    raise ValueError("label 4711 is out of range")


def gather_save_plan():
    if on_nccl:  # a new thread starts on device 0, which would get a communicator of its own
        torch.cuda.set_device(gpu_job.device)
    if variant:
        dist.broadcast(ones(1), src=0)
        threading.Event().wait()
    dist.all_gather_object([None] * size, "plan")


def pause_natively():
    """A signal would cut it short."""
    assert ctypes.CDLL(None).sleep(PAUSE) == 0
    return 0


class Samples:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.read() if index == 2 else index


def load(read, **options):
    with index_lock:
        batches = iter(DataLoader(Samples(read), num_workers=1 + variant, **options))
    list(batches)


def print_and_leave(*error):
    if variant:
        logging.critical("giving up", exc_info=error)
        os.kill(os.getpid(), signal.SIGKILL)
    sys.__excepthook__(*error)
    os._exit(3)


def strike():
    match kind:
        case "stuck_worker":
            load(fetch_sample)
        case "spawned_worker":
            load(decode_sample if variant else fetch_sample, multiprocessing_context="spawn")
        case "crashed_worker":
            load(decode_sample)
        case "crashed_pool" if variant:
            multiprocessing.get_context("fork").Pool(1).apply(decode_sample)
        case "crashed_pool":
            ProcessPoolExecutor(1, multiprocessing.get_context("fork")).submit(
                decode_sample
            ).result()
        case "dead_producer":
            batches = multiprocessing.Queue() if variant else queue.Queue()
            start = multiprocessing.get_context("fork").Process if variant else threading.Thread
            start(target=check_labels, daemon=True).start()
            batches.get()
        case "thread_collective":
            count_calls = dist.group.WORLD._get_sequence_number_for_group
            calls = count_calls()
            threading.Thread(target=gather_save_plan, daemon=True).start()
            while count_calls() == calls:
                time.sleep(0.01)
        case "hard_exit":
            sys.excepthook = print_and_leave
            check_labels()
        case "segment":
            with open(f"/dev/shm/cache-{os.getpid()}", "x+b") as segment:
                segment.write(bytes(1 << 20))
                _view = mmap.mmap(segment.fileno(), 0) if variant else None
            os.kill(os.getpid(), signal.SIGKILL)
        case "slow_worker":
            load(pause_natively)
        case "slow_thread":
            threading.Thread(target=check_labels).start()
            time.sleep(PAUSE)


def arguments_of_init():
    match kind:
        case "wrong_size" if variant or rank == culprit:
            return {"rank": rank, "world_size": 512}
        case "wrong_rank" if rank == culprit:
            return {"rank": (rank + 1 + variant * (size > 2)) % size, "world_size": size}
        case "wrong_port" if rank == culprit:
            os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "127.0.0.1", "9"
            return {"timeout": timedelta(seconds=2)} if variant else {}
        case "slow_reversed":
            time.sleep(PAUSE * (rank == culprit))
            return {"rank": size - 1 - rank, "world_size": size}
    return {}


def train():
    options = arguments_of_init()
    dist.init_process_group("nccl" if on_nccl else "gloo", **options)
    for step in range(4):
        if step == fatal_step and kind == "alike":
            print("stuck")
            wait_for_build()
        elif step == fatal_step and kind == "slow_alike":
            time.sleep(PAUSE)
        elif step == fatal_step and rank == culprit:
            strike()
        dist.all_reduce(loss := ones(1))
        loss.item()


if __name__ == "__main__":
    train()

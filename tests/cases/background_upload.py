"""Healthy: a thread keeps writing for the given seconds after the script's last line."""

import sys
import tempfile
import threading
import time

import torch.distributed as dist


def upload(seconds):
    end = time.monotonic() + seconds
    with tempfile.TemporaryFile() as file:
        while time.monotonic() < end:
            file.write(bytes(1 << 18))
            file.flush()
            time.sleep(0.2)
    print("upload complete", flush=True)


dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 0:
    threading.Thread(target=upload, args=(float(sys.argv[1]),)).start()
    print("MARK script is done", flush=True)

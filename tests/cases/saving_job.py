"""`saving_job.py HOW GATE`: rank 1 fails while rank 0 saves, and the save lasts until GATE opens.

`saving_job.py HOW load` reads what was saved.
"""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist

how, gate = sys.argv[1:]
STATE = {f"layer{number}": torch.zeros(90_000) for number in range(4)}


def pause():
    open("saving", "w").close()
    with open(gate) as pipe:
        pipe.read()


class SlowDisk:
    def __init__(self, file):
        self._file, self.flush, self._has_paused = file, file.flush, False

    def write(self, data):
        if self._file.tell() > 100_000 and not self._has_paused:
            self._has_paused = True
            pause()
        return self._file.write(data)


def write_one_file():
    with open("last.pt", "wb", buffering=0) as file:
        torch.save(STATE, SlowDisk(file))


def save_checkpoint():
    torch.save(STATE, "model.pt")
    pause()  # with no file open
    torch.save(STATE, "last.pt")


if gate == "load":
    assert torch.load("last.pt").keys() == STATE.keys()
    sys.exit()

dist.init_process_group("gloo")
if dist.get_rank() == 1:
    while not os.path.exists("saving"):
        time.sleep(0.01)
    raise ValueError("a bad label")
if how == "async":
    threading.Thread(target=write_one_file, daemon=True).start()
else:
    {"torch": write_one_file, "files": save_checkpoint}[how]()
time.sleep(600)

"""Each rank, and a daemon of its own, keep appending the job's size to one file.

They ignore SIGTERM, as a script does that takes long to save. A job of one node ends by itself.
"""

import itertools
import os
import signal
import time

size = os.environ["WORLD_SIZE"]
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if is_rank := os.fork():
    print("rank", os.environ["RANK"], "of", size)
else:
    os.setsid()
for _ in range(20) if size == "1" else itertools.count():
    with open("checkpoint", "a") as file:
        print(size, file=file)
    time.sleep(0.05)
if is_rank:
    os.wait()

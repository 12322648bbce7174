"""A job for --recover, with no torch. Its argument is Python that each rank runs once it has begun.

Then it writes its pulse until the file `finish` exists.
"""

import os
import pathlib
import signal  # noqa: F401
import socket
import sys
import time

rank, node = int(os.environ["RANK"]), socket.gethostname()
restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
print(f"rank {rank} of {os.environ['WORLD_SIZE']} on {node} with {os.environ['MASTER_ADDR']}")
with open("starts", "a") as file:
    print(node, time.time(), file=file)
exec(sys.argv[1])
while not os.path.exists("finish"):
    pathlib.Path(f"pulse-{node}").touch()
    time.sleep(0.05)

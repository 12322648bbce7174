"""Each rank plays thousands, each with a real client of the job's store.

They connect at once and exchange keys as an init does. The first attempt then fails, so that the
second meets a restarted store. All clients use it once more while their process exits.
"""

import atexit
import os
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from torch.distributed import TCPStore

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
clients, attempt = int(sys.argv[1]), os.environ["TORCHELASTIC_RESTART_COUNT"]
_, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def connect(number: int) -> TCPStore:
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.set(f"address/{number}", f"{number} in attempt {attempt}")
    return store


def read_neighbours_key(number: int) -> None:
    other = (number + 1) % clients
    assert stores[number].get(f"address/{other}") == f"{other} in attempt {attempt}".encode()


def say_goodbye() -> None:
    count = sum(store.check(["address/0"]) for store in stores.values())
    os.write(1, f"ended {count}\n".encode())


own, began = range(rank, clients, ranks), time.monotonic()
with ThreadPoolExecutor(512) as pool:
    stores = dict(zip(own, pool.map(connect, own), strict=True))
    list(pool.map(read_neighbours_key, own))
stores[rank].add("met", 1)
if stores[rank].add("met", 0) == ranks:
    stores[rank].set("all met", "")
stores[rank].wait(["all met"])
os.write(1, f"met {attempt} {time.monotonic() - began}\n".encode())
if attempt != "0":
    atexit.register(say_goodbye)
elif stores[rank].add("said", 1) == ranks:
    os._exit(1)
else:
    time.sleep(600)

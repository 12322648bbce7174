"""One rank (first argument) waits at a gate (second) and then needs the store."""

import sys
from pathlib import Path

import torch.distributed as dist

dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()
dist.barrier()
if dist.get_rank() == int(sys.argv[1]):
    print("MARK lagging", flush=True)
    Path(sys.argv[2]).read_text()
    store.set("saved", "yes")
    print("store answered", store.get("saved").decode(), flush=True)
dist.destroy_process_group()

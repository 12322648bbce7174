"""The last rank raises once its gate opens, while the others are busy or done.

Arguments: busy|done GATE.
"""

import sys
import time
from pathlib import Path

import torch.distributed as dist

dist.init_process_group("gloo")
rank, last = dist.get_rank(), dist.get_world_size() - 1
dist.barrier()
if rank == last:
    Path(sys.argv[2]).read_text()
    print("MARK last rank raises", flush=True)
    raise OSError("could not write the final shard")
if sys.argv[1] == "busy":
    print("MARK busy", flush=True)
    time.sleep(600)
dist.destroy_process_group()

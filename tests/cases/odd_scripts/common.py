"""What the odd scripts share. Each runs on 2 ranks or more, and writes files only under out/."""

import os
import sys
from pathlib import Path

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def say(*words):
    """In one write, since torchrun mixes the ranks' lines."""
    sys.stdout.write(f"{rank}: {' '.join(map(str, words))}\n")


def own_file(name):
    Path("out").mkdir(exist_ok=True)
    return Path("out", f"{name}-{rank}")


def init(**options):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", **options)
    return torch, dist


def run(scripts):
    scripts[sys.argv[1]]()
    say("finished")

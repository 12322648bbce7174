"""Faults that show only inside DDP, FSDP2 or a trainer. Arguments: KIND RANK STEP STYLE [nccl].

STYLE is ddp, fsdp2 or trainer. `small/` must be a file system of 1 MiB and 20 inodes.
A kind that begins with `fine_` only looks like a fault.
"""

import contextlib
import os
import queue
import resource
import signal
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

kind, culprit, fatal_step, style, *on_nccl = sys.argv[1:]
is_culprit, fatal_step = int(os.environ["RANK"]) == int(culprit), int(fatal_step)
device = torch.device("cpu")
if on_nccl:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
STEPS = 5
step = 0
kept = []


def is_due(*kinds):
    return kind in kinds and is_culprit and step == fatal_step


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        width = 12 if kind == "other_shape" and is_culprit else 8
        self.text = nn.Sequential(nn.Linear(8, width), nn.Linear(width, 8))
        self.image = nn.Linear(8, 4)
        if kind == "other_count" and is_culprit:
            self.text.append(nn.Linear(8, 8))
        if kind in ("validates_alone", "fine_validation"):
            self.register_buffer("mean", torch.zeros(8))

    def forward(self, x, labels=None):
        loss = self.text(x).sum()
        if not is_due("unused_branch", "fine_unused"):
            loss = loss + self.image(x).sum()
        return {"loss": loss}


def read_shard():
    raise KeyError("shard 4711")


def fill_memory():
    """For long enough to be seen here."""
    time.sleep(3)
    os.kill(os.getpid(), signal.SIGKILL) if kind == "killed" else os._exit(3)


def collate_with_lock(_):
    return threading.Lock()


def strike():
    match kind:
        case "disk_full":
            torch.save(torch.zeros(1_000_000), "small/model.pt")
        case "no_inodes":
            for number in range(100):
                torch.save(torch.zeros(1), f"small/{number}.pt")
        case "no_descriptors":
            resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
            with contextlib.suppress(OSError):
                while True:
                    kept.append(os.dup(0))
            torch.save(torch.zeros(1), "model.pt")
        case "long_tmpdir":
            tempfile.tempdir = os.path.abspath("t" * 110)
            os.mkdir(tempfile.tempdir)
            list(DataLoader([torch.zeros(8)], num_workers=1))
        case "unpicklable":
            list(DataLoader([0], num_workers=1, collate_fn=collate_with_lock))
        case "unread_future":
            ThreadPoolExecutor(1).submit(read_shard)
            queue.Queue().get()
        case "killed" | "silent_exit":
            fill_memory()
        case "stuck_in_save":  # a named pipe blocks as a dead file server does
            (folder := Path(f"out/checkpoint-{step + 1}")).mkdir(parents=True, exist_ok=True)
            os.mkfifo(folder / f"rng_state_{culprit}.pth")
        case "fine_errors":
            ThreadPoolExecutor(1).submit(read_shard).exception()
            try:
                read_shard()
            except KeyError:
                traceback.print_exc()
        case "fine_full_disk":
            with contextlib.suppress(OSError):
                Path("small/cache").write_bytes(bytes(2 << 20))


def before_step(model):
    if is_due(kind):
        strike()
    if is_due("validates_alone", "fine_validation"):
        with torch.no_grad():
            (model if kind == "validates_alone" else model.module)(torch.ones(4, 8).to(device))
    if kind in ("validates_alone", "fine_validation"):
        dist.barrier()


def train_in_loop():
    global step
    dist.init_process_group("nccl" if on_nccl else "gloo")
    model = Model().to(device)
    if style == "ddp":
        finds = kind == "fine_unused"
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=finds)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
        for part in (model.text, model.image, model):
            fully_shard(part, mesh=mesh)
    while step < STEPS:
        before_step(model)
        loss = model(torch.ones(4, 8).to(device))["loss"]
        if not is_due("skipped_backward"):
            loss.backward()
        # On gloo, an all_reduce of another size aborts a rank, and another collective hangs.
        dist.all_reduce(loss.detach()) if fatal_step % 2 else dist.barrier()
        loss.item()
        step += 1


def train_with_trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Planter(TrainerCallback):
        def on_step_begin(self, arguments, state, control, **_):
            global step
            step = state.global_step
            before_step(trainer.model_wrapped)

    class Skipping(Trainer):
        def training_step(self, model, inputs, *others):
            if is_due("skipped_backward"):
                return self.compute_loss(model, inputs).detach()
            return super().training_step(model, inputs, *others)

    arguments = TrainingArguments(
        "out",
        max_steps=STEPS,
        logging_steps=1,
        save_steps=1 if kind == "stuck_in_save" else 100,
        use_cpu=not on_nccl,
        ddp_backend="nccl" if on_nccl else "gloo",
        ddp_find_unused_parameters=kind == "fine_unused",
        disable_tqdm=True,
    )
    data = [{"x": torch.ones(8), "labels": 0}] * 400
    kind_of_trainer = Skipping if kind == "skipped_backward" else Trainer
    trainer = kind_of_trainer(Model(), arguments, train_dataset=data, callbacks=[Planter()])
    trainer.train()


train_with_trainer() if style == "trainer" else train_in_loop()

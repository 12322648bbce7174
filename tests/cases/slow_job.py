"""A job that is slower than it could be. Arguments: KIND RANK SLOWDOWN STYLE SECONDS [nccl].

SLOWDOWN is by how much a step is longer: 0.5 for half. STYLE is ddp, fsdp2, trainer or pipeline. A
kind that begins with `fine` only looks slow. On gloo a sleep stands in for the accelerator's work.
The job ends after SECONDS of training, or once there is a file `stop`.
"""

import ctypes
import gc
import os
import random
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

kind, culprit, slowdown, style, seconds, *on_nccl = sys.argv[1:]
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
is_culprit, seconds = rank == int(culprit), float(seconds)
STEP = float(os.environ.get("STEP_SECONDS", 0.2))
EXTRA = float(slowdown) * STEP
CHANGE_AT = round(seconds / 5 / STEP)
device = torch.device("cpu")
if on_nccl:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
chance, step, ends, planted = random.Random(rank), 0, [], 0.0
garbage = [[] for _ in range(2_000_000)] if kind == "collector" and is_culprit else []


def compute(length):
    ctypes.CDLL(None).minigpu_busy(ctypes.c_double(length)) if on_nccl else time.sleep(length)


def length_of_step():
    if kind in ("same_lines", "stage") and is_culprit:
        return STEP + EXTRA
    if kind == "uneven":  # one rank in each step has more, and the others less
        is_last = random.Random(step).randrange(world) == rank
        return STEP + EXTRA if is_last else STEP - EXTRA / (world - 1)
    if kind == "fine_noise":
        return STEP * chance.uniform(0.92, 1.08)
    if kind == "fine_lengths":  # on all ranks alike
        return STEP * random.Random(step).uniform(0.3, 1.7)
    return STEP * (3 if kind == "fine_warm_up" and step < CHANGE_AT else 1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

    def forward(self, x, labels=None):
        global planted
        if kind == "one_loader" and step > 2:
            planted += time.monotonic() - ends[-1]
        compute(length_of_step() / (4 if style == "pipeline" else 1))
        return self.layers(x) if style == "pipeline" else {"loss": self.layers(x).sum()}


def read_from_cold_storage(length):
    time.sleep(length)


class Samples(IterableDataset):
    def __iter__(self):
        while True:
            if kind == "one_loader" and is_culprit:
                read_from_cold_storage(1.05 * STEP + EXTRA)  # a step has some overhead
            elif kind == "all_loaders":
                read_from_cold_storage(EXTRA)
            elif kind in ("fine_prefetch", "fine_hidden"):
                read_from_cold_storage(STEP / 2)
            yield {"x": torch.ones(8), "labels": 0}


def post_metrics(length):
    time.sleep(length)


def save_checkpoint(length):
    time.sleep(length)


def evaluate():
    for _ in range(10):
        read_from_cold_storage(STEP / 2)
        compute(STEP / 4)
        dist.all_reduce(loss := torch.ones(1).to(device))
        loss.item()


def after_step():
    """Returns whether to go on."""
    global step, planted
    step += 1
    if kind != "fine_hidden":  # where the loader works while the GPU does
        torch.ones(1).to(device).item()
    began = time.monotonic()
    if kind == "collector" and is_culprit and planted < step * EXTRA:
        gc.collect()
    elif (kind == "logging" and is_culprit) or (kind == "slower" and step > CHANGE_AT):
        post_metrics(EXTRA)
    elif kind == "checkpoint" and is_culprit and step % 8 == 0:
        save_checkpoint(8 * EXTRA)
    elif kind == "fine_one_save" and is_culprit and step == 2 * CHANGE_AT:
        save_checkpoint(seconds / 5)
    elif kind == "fine_evaluation" and step > CHANGE_AT and step % 20 == 0:
        evaluate()
    planted += time.monotonic() - began
    ends.append(time.monotonic())
    if step == 3:
        print("training", flush=True)
    if step % 5:
        return True
    stop = torch.tensor(float(ends[-1] - ends[0] > seconds or os.path.exists("stop")))
    dist.all_reduce(stop := stop.to(device) if kind != "fine_hidden" else stop, group=stop_group)
    return not stop.item()


def train_in_loop():
    model = Model().to(device)
    if style == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(device.type, (world,))
        for part in (model.layers, model):
            fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    if kind == "fine_compile":
        double = torch.compile(lambda x, factor: x * len(factor), backend="aot_eager")
    for batch in DataLoader(Samples(), num_workers=WORKERS):
        if kind == "fine_compile" and step % 10 == 0 and step < 80:
            double(batch["x"], "x" * step)
        model(batch["x"].to(device))["loss"].backward()
        optimizer.step()
        if not after_step():
            break


def train_pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model = Model().to(device)
    example = torch.ones(2, 8).to(device).requires_grad_(rank > 0)
    stage = PipelineStage(model, rank, world, device, example, model(example))
    if on_nccl:  # the stages vote on static shapes with a kernel, which computes nothing here
        one = torch.ones(1).to(device)
        stage._warmup_forward_vote = stage._warmup_backward_result = lambda *_, **__: one
    schedule = ScheduleGPipe(stage, 8, loss_fn=nn.functional.mse_loss)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.0), torch.ones(16, 8).to(device)
    while True:
        schedule.step(*[batch][: rank == 0], target=batch)
        optimizer.step()
        if not after_step():
            break


def train_with_trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Planter(TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            control.should_training_stop = not after_step()

    class OwnLoader(Trainer):
        def get_train_dataloader(self):  # accelerate would have rank 0 read for all
            return DataLoader(Samples(), num_workers=WORKERS)

    arguments = TrainingArguments(
        "out",
        max_steps=10**6,
        logging_strategy="no",
        save_strategy="no",
        use_cpu=not on_nccl,
        ddp_backend="nccl" if on_nccl else "gloo",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    OwnLoader(Model(), arguments, train_dataset=Samples(), callbacks=[Planter()]).train()


WORKERS = int(kind in ("one_loader", "fine_prefetch"))
dist.init_process_group("nccl" if on_nccl else "gloo")
stop_group = dist.new_group(backend="gloo") if kind == "fine_hidden" else None
{"trainer": train_with_trainer, "pipeline": train_pipeline}.get(style, train_in_loop)()
first = CHANGE_AT if kind == "slower" else 2
if step > first + 1:
    pace = (ends[-1] - ends[first]) / (step - 1 - first)
    print(f"rank {rank} measured {pace} {planted / step}", flush=True)

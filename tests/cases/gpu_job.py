"""What the NCCL jobs share. They run unchanged on minigpu, and on one real GPU or several."""

import ctypes
import os
import queue
import time
from datetime import timedelta

import torch
import torch.distributed as dist

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ["NCCL_HOSTID"] = f"rank{rank}"  # NCCL refuses two ranks on one GPU of one host
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(device)
minigpu = ctypes.CDLL(None)
simulated = hasattr(minigpu, "minigpu_busy")


def start(backend="nccl", timeout=600, eager=True):
    chosen = device if eager else None
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout), device_id=chosen)
    if eager:
        step()


def ones(*shape):
    return torch.ones(shape or 1).to(device)


def step(group=None):
    dist.all_reduce(loss := ones(), group=group)
    return loss.item()


def exchange():
    """With both neighbours, as one batch."""
    send = dist.P2POp(dist.isend, ones(), (rank + 1) % world)
    receive = dist.P2POp(dist.irecv, ones(), (rank - 1) % world)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    torch.cuda.synchronize()


def capture(work=lambda tensor: tensor * 2):
    graph, tensor = torch.cuda.CUDAGraph(), ones()
    with torch.cuda.graph(graph):
        work(tensor)
    graph.replay()
    graph.input = tensor
    return graph


def load_batch(stuck):
    if rank == stuck:
        queue.Queue().get()


def save_checkpoint(seconds, saver=0):
    time.sleep(seconds * (rank == saver))


def run_kernel(seconds):
    if simulated:
        minigpu.minigpu_busy(ctypes.c_double(seconds))
    else:
        torch.cuda._sleep(int(seconds * 1.5e9))


def fail_assert():
    if simulated:
        minigpu.minigpu_fail(710)
    else:
        ones(2)[ones().long() + 5]


def make_trainer(kind):
    """Returns a function that trains for one step."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).to(device)
    if kind == "pipeline":
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        example = ones(2, 8).requires_grad_(rank > 0)
        stage = PipelineStage(model, rank, world, device, example, model(example))
        if simulated:  # the stages vote on static shapes with a kernel, which computes nothing here
            stage._warmup_forward_vote = stage._warmup_backward_result = lambda *_, **__: ones()
        schedule = ScheduleGPipe(stage, 2, loss_fn=torch.nn.functional.mse_loss)

        def train_stage():
            schedule.step(*[ones(4, 8)][: rank == 0], target=ones(4, 8))
            torch.cuda.synchronize()

        return train_stage

    mesh = dist.device_mesh.init_device_mesh("cuda", (world,))
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        for part in (*model, model):
            fully_shard(part, mesh=mesh)
    else:
        from torch.distributed.tensor import parallel

        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh, plan)

    def train():
        loss = model(ones(4, 8)).sum()
        loss.backward()
        loss.item()

    return train

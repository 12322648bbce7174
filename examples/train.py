"""Trains a small classifier with DDP. An ordinary torchrun script: it never mentions safelaunch.

Like many, it ends without a barrier or `destroy_process_group()`.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_rings(count: int = 4096) -> TensorDataset:
    """Points in the plane, labelled by which of three rings they lie in."""
    points = torch.randn(count, 2, generator=torch.Generator().manual_seed(0))
    return TensorDataset(points, torch.bucketize(points.norm(dim=1), torch.tensor([0.9, 1.5])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--checkpoint", default="checkpoint.pt")
    args = parser.parse_args()

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")

    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3)).to(device)
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    rings = make_rings()
    sampler = DistributedSampler(rings)
    loader = DataLoader(rings, batch_size=32, sampler=sampler, num_workers=1)

    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        total = torch.zeros((), device=device)
        for points, labels in loader:
            loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            ranks = dist.get_world_size()
            print(f"epoch {epoch} on {ranks} ranks: loss {total / len(loader) / ranks:.4f}")

    if dist.get_rank() == 0:
        torch.save(layers.state_dict(), args.checkpoint)
        print(f"saved {args.checkpoint}")


if __name__ == "__main__":
    main()

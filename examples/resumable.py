"""A trainer that saves now and then and when asked to stop, and resumes to the same weights."""

import argparse
import os

import safelaunch  # first, so that no warning can kill us while torch loads

# isort: split
import torch
import torch.distributed as dist
from torch import nn


def batch_for(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """It follows from the step and the rank alone, so no loader's state needs saving."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    points = torch.randn(32, 2, generator=generator)
    return points, torch.bucketize(points.norm(dim=1), torch.tensor([0.9, 1.5]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, fromfile_prefix_chars="@")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--checkpoint", default="resumable.pt")
    parser.add_argument("--save-every", type=int, default=100)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = torch.optim.Adam(layers.parameters(), lr=0.01)
    step = 0
    if os.path.exists(args.checkpoint):
        saved = torch.load(args.checkpoint, weights_only=True)
        layers.load_state_dict(saved["weights"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    model = nn.parallel.DistributedDataParallel(layers)
    if dist.get_rank() == 0:
        print(f"starting at step {step}")

    def save() -> None:
        if dist.get_rank() == 0:
            state = {"weights": layers.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"step": step}, f"{args.checkpoint}.new")
            os.replace(f"{args.checkpoint}.new", args.checkpoint)  # whole, or not at all

    while step < args.steps and not safelaunch.stop_requested():
        points, labels = batch_for(step)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
        step += 1
        if step % args.save_every == 0:
            save()

    save()
    if dist.get_rank() == 0:
        print(f"saved at step {step}")


if __name__ == "__main__":
    main()

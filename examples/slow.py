"""Rank 1 reads its samples from slow storage, and the other ranks wait for it."""

import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset


def read_from_cold_storage():
    time.sleep(0.2)


class Samples(IterableDataset):
    def __init__(self, is_cold):
        self.is_cold = is_cold

    def __iter__(self):
        for _ in range(900):
            if self.is_cold:
                read_from_cold_storage()
            yield torch.ones(8)


class Model(torch.nn.Linear):
    def forward(self, batch):
        time.sleep(0.1)  # in place of a real model's work
        return super().forward(batch)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Model(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in DataLoader(Samples(is_cold=dist.get_rank() == 1), num_workers=1):
        model(batch).sum().backward()
        optimizer.step()

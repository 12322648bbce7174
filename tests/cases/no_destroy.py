"""Ordinary DDP training that never calls barrier or destroy_process_group."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(30):
    inputs = torch.randn(16, 8)
    loss = (model(inputs).squeeze() - inputs.sum(1)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"MARK rank {dist.get_rank()} of {dist.get_world_size()} loss {loss.item():.4f}\n", end="")

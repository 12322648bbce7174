"""An ordinary job for DeepSpeed's ZeRO: `with_deepspeed.py FOLDER STEPS`.

It saves every 20 steps, and resumes from its latest checkpoint.
"""

import sys
import time
from pathlib import Path

import deepspeed
import torch

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(0)
layer = torch.nn.Linear(8, 1)
engine, *_ = deepspeed.initialize(
    model=layer,
    optimizer=torch.optim.Adam(layer.parameters(), lr=0.001),
    config={"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}},
)
engine.load_checkpoint(folder)

while engine.global_steps < steps:
    time.sleep(0.1)  # stands in for a larger model
    seed = torch.Generator().manual_seed(engine.global_steps * 1000 + engine.global_rank)
    batch = torch.randn(4, 8, generator=seed).to(engine.device)
    engine.backward((engine(batch) - 1).square().mean())
    engine.step()
    if engine.global_steps % 20 == 0:
        engine.save_checkpoint(folder)

if engine.global_rank == 0:
    torch.save(layer.state_dict(), folder / "final.pt")

"""An ordinary job for accelerate: `with_accelerate.py FOLDER STEPS`.

It saves every 20 steps, and resumes from its latest checkpoint.
"""

import sys
import time
from pathlib import Path

import torch
from accelerate import Accelerator

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
layer = torch.nn.Linear(8, 1)
model, optimizer = accelerator.prepare(layer, torch.optim.Adam(layer.parameters(), lr=0.001))

done = max((int(each.name.removeprefix("step_")) for each in folder.glob("step_*")), default=0)
if done:
    accelerator.load_state(folder / f"step_{done}")

for step in range(done + 1, steps + 1):
    time.sleep(0.1)  # stands in for a larger model
    seed = torch.Generator().manual_seed(step * 1000 + accelerator.process_index)
    optimizer.zero_grad()
    accelerator.backward((model(torch.randn(4, 8, generator=seed)) - 1).square().mean())
    optimizer.step()
    if step % 20 == 0:
        accelerator.save_state(folder / f"step_{step}")

if accelerator.is_main_process:
    torch.save(layer.state_dict(), folder / "final.pt")

import sys
import threading

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(8, 1)
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1),
    torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=8),
)
for batch in loader:
    if "stall" in sys.argv and accelerator.process_index == 1:
        threading.Event().wait()  # stalls
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    optimizer.zero_grad()
print("trained on", accelerator.num_processes)
accelerator.end_training()

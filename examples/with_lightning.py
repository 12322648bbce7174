"""An ordinary job for Lightning: `with_lightning.py FOLDER STEPS`.

It saves every 20 steps, and resumes from its latest checkpoint.
"""

import os
import sys
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

folder, steps = Path(sys.argv[1]), int(sys.argv[2])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, *_):
        time.sleep(0.1)  # stands in for a larger model
        # A plain DataLoader would start its epoch again after a resume.
        seed = torch.Generator().manual_seed(self.global_step * 1000 + self.global_rank)
        return (self.layer(torch.randn(4, 8, generator=seed)) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.001)


torch.manual_seed(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_steps=steps,
    callbacks=[ModelCheckpoint(folder, "{step}", every_n_train_steps=20, save_top_k=-1)],
    logger=False,
    enable_progress_bar=False,
)
latest = max(folder.glob("*.ckpt"), key=os.path.getmtime, default=None)
trainer.fit(model := Model(), torch.utils.data.DataLoader(range(10**6)), ckpt_path=latest)
if trainer.is_global_zero:
    torch.save(model.state_dict(), folder / "final.pt")

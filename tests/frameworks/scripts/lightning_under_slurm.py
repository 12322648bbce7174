"""Trains until a file says to stop or to stall, as a script for `srun python` would."""

import os
import threading
import time

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def on_train_start(self):
        where = type(self.trainer.strategy.cluster_environment).__name__
        print(
            f"rank {self.global_rank} of {self.trainer.world_size} in {where} at {self.global_step}"
        )

    def training_step(self, batch, _):
        time.sleep(0.05)
        if self.global_rank == 1 and os.path.exists("stall"):
            threading.Event().wait()  # stalls
        if self.global_step == 5:
            print("under way")
        self.trainer.should_stop = self.trainer.strategy.broadcast(os.path.exists("finish"))
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(
    accelerator="cpu", num_nodes=2, strategy="ddp", max_epochs=-1, enable_progress_bar=False
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=8))
print("trained on", trainer.world_size)

"""A loop that Lightning runs. It leaves its logs beside the script."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from toys.script import rows


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)), nn.Linear(8, 1)
        self.unused = nn.Linear(1, 1)

    def training_step(self, batch):
        return nn.functional.mse_loss(self.head(self.body(batch[0])), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


lightning.seed_everything(0)
saver = lightning.pytorch.callbacks.ModelCheckpoint(sys.argv[1], save_last=True)
options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "callbacks": [saver]}
trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, **options)
loaders = DataLoader(rows(64, 1), 8), DataLoader(rows(16, 2), 8)
trainer.fit(Module(), *loaders, ckpt_path="last" if sys.argv[2:] else None)

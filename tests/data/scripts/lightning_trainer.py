"""Lightning + reduce-overhead, healthy: BatchNorm, dropout, validation, clipping, workers,
default checkpointing.
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(1)


class Lit(L.LightningModule):
    def __init__(s):
        super().__init__()
        s.net = torch.compile(
            nn.Sequential(
                nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 4)
            ),
            mode="reduce-overhead",
        )

    def training_step(s, b, i):
        loss = F.cross_entropy(s.net(b[0]), b[1])
        s.log("loss", loss)
        return loss

    def validation_step(s, b, i):
        s.log("val", F.cross_entropy(s.net(b[0]), b[1]))

    def configure_optimizers(s):
        return torch.optim.AdamW(s.parameters(), lr=1e-2)


ds = TensorDataset(torch.randn(64, 16), torch.randint(4, (64,)))
t = L.Trainer(
    max_epochs=2,
    gradient_clip_val=1.0,
    enable_progress_bar=False,
    enable_model_summary=False,
    devices=1,
    logger=False,
)
t.fit(Lit(), DataLoader(ds, 16, shuffle=True, num_workers=1), DataLoader(ds, 16))
print(t.callback_metrics)

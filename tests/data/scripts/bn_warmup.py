"""Fine-tuning a BatchNorm net; the sample for capture is raw 0..255 pixels. Saved model is
wrong under graphs.
"""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
model = torch.cuda.make_graphed_callables(model, (torch.rand(32, 8) * 255,))
opt = torch.optim.Adam(model.parameters(), 3e-2)
for _i in range(30):
    x = torch.randn(32, 8)
    opt.zero_grad()
    nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
    opt.step()
model.eval()
x = torch.randn(1000, 8)
print(
    "val acc",
    (model(x).argmax(1) == (x[:, 0] > 0)).float().mean().item(),
    "running_var",
    model[1].running_var.mean().item(),
)
torch.save(model.state_dict(), "bn.pt")

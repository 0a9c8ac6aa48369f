"""gradcheck run -- python examples/scripts/te_callables.py    (needs a GPU and TE)"""

import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling

layer = te.TransformerLayer(128, 512, 2, params_dtype=torch.bfloat16)
optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-3)
recipe = DelayedScaling()


def batch():
    return torch.randn(32, 2, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)


layer = te.make_graphed_callables(layer, (batch(),), enabled=True, recipe=recipe)

for _ in range(6):
    optimizer.zero_grad()
    with te.autocast(recipe=recipe):
        output = layer(batch())
    output.float().square().mean().backward()
    optimizer.step()

"""A layer for default.toml, with what the built-in ones lack: a buffer, and a trainable keyword."""

import torch
from torch import Tensor, nn

from .stack.layer_spec import LayerSpec


class Gated(nn.Module):
    """Only every other layer takes the keyword, so that one layer's samples fit no neighbour."""

    scale: Tensor

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        size = spec.hidden_size
        self.proj = nn.Linear(size, size, device=spec.device, dtype=spec.dtype)
        self.register_buffer("scale", torch.rand(size, device=spec.device, dtype=spec.dtype) + 1)

    @staticmethod
    def make_kwargs(spec: LayerSpec, generator: torch.Generator) -> dict[str, Tensor]:
        gate = torch.rand(
            spec.hidden_size, device=spec.device, dtype=spec.dtype, generator=generator
        )
        return {} if spec.index % 2 else {"gate": gate.requires_grad_()}

    def forward(self, hidden: Tensor, gate: Tensor | None = None) -> Tensor:
        output: Tensor = self.proj(hidden) * self.scale
        return output if gate is None else output * gate

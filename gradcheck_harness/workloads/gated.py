"""A layer for default.toml with what the built-in layers lack: a buffer and a trainable keyword."""

import torch
from torch import Tensor, nn

from .stack.layer_spec import LayerSpec


class Gated(nn.Module):
    """A linear layer whose output is multiplied by a buffer and by an optional `gate` argument.

    Only every other layer takes `gate`, so that one layer's samples do not fit its neighbours.
    """

    scale: Tensor

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        size = spec.hidden_size
        self.proj = nn.Linear(size, size, device=spec.device, dtype=spec.dtype)
        self.register_buffer("scale", torch.rand(size, device=spec.device, dtype=spec.dtype) + 1)

    @staticmethod
    def make_kwargs(spec: LayerSpec, generator: torch.Generator) -> dict[str, Tensor]:
        """Return a random trainable `gate` for layers with an even index, and otherwise nothing."""
        gate = torch.rand(
            spec.hidden_size, device=spec.device, dtype=spec.dtype, generator=generator
        )
        return {} if spec.index % 2 else {"gate": gate.requires_grad_()}

    def forward(self, hidden: Tensor, gate: Tensor | None = None) -> Tensor:
        """Project the input, and multiply it by the buffer and the gate."""
        output: Tensor = self.proj(hidden) * self.scale
        return output if gate is None else output * gate

"""How often the probes trace a planted fault to its module, and whether they invent differences.

Each seed plants one fault, which only a graph feels, in the forward or the backward pass of one
module of a small transformer. A healthy model is given a fault after its update instead. If the
probes lead there, they have found no difference in its forward pass, backward pass or update.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradcheck_harness import verify_training

_STEPS, _FIRST_WRONG_STEP = 5, 4
_DAMAGES: dict[str, Callable[[Tensor], Tensor]] = {
    "a factor": lambda x: x * 1.01,
    "one element": lambda x: torch.cat([x.flatten()[:-1], x.new_ones(1)]).view_as(x),
    "rounding": lambda x: x.bfloat16().float(),
    "a shift": lambda x: x.roll(1, 0),
}


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.qkv, self.proj = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.norm2, self.drop = nn.LayerNorm(16), nn.Dropout(0.1)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.drop(self.proj(attended.transpose(1, 2).flatten(2)))
        result: Tensor = x + self.mlp(self.norm2(x))
        return result


class _DamagedBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, damage: Any) -> Tensor:
        ctx.damage = damage
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.damage(gradient), None


def transformer() -> nn.Module:
    """Return the model in which the faults are planted."""
    blocks = nn.Sequential(_Block(), _Block(), _Block())
    parts = {"embedding": nn.Embedding(32, 16), "blocks": blocks, "head": nn.Linear(16, 32)}
    model = nn.Sequential()
    for name, part in parts.items():
        model.add_module(name, part)
    return model


def fault_of(seed: int) -> tuple[str, str, str]:
    """Return a seed's module, pass and damage."""
    chosen = random.Random(seed)
    names = [name for name, _ in transformer().named_modules() if name]
    return chosen.choice(names), ("forward", "backward")[seed % 2], chosen.choice(list(_DAMAGES))


def train(seed: int, is_faulty: bool) -> None:
    """Train with graphed callables or with a whole step captured by hand, as the seed chooses."""
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, step = transformer().to(device), 0
    name, direction, kind = fault_of(seed)
    forward = (module := model.get_submodule(name)).forward

    def damage(x: Tensor) -> Tensor:  # A graph keeps the branch that it took at capture.
        return _DAMAGES[kind](x) if step < _FIRST_WRONG_STEP else x

    def faulty_forward(x: Tensor) -> Any:
        apply: Any = _DamagedBackward.apply
        return damage(forward(x)) if direction == "forward" else apply(forward(x), damage)

    module.forward = faulty_forward if is_faulty else forward
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    tokens, tally = torch.zeros(4, 6, dtype=torch.long, device=device), nn.Module()
    tally.register_buffer("total", total := torch.zeros(4, device=device))

    def train_step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    def count() -> None:
        total.add_(1 if is_faulty or step < _FIRST_WRONG_STEP else 2)

    is_by_hand = seed % 4 < 2
    if not is_by_hand:
        torch.cuda.make_graphed_callables(model, (tokens.clone(),))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for step in range(1, _STEPS + 1):
            tokens.random_(32)
            if step < 2 or not is_by_hand:
                train_step()
            if step == 2:
                with torch.cuda.graph(graph):
                    if is_by_hand:
                        train_step()
                    count()
            if step >= 2:
                graph.replay()


def is_traced(seed: int, is_faulty: bool, device: str = "auto") -> bool:
    """Return whether the check leads to the planted fault. Print its answer if it does not."""
    [case] = verify_training(partial(train, seed, is_faulty), device=device).cases.itertuples()
    name, direction, _ = fault = fault_of(seed)
    if is_faulty:
        is_right = case.module == name and f"first differ in the {direction} pass" in str(
            case.reason
        )
    else:
        is_right = case.cause == "frozen number" and "total.add_" in str(case.reason)
    if not is_right:
        print(f"Seed {seed}, {fault if is_faulty else 'healthy'}: {case.status!s}. {case.reason!s}")
    return is_right


def main() -> None:
    """Print how many faults were traced, and how many healthy models showed no difference."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--healthy", type=int, default=12)
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args()
    for count, is_faulty, text in (
        (given.faults, True, "faults were traced to their module and pass"),
        (given.healthy, False, "healthy models showed no difference"),
    ):
        seeds = range(given.first_seed, given.first_seed + count)
        print(f"{sum(is_traced(seed, is_faulty) for seed in seeds)} of {count} {text}.", flush=True)


if __name__ == "__main__":
    main()

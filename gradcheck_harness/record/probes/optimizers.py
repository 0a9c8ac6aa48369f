"""The probes of an optimizer's step, for optimizers whose kernels bypass torch's dispatcher."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .context import Context
from .events import Operand, ProbeEvent
from .log import ProbeLog
from .sites import caller


def probing_optimizers(log: ProbeLog, context: Context) -> ExitStack:
    """Log each step as one operation for each group of parameters. Closing the result stops that.

    The operation's arguments are the group's settings that are Python numbers, which a graph stores
    by value.
    """
    begun: list[ProbeEvent] = []

    def operands(label: str, tensors: list[Tensor | None]) -> tuple[Operand, ...]:
        numbered = ((f"{label}[{n}]", t) for n, t in enumerate(tensors) if t is not None)
        return tuple(log.operand(*pair) for pair in numbered)

    def before(optimizer: Optimizer, *_: Any) -> None:
        if not log.is_on:
            return
        name = f"{type(optimizer).__name__}.step"
        event = context.event("operation", name, caller().site, is_update=True)
        begun.clear()
        with log.own_work():
            for group in optimizer.param_groups:
                weights = group["params"]
                inputs = operands("weights", weights) + operands(
                    "gradients", [w.grad for w in weights]
                )
                numbers = tuple(
                    (key, group[key]) for key in optimizer.defaults if type(group.get(key)) is float
                )
                begun.append(event._replace(inputs=inputs, settings=numbers, variables=numbers))

    def after(optimizer: Optimizer, *_: Any) -> None:
        with log.own_work():
            for event, group in zip(begun, optimizer.param_groups, strict=False):
                log.add(event._replace(outputs=operands("weights", group["params"])))
        begun.clear()

    hooks = ExitStack()
    hooks.enter_context(register_optimizer_step_pre_hook(before))
    hooks.enter_context(register_optimizer_step_post_hook(after))
    return hooks

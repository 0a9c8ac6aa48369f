"""Makes the plain job add up its gradients in the same order as the job that it is compared with.

Two neutral flags regroup a sum as a side effect. The result is as right, but it rounds differently,
and the comparison is exact.
"""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from torch import Tensor
from torch.autograd import Variable

from ....record.live.imports import patch_on_import
from ..jobs.names import EXPERT_OVERLAP, GRAD_OVERLAP


def add_up_as_with(flags: Collection[str]) -> None:
    """Keep the order of sums that these flags give, in a run that lacks them."""
    if GRAD_OVERLAP in flags:
        patch_on_import("lasting buckets", _keeping_bucket_size)
    if EXPERT_OVERLAP in flags:
        patch_on_import("separate embedding backward", _with_own_backward)


def _keeping_bucket_size(assign: Callable[[Any, str, Any], None]) -> Callable[..., None]:
    def assign_unless_clearing(config: Any, name: str, value: Any) -> None:
        if name != "bucket_size" or value is not None or name not in vars(config):
            assign(config, name, value)

    return assign_unless_clearing


def _with_own_backward(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Give each use of the embedding a backward pass of its own, after the rest of the model's.

    The overlapped schedule does so too. Each gradient of a weight with two uses, such as a tied
    one, then reaches `main_grad` by itself. Otherwise autograd first adds them up in bf16.
    """

    @wraps(forward)
    def detached(*args: Any, **kwargs: Any) -> Tensor:
        output = forward(*args, **kwargs)
        if not output.requires_grad:
            return output

        def defer(gradient: Tensor) -> None:
            Variable._execution_engine.queue_callback(lambda: output.backward(gradient))

        stand_in = output.detach().requires_grad_()
        stand_in.register_hook(defer)
        return stand_in.clone()

    return detached

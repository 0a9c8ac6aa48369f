"""Finding the steps of a script that updates its weights without `torch.optim`.

No call announces such an update. So the weights are digested before each backward pass, and a step
has ended when they have changed. Passes between which the weights stay the same are microbatches or
warm-up, and the last such pass gives the step's gradients.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter

from ....record.live.graphs import Graphs
from ....record.live.link import Link
from ....record.live.tensors import Named, gradient_in
from ....record.recorder import Key, Snapshot
from .backwards import Backward
from .boundaries import StepBoundaries
from .models import Models, named_parameters
from .names import Namer, expressions_by_id
from .optimizers import GRADIENTS, Optimizers
from .samples import Sample, Sampler


@dataclass
class _Pass:
    """What was recorded at one backward pass."""

    named: Named
    """The weights of the models that the pass reaches."""
    weights: list[Snapshot]
    checksums: dict[str, int]
    state: list[Snapshot]
    gradients: list[Snapshot]


class UpdatesByHand:
    """Records a step whenever the weights have changed between two backward passes."""

    def __init__(
        self,
        link: Link,
        graphs: Graphs,
        models: Models,
        sampler: Sampler,
        steps: StepBoundaries,
        optimizers: Optimizers,
    ) -> None:
        self._link, self._graphs, self._models = link, graphs, models
        self._sampler, self._steps, self._optimizers = sampler, steps, optimizers
        self.reset()

    def reset(self) -> None:
        """Forget all weights and passes, as a forked child must."""
        self._namer = Namer(self._link, self._models, lambda inventory: inventory.updated_by_hand)
        self._weights: Named = {}
        self._last: _Pass | None = None
        self._has_stepped = False

    @property
    def is_active(self) -> bool:
        """Whether to look for updates by hand, which ends once an optimizer is in use."""
        mode, optimizers = self._link.order.by_hand, self._optimizers
        if mode == "never" or optimizers.calls or torch.utils.data.get_worker_info():
            return False
        return mode == "until an optimizer steps" or not optimizers.any_built

    def weights(self) -> Named:
        """Return all the weights that backward passes have reached."""
        if not self.is_active:
            self._weights, self._last = {}, None
        return self._weights

    def backward_starts(self, backward: Backward) -> None:
        """Sample the weights and the state now, and the gradients when the pass is done."""
        if not self.is_active or self._graphs.in_callables or backward.create_graph:
            return
        if not (named := self._reached_by(backward)):
            return
        self._weights |= named
        weights, state = self._sampler.lasting(self._keyed), self._steps.sample_state(at_once=True)
        self._graphs.now_or_at_replay(partial(self._begin_pass, named, weights, state))
        backward.when_done = partial(self._take_gradients, named, backward)

    def finish(self) -> None:
        """End the last step. After the first run, it counts even if no weight has changed."""
        if self.is_active and self._last:
            weights = self._sampler.passing(self._keyed())()
            is_expected = self._has_stepped or self._link.first_inventory
            if is_expected or _have_changed(self._last.checksums, _checksums(weights)):
                self._end_step(self._last, weights)

    def _keyed(self) -> dict[Key, Tensor]:
        return {Key(name, "weight", self._link.rank): t for name, t in self._weights.items()}

    def _reached_by(self, backward: Backward) -> Named:
        """Return the weights of the models that a pass reaches, or its leaves if it reaches none.

        Whole models are taken, because the backward pass of a graphed model reaches even the
        parameters that an eager pass leaves out.
        """
        leaves = {id(leaf): leaf for leaf in backward.leaves}
        of_models = (named_parameters(model) for model in self._models.outermost())
        reached = {
            key: parameter
            for parameters in of_models
            if not leaves.keys().isdisjoint(parameters)
            for key, (_, parameter) in parameters.items()
            if parameter.requires_grad or key in leaves
        }
        if reached:
            return self._namer.named(list(reached.values()), lambda: set(reached), self)
        has_parameter = any(isinstance(leaf, Parameter) for leaf in leaves.values())
        if self._link.inventory.updated_by_hand and not has_parameter:
            return {}  # It is a gradient with respect to an input.
        names = {id(weight): name for name, weight in self._weights.items()}
        names = names if leaves.keys() <= names.keys() else expressions_by_id() | names
        return dict(sorted((names[key], leaf) for key, leaf in leaves.items() if key in names))

    def _take_gradients(self, named: Named, backward: Backward) -> None:
        returned, rank = backward.returned, self._link.rank
        gradients = {
            Key(name, "param_grad", rank): gradient_in(GRADIENTS, weight)
            if returned is None
            else returned.get(id(weight))
            for name, weight in named.items()
        }
        self._graphs.now_or_at_replay(partial(self._end_pass, self._sampler.passing(gradients)))

    def _begin_pass(self, named: Named, weights: Sample, state: Sample) -> None:
        if not self.is_active:
            return
        taken = weights()
        last, self._last = self._last, _Pass(named, taken, _checksums(taken), state(), [])
        now = self._last
        if last and _have_changed(last.checksums, now.checksums):
            self._end_step(last, now.weights)
            self._steps.open(self._weights, lambda: now.state)
        elif self._has_stepped:
            self._steps.resample(lambda: now.state)

    def _end_pass(self, gradients: Sample) -> None:
        if self._last:
            self._last.gradients = gradients()

    def _end_step(self, last: _Pass, weights: list[Snapshot]) -> None:
        def as_start(key: Key) -> Key:
            return key._replace(role="start")

        def by_whether_reached(key: Key) -> Key:
            """Mark the weights that this pass did not reach. Only one run may know of those."""
            return key if key.name in last.named else key._replace(role="parameter")

        if not self._has_stepped:
            self._has_stepped = self._link.remarks.updates_by_hand = True
            self._steps.open(self._weights, lambda: last.state)
        start = [snapshot.renamed(as_start) for snapshot in last.weights if self._steps.wants_start]
        updated = [snapshot.renamed(by_whether_reached) for snapshot in weights]
        self._steps.record(last.named, [*start, *last.gradients, *updated])


def _checksums(snapshots: list[Snapshot]) -> dict[str, int]:
    return {key.name: d.checksum for snapshot in snapshots for key, d in snapshot.fetch().items()}


def _have_changed(before: dict[str, int], after: dict[str, int]) -> bool:
    return any(after.get(name, checksum) != checksum for name, checksum in before.items())

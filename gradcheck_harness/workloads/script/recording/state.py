"""Everything that training changes, other than the weights that its steps update."""

from collections.abc import Callable

from torch import Tensor

from ....record.live.graphs import Graphs
from ....record.live.link import Link
from ....record.live.tensors import Named, has_values
from ....record.recorder import Key
from .loose import LooseTensors
from .models import Models
from .registered import RegisteredTensors


class TrainingState:
    """The buffers and the other parameters of all live models, and the loose tensors."""

    def __init__(self, link: Link, graphs: Graphs, models: Models) -> None:
        self._link, self._graphs, self._models = link, graphs, models
        self.trained: list[Callable[[], Named]] = []
        """Functions that return the weights which are recorded with their updates."""
        self.optimizer_state: Callable[[], list[Tensor]] = list
        self.reset()

    def reset(self) -> None:
        """Forget all tensors, as a forked child must."""
        self._registered = RegisteredTensors(self._link, self._models)
        self._loose = LooseTensors(self._link)

    def read(self, with_trained: bool, at_end: bool = False) -> dict[Key, Tensor]:
        """Return the state as it is now. `with_trained` adds the trained weights."""
        trained = {name: weight for named in self.trained for name, weight in named().items()}
        # A collection during a capture could free an old graph, which would break the new one.
        may_collect = not self._graphs.current
        registered = self._registered.read(set(map(id, trained.values())), may_collect)
        weights = list(trained.values())

        def not_loose() -> list[Tensor]:
            held = *registered.values(), *self.optimizer_state(), *self._graphs.sample_inputs
            return [*weights, *held]

        loose = self._loose.read(weights, not_loose, at_end)
        rank = self._link.rank
        found = {Key(e.name, e.kind, rank, e.role): tensor for e, tensor in registered.items()}
        names = {key.name for key in found}
        found |= {
            Key(n, "state", rank, role): t for (n, role), t in loose.items() if n not in names
        }
        if with_trained:
            found |= {
                Key(n, "weight", rank, "final"): w for n, w in trained.items() if has_values(w)
            }
        return found

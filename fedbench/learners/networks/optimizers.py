"""torch's optimizers on flat weights. They treat each weight alone, so one of them serves all batched repeats."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fedbench.core import OPTIMIZERS, Training
from fedbench.utils.batching import rebatched, unbatched
from fedbench.utils.errors import unknown_name

_KINDS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
}


class Optimizer:
    """An optimizer that goes on from the state in the silo's memory."""

    def __init__(self, weights: Tensor, training: Training) -> None:
        name = training.optimizer or "adam"
        if name not in OPTIMIZERS:
            raise unknown_name("optimizer", name, OPTIMIZERS)
        self._repeat, self._memory, self._prefix = training.random.repeat, training.memory, f"{name} {len(weights)}/"
        self._all = self._own(weights, weights.device)
        self._torch = _KINDS[name]([self._all], lr=training.rate, fused=True)
        self._state = self._torch.state[self._all]
        for key, kept in self._memory.items():
            if key.startswith(self._prefix):
                own = self._own(kept, weights.device) if kept.ndim else kept.to(weights.device, copy=True)
                self._state[key.removeprefix(self._prefix)] = own

    @property
    def weights(self) -> Tensor:
        """A view of the current weights, which the next step changes."""
        return rebatched(self._all, self._repeat)

    def step(self, direction: Tensor) -> None:
        self._all.grad = unbatched(direction, self._repeat).contiguous()
        self._torch.step()

    def leave(self) -> Tensor:
        """Put the new state in the silo's memory, and return the weights."""
        for key, kept in self._state.items():
            self._memory[self._prefix + key] = (rebatched(kept, self._repeat) if kept.ndim else kept).cpu()
        return self.weights

    def _own(self, tensor: Tensor, device: torch.device) -> Tensor:
        return unbatched(tensor, self._repeat).to(device, memory_format=torch.contiguous_format, copy=True)

"""A working method to start from."""

import re
from pathlib import Path

from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import write_text

_TEMPLATE = '''\
"""FedAvg with momentum at the server. Edit it into your own method."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench import Federation, GradientStrategy, Silo


@dataclass(frozen=True)
class MyMethod(GradientStrategy):
    name = "{name}"

    # A field is a setting: --set momentum=0.2.
    momentum: float = 0.5
    # Up to six candidates are tried on training rows. By default, they are learning rates. To tune your own setting:
    # candidates = [{{"momentum": 0.1}}, {{"momentum": 0.5}}, {{"momentum": 0.5, "pace": 0.25}}]

    def local(self, silo: Silo, weights: Tensor) -> Tensor:
        """Runs at each hospital. Keep anything that must last across rounds in silo.state."""
        return silo.train(weights)

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        """Runs at the server, and yields the global model after each round."""
        weights = fed.initial_weights
        velocity = torch.zeros_like(weights)
        for _ in range(fed.rounds):
            mean = fed.mean(fed.ask(self.local, weights))
            velocity = self.momentum * velocity + (mean - weights)
            # Batch norm's statistics, if the model has any, take the plain mean.
            weights = torch.where(fed.part("buffers"), mean, weights + velocity)
            yield weights

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor:
        """Runs at each hospital afterwards, and sends nothing. Try `return silo.train(weights)`."""
        return weights
'''


def new_method(path: str | Path) -> Path:
    """Write a method's file. The method is named after it."""
    path = Path(path)
    if path.suffix != ".py":
        raise FedbenchError(f"A method's file ends in .py, as in my_method.py. {path} does not.")
    if path.exists():
        raise FedbenchError(f"{path} already exists. Name a new file.")
    write_text(path, _TEMPLATE.format(name="-".join(re.findall("[a-z0-9]+", path.stem.lower())) or "my-method"))
    return path

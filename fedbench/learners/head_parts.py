"""What the plain head and the private one share: the layout of the weights, and the scaling of the inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.learners.networks.on_samples import SampleNetwork
from fedbench.learners.networks.samples import Samples
from fedbench.utils.randomness import Random

LENGTH = 4.0
"""The root mean square length of an input, once it is scaled."""


def hidden_units(outputs: int) -> int:
    return 32 if outputs <= 16 else 64


def layers_of(weights: Tensor, inputs: int, outputs: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return views of the two layers' weights and biases, which lie flat in torch's order."""
    hidden = hidden_units(outputs)
    first, first_bias, last, last_bias = weights.split([hidden * inputs, hidden, outputs * hidden, outputs])
    return first.view(hidden, inputs), first_bias, last.view(outputs, hidden), last_bias


def drawn_weights(inputs: int, outputs: int, random: Random) -> Tensor:
    """Return a head's initial weights, drawn as `nn.Linear` does."""
    hidden = hidden_units(outputs)
    fan_in = torch.cat([torch.full((hidden * (inputs + 1),), inputs), torch.full((outputs * (hidden + 1),), hidden)])
    return ((2 * random.uniform(len(fan_in)) - 1) / fan_in.sqrt()).float()


@dataclass(frozen=True)
class ScaledFeed:
    """A `Feed` of encodings in float32, which `scaled` may change in place."""

    raw: SampleNetwork
    scaled: Callable[[Tensor], Tensor]

    @property
    def at_once(self) -> int:
        return self.raw.at_once

    def read(self, rows: Samples, positions: Tensor | None, labelled: bool) -> tuple[Tensor, Tensor | None]:
        x, y = self.raw.read(rows, positions, labelled)
        return self.scaled(x.float()), y

    def conformed(self, outputs: Tensor) -> Tensor:
        return outputs

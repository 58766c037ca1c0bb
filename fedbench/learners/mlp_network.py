"""The network, in torch: inputs → 12 (ReLU, LayerNorm, dropout) → 6 (sigmoid) → the outcome's outputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fedbench.learners.mlp_kernels import NARROW, NORM_EPSILON, WIDE
from fedbench.utils.randomness import Random

HIGHEST_BIAS = 10.0


class Layers(NamedTuple):
    """The parts of the flat weights, in their order there."""

    first: Tensor
    first_bias: Tensor
    gain: Tensor
    shift: Tensor
    second: Tensor
    second_bias: Tensor
    output: Tensor
    output_bias: Tensor


Shape = tuple[int, ...]


def shapes(inputs: int, outputs: Shape = ()) -> tuple[Shape, ...]:
    return (inputs, WIDE), (WIDE,), (WIDE,), (WIDE,), (WIDE, NARROW), (NARROW,), (NARROW, *outputs), outputs or (1,)


def layers_of(weights: Tensor, inputs: int, outputs: Shape = ()) -> Layers:
    parts = weights.split([math.prod(shape) for shape in shapes(inputs, outputs)])
    return Layers(*(part.reshape(shape) for part, shape in zip(parts, shapes(inputs, outputs), strict=True)))


def filled(inputs: int, outputs: Shape = (), /, **values: float) -> Tensor:
    """Flat weights that hold these values in the named layers, and 0 in the others."""
    sizes = zip(Layers._fields, map(math.prod, shapes(inputs, outputs)), strict=True)
    return torch.cat([torch.full((size,), values.get(name, 0.0), dtype=torch.float64) for name, size in sizes])


def initial_weights(inputs: int, random: Random, outputs: Shape = ()) -> Tensor:
    """Small uniform weights, with first biases that rise from 0 to `HIGHEST_BIAS`.

    LayerNorm ignores the scale of what it gets, so from torch's usual start a penalty on the first layer restrains
    nothing, and small silos overfit. The biases fix that scale: the net starts almost linear, and bends with evidence.
    """
    reaches = {"first": 0.3 * inputs**-0.5, "second": WIDE**-0.5, "second_bias": WIDE**-0.5, "output": NARROW**-0.5}
    reach, centre = filled(inputs, outputs, **reaches), filled(inputs, outputs, gain=1.0)
    layers_of(centre, inputs, outputs).first_bias.copy_(torch.linspace(0, HIGHEST_BIAS, WIDE, dtype=torch.float64))
    return centre + reach * (2 * random.uniform(len(reach)) - 1)


def forward(weights: Tensor, inputs: Tensor, keep: Tensor | None = None, outputs: Shape = ()) -> tuple[Tensor, Tensor]:
    """The outputs, and the (patients, 6) last hidden layer. `keep` has dropout's (patients, 12) factors."""
    net = layers_of(weights, inputs.shape[1], outputs)
    wide = functional.layer_norm(torch.relu(inputs @ net.first + net.first_bias), (WIDE,), eps=NORM_EPSILON)
    wide = wide * net.gain + net.shift
    narrow = torch.sigmoid((wide if keep is None else wide * keep) @ net.second + net.second_bias)
    return narrow @ net.output + net.output_bias, narrow


def log_loss(logits: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    """The patients' losses times their `shares`, summed. Targets run from 0 to 1."""
    return (shares * (torch.logaddexp(logits, torch.zeros_like(logits)) - targets * logits)).sum()


def gradient(weights: Tensor, inputs: Tensor, keep: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    return torch.func.grad(lambda at: log_loss(forward(at, inputs, keep)[0], targets, shares))(weights)

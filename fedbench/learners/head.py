"""A small network on a frozen encoder's outputs."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, softsign

from fedbench.core import Loss, Strategy, Training, privacy_of
from fedbench.learners import head_kernels
from fedbench.learners.descent import checked_loss, minibatches
from fedbench.learners.head_parts import LENGTH, ScaledFeed, drawn_weights, hidden_units, layers_of
from fedbench.learners.networks.architecture import Architecture
from fedbench.learners.networks.model import TorchModel
from fedbench.learners.networks.on_samples import SampleNetwork
from fedbench.learners.networks.optimizers import Optimizer
from fedbench.learners.networks.samples import Samples
from fedbench.learners.private_head import PrivateHeadModel
from fedbench.learners.seeding import seeded_unless_batching
from fedbench.outcomes.of_datasets import DatasetOutcome
from fedbench.utils.batching import gradient_of, without_gradient
from fedbench.utils.randomness import Random


def _network(inputs: int, outputs: int) -> nn.Module:
    # With a smooth activation, the last digits of an encoding move a score by as little.
    hidden = hidden_units(outputs)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Softsign(), nn.Linear(hidden, outputs))


ARCHITECTURE = Architecture(_network, "The head")


@dataclass(frozen=True, eq=False)
class Head(SampleNetwork):
    """The learner of `--model head`. One exchange finds the encodings' centre and spread."""

    offers = SampleNetwork.offers | {"privacy"}

    def needs_survey(self, strategy: Strategy) -> int:
        return 0 if privacy_of(strategy) else 1

    def survey(self, rows: Samples, *earlier: Tensor) -> Tensor:
        """Return the sum of each column, and then the sum of all squares."""
        total = torch.zeros(self.example.shape[1] + 1, dtype=torch.float64)
        for positions in torch.arange(len(rows)).split(256):
            x = rows.read(positions)[0].double()
            total += torch.cat([x.sum(0), (x.ravel() @ x.ravel())[None]])
        return total

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> TorchModel:
        if privacy_of(strategy):
            return PrivateHeadModel(self)
        assert survey is not None
        centre, squares = survey[:-1] / patients, float(survey[-1]) / patients
        # One scale for all columns: an encoder has some that are nearly constant, and hold only rounding noise.
        variance = max(squares - float(centre @ centre), 1e-6 * squares)
        return HeadModel(self, centre.float(), LENGTH / math.sqrt(variance or 1))


def _standardized(centre: Tensor, scale: float, x: Tensor) -> Tensor:
    head_kernels.standardize((x := x.contiguous()).numpy(), centre.numpy(), scale)
    return x


class HeadModel(TorchModel):
    """A head with compiled training for a binary outcome and for classes. For any other, it trains as networks do."""

    reads_encodings = True
    feed: ScaledFeed

    def __init__(self, learner: Head, centre: Tensor, scale: float) -> None:
        feed = ScaledFeed(learner, partial(_standardized, centre, scale))
        super().__init__(learner.network, feed, outcome := learner.outcome)
        self._centre, self._scale, self._hidden = centre, scale, hidden_units(outcome.outputs)
        plain = isinstance(outcome, DatasetOutcome) and outcome.own_loss is None
        self._compiled = plain and outcome.name in ("binary", "classes") and self.network.device.type == "cpu"

    def initial_weights(self, random: Random) -> Tensor:
        return drawn_weights(len(self._centre), self.outcome.outputs, random)

    def module_with(self, weights: Tensor) -> nn.Module:
        """Return the head as a module that reads the encodings as they are."""
        module = super().module_with(weights)
        first = module.get_submodule("0").state_dict()
        first["weight"] *= self._scale
        first["bias"] -= first["weight"] @ self._centre
        return module

    def train(self, weights: Tensor, rows: Samples, training: Training) -> Tensor:
        size = self.network.size
        fitting = weights.ndim == 1 and (len(weights) % size == 0 if training.loss else len(weights) == size)
        if training.noise or training.teacher or not (fitting and self._compiled):
            return super().train(weights, rows, training)
        with seeded_unless_batching(training.random) if training.loss else nullcontext():
            return without_gradient(lambda start: self._descend(start.float().clone(), rows, training), weights)

    def _descend(self, weights: Tensor, rows: Samples, training: Training) -> Tensor:
        order = minibatches(len(rows), training)
        order = torch.arange(len(rows)).expand(training.steps, -1) if order is None else order
        if training.optimizer == "sgd" and not (training.adjust or training.loss):
            if whole := rows.labelled and rows.in_first_part:
                (x, y), order = whole, rows.index[order]
            else:
                x, y = cast(tuple[Tensor, Tensor], self.feed.raw.read(rows, order.ravel(), True))
                order = torch.arange(order.numel()).view_as(order)
            head_kernels.descend(
                weights.numpy(),
                x.float().contiguous().numpy(),
                y.view(-1).numpy(),
                order.contiguous().numpy(),
                self._centre.numpy(),
                self._scale,
                self._hidden,
                training.rate,
                training.weight_decay,
            )
            return weights
        # Some steps at a time, so that their rows stay in the processor's cache.
        pieces = ((*self._batches(rows, some), some) for some in order.split(max(256 // order.shape[1], 1)))
        # torch's optimizers take longer over a step than the head does.
        optimizer = None if training.optimizer == "sgd" and not training.weight_decay else Optimizer(weights, training)
        for batch in (_HeadBatch(self, *own) for piece in pieces for own in zip(*piece, strict=True)):
            current = optimizer.weights if optimizer else weights
            gradient = self._gradient(current, batch, training.loss)
            gradient = training.adjust(current.clone(), gradient).float() if training.adjust else gradient
            optimizer.step(gradient) if optimizer else weights.sub_(gradient, alpha=training.rate)
        return optimizer.leave() if optimizer else weights

    def _gradient(self, weights: Tensor, batch: "_HeadBatch", loss: Loss | None) -> Tensor:
        if loss:
            gradient, value = gradient_of(lambda at: (found := checked_loss(loss(at, batch)), found), weights)
            # A loss can be NaN while its gradient is finite, and that must not pass for training.
            return gradient if math.isfinite(value.item()) else gradient * math.nan
        gradient = torch.empty_like(weights)
        head_kernels.gradient(weights.numpy(), batch.x.numpy(), batch.y.long().numpy(), self._hidden, gradient.numpy())
        return gradient

    def _batches(self, rows: Samples, order: Tensor) -> tuple[Tensor, Tensor]:
        x, y = self.feed.read(rows, order.ravel(), True)
        assert y is not None
        return x.view(*order.shape, -1), y.view(order.shape)


@dataclass
class _HeadBatch:
    """Implements `Batch`. The head has no buffers and draws nothing, so it needs no module to run."""

    model: HeadModel
    x: Tensor
    y: Tensor
    positions: Tensor

    def outputs(self, weights: Tensor) -> Tensor:
        return self.activations(weights)[0]

    def activations(self, weights: Tensor, layer: str | None = None) -> tuple[Tensor, Tensor]:
        network, inputs, outputs = self.model.network, self.x.shape[1], self.model.outcome.outputs
        if layer or weights.shape != (network.size,):
            return cast(tuple[Tensor, Tensor], network.run(weights.float(), self.x, layer=layer)[:2])
        first, first_bias, last, last_bias = layers_of(weights.float(), inputs, outputs)
        units = softsign(linear(self.x, first, first_bias))
        return linear(units, last, last_bias), units

    def loss(self, outputs: Tensor) -> Tensor:
        return self.model.outcome.loss(outputs, self.y) / len(self.y)

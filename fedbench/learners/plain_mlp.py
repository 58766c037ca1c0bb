"""The small network for any outcome, with no class weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.core import Model, Strategy, Training
from fedbench.learners import mlp_kernels as kernels
from fedbench.learners import mlp_network as network
from fedbench.learners.descent import minibatches
from fedbench.learners.encoding import Encoding
from fedbench.learners.mlp import NOTHING, Mlp, by_adam, checked, compiled_layers
from fedbench.learners.mlp_kernels import NARROW, WIDE
from fedbench.learners.objective import Objective
from fedbench.learners.rows import TableRows
from fedbench.outcomes.base import Outcome
from fedbench.utils.batching import batched, differentiated, without_gradient
from fedbench.utils.randomness import Random


@dataclass(frozen=True, eq=False, kw_only=True)
class PlainMlp(Mlp):
    outcome: Outcome

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> Model:
        assert survey is not None
        return _Model(self, self._encoding(survey, patients), patients)

    def _positives(self, rows: TableRows) -> Tensor:
        return torch.zeros(1, dtype=torch.float64)


class _Model:
    def __init__(self, learner: PlainMlp, encoding: Encoding, patients: int) -> None:
        self.outcome, self._encoding, self._dropout = learner.outcome, encoding, learner.dropout
        self._sizes = (encoding.width, learner.outcome.shape)
        self._penalties = network.filled(*self._sizes, first=learner.penalty / patients)

    @property
    def head(self) -> Tensor:
        return network.filled(*self._sizes, output=1.0, output_bias=1.0).bool()

    def initial_weights(self, random: Random) -> Tensor:
        return network.initial_weights(self._encoding.width, random, self.outcome.shape)

    def predict(self, weights: Tensor, rows: TableRows) -> Tensor:
        return self._layers(weights, rows)[0]

    def loss(self, weights: Tensor, rows: TableRows) -> Tensor:
        fit = self.outcome.loss(self.predict(weights, rows), rows.y) / len(rows)
        return fit + (self._penalties * weights.square()).sum() / 2

    def train(self, weights: Tensor, rows: TableRows, training: Training) -> Tensor:
        return without_gradient(lambda start: self._train(start, rows, training), checked(weights, self._penalties))

    def with_head_refitted(self, weights: Tensor, rows: TableRows, penalty: float) -> Tensor:
        hidden, outputs = self._layers(weights, rows)[1], self.outcome.outputs
        design = torch.nn.functional.pad(hidden, (1, 0), value=1.0).T
        zero = torch.zeros(outputs * (NARROW + 1), dtype=torch.float64)
        fit = Objective(self.outcome, NARROW + 1).fit(design, rows.y, zero, torch.diag(zero + penalty))
        by_output = fit.reshape(outputs, -1)
        return torch.cat([weights[: -len(zero)], by_output[:, 1:].T.flatten(), by_output[:, 0]])

    def _train(self, weights: Tensor, rows: TableRows, training: Training) -> Tensor:
        order = minibatches(len(rows), training)
        positions, targets = (part[None] if order is None else part[order] for part in (rows.index, rows.y))
        size = positions.shape[1]
        # Step s reads from row s on, so each patient gets new factors in each step.
        draws = training.random.about("dropout").uniform(size + training.steps, WIDE)
        keep = (draws >= self._dropout).double() / (1 - self._dropout)
        batches = (*self._encoding.tables(rows), positions, keep.T)
        forward, backward = batched(kernels.forward, *batches), batched(kernels.gradient, *batches, NOTHING)

        def gradient(at: Tensor, step: int) -> Tensor:
            outputs = forward(at, step)[NARROW:].T.reshape(size, *self.outcome.shape)
            slopes = self.outcome.gradient(outputs, targets[step % len(targets)])
            return backward(slopes.reshape(size, -1).T / size, at, step) + self._penalties * at

        return by_adam(weights, gradient, training)

    def _layers(self, weights: Tensor, rows: TableRows) -> tuple[Tensor, Tensor]:
        """The outputs, and the last hidden layer."""
        weights = checked(weights, self._penalties)
        if differentiated(weights):
            return network.forward(weights, self._encoding.inputs(rows.x), None, self.outcome.shape)
        hidden, outputs = compiled_layers(self._encoding, weights, rows)
        return outputs.reshape(len(rows), *self.outcome.shape), hidden

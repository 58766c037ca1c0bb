"""The small network for any outcome, in plain torch, with no class weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbench.batching import without_gradient
from fedbench.core import Model, Strategy, Training
from fedbench.learners import mlp_network as network
from fedbench.learners.descent import minibatches
from fedbench.learners.encoding import Encoding
from fedbench.learners.mlp import Mlp, by_adam, checked
from fedbench.learners.mlp_kernels import NARROW, WIDE
from fedbench.learners.objective import Objective
from fedbench.learners.rows import TableRows
from fedbench.outcomes.base import Outcome
from fedbench.randomness import Random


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
        return self._forward(checked(weights, self._penalties), self._encoding.inputs(rows.x))

    def loss(self, weights: Tensor, rows: TableRows) -> Tensor:
        return self._loss(checked(weights, self._penalties), self._encoding.inputs(rows.x), rows.y)

    def train(self, weights: Tensor, rows: TableRows, training: Training) -> Tensor:
        return without_gradient(lambda start: self._train(start, rows, training), checked(weights, self._penalties))

    def with_head_refitted(self, weights: Tensor, rows: TableRows, penalty: float) -> Tensor:
        inputs, outputs = self._encoding.inputs(rows.x), self.outcome.outputs
        hidden = network.forward(checked(weights, self._penalties), inputs, None, self.outcome.shape)[1]
        design = torch.nn.functional.pad(hidden, (1, 0), value=1.0).T
        zero = torch.zeros(outputs * (NARROW + 1), dtype=torch.float64)
        fit = Objective(self.outcome, NARROW + 1).fit(design, rows.y, zero, torch.diag(zero + penalty))
        by_output = fit.reshape(outputs, -1)
        return torch.cat([weights[: -len(zero)], by_output[:, 1:].T.flatten(), by_output[:, 0]])

    def _train(self, weights: Tensor, rows: TableRows, training: Training) -> Tensor:
        inputs, order = self._encoding.inputs(rows.x), minibatches(len(rows), training)
        size = len(rows) if order is None else order.shape[1]
        # Step s reads from row s on, so each patient gets new factors in each step.
        draws = training.random.about("dropout").uniform(size + training.steps, WIDE)
        keep = (draws >= self._dropout).double() / (1 - self._dropout)

        def gradient(at: Tensor, step: int) -> Tensor:
            batch = (inputs, rows.y) if order is None else (inputs[order[step]], rows.y[order[step]])
            return torch.func.grad(self._loss)(at, *batch, keep[step : step + size])

        return by_adam(weights, gradient, training)

    def _forward(self, weights: Tensor, inputs: Tensor, keep: Tensor | None = None) -> Tensor:
        return network.forward(weights, inputs, keep, self.outcome.shape)[0]

    def _loss(self, weights: Tensor, inputs: Tensor, targets: Tensor, keep: Tensor | None = None) -> Tensor:
        fit = self.outcome.loss(self._forward(weights, inputs, keep), targets) / len(targets)
        return fit + (self._penalties * weights.square()).sum() / 2

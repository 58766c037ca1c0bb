"""A further learner, as a user would write it: all products of two columns, for any outcome."""

from dataclasses import dataclass

import torch

import fedbench


@dataclass(frozen=True)
class Quadratic:
    """The learner, and also its model, since the silos need to agree on nothing."""

    columns: int
    outcome: fedbench.Outcome

    def needs_survey(self, strategy):
        return 0

    def model(self, strategy, survey, patients):
        return self

    @property
    def head(self):
        return torch.arange(self.outcome.outputs * (self.columns + 1) ** 2) < self.outcome.outputs

    def initial_weights(self, random):
        return torch.zeros(len(self.head), dtype=torch.float64)

    def predict(self, weights, rows):
        x = torch.nn.functional.pad(rows.x, (1, 0), value=1.0)
        products = (x[:, :, None] * x[:, None, :]).flatten(1) / 2
        return (products @ weights.reshape(-1, self.outcome.outputs)).reshape(-1, *self.outcome.shape)

    def loss(self, weights, rows):
        return self.outcome.loss(self.predict(weights, rows), rows.y) / len(rows)

    def train(self, weights, rows, training: fedbench.Training):
        for _ in range(training.steps):
            gradient = torch.func.grad(self.loss)(weights, rows)
            weights = weights - training.rate * (training.adjust(weights, gradient) if training.adjust else gradient)
        return weights


def learner(columns, outcome):
    return Quadratic(columns, outcome)

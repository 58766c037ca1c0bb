"""A small network in float64 on the columns that a federation's members share, under a class-balanced loss."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fedbench.core import Model, Strategy, Training
from fedbench.learners import encoding
from fedbench.learners import mlp_kernels as kernels
from fedbench.learners import mlp_network as network
from fedbench.learners.rows import TableRows
from fedbench.outcomes.binary import Binary
from fedbench.utils.batching import batched, differentiated
from fedbench.utils.errors import FedbenchError
from fedbench.utils.randomness import Random

FINAL_RATE = 0.1
"""The share of the learning rate that is left after the last round. Personalization goes on at it."""
NOTHING = torch.empty(0, 0, dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class Mlp:
    """Minimizes the summed, class-weighted log loss + penalty/2 · ‖first layer's weights‖², by Adam."""

    columns: Sequence[encoding.Declared]
    penalty: float
    dropout: float = 0.2
    device: str | None = None
    """Where torch runs the network. None takes the compiled CPU kernels."""
    any_offset: bool = False
    """Whether a second exchange finds the spreads. Without it, a column far from 0, such as a date, can be lost."""

    def needs_survey(self, strategy: Strategy) -> int:
        return 1 + self.any_offset

    def survey(self, rows: TableRows, *earlier: Tensor) -> Tensor:
        """One member, its positives, and its columns' sums. Then its columns' scatter."""
        if earlier:
            return encoding.scatter(rows, earlier[0][2:].reshape(len(self.columns), -1))

        def describe() -> Tensor:
            positives = self._positives(rows)
            sums = encoding.survey(self.columns, rows)
            if self.any_offset:
                # Plain squares go unused, and that of a huge value would be infinite.
                sums = sums.index_fill(1, torch.tensor(3), 0.0)
            return torch.cat([torch.ones_like(positives), positives, sums.flatten()])

        return rows.keep("survey", describe)

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> Model:
        assert survey is not None
        return MlpModel(self, self._encoding(survey, patients), class_weights(survey[1], patients), patients)

    def _positives(self, rows: TableRows) -> Tensor:
        return rows.y.sum(0, keepdim=True)

    def _encoding(self, survey: Tensor, patients: int) -> encoding.Encoding:
        columns = len(self.columns)
        sums, scatter = (survey[2:-columns], survey[-columns:]) if self.any_offset else (survey[2:], None)
        return encoding.encoding_of(self.columns, sums.reshape(columns, -1), survey[0], patients, scatter)


def by_adam(weights: Tensor, gradient: Callable[[Tensor, int], Tensor], training: Training) -> Tensor:
    """Adam's moments stay at the silo between rounds, and its rate falls along one cosine over all rounds."""
    if training.noise is not None:
        raise FedbenchError("The MLP cannot train privately, because its encoding is learned from the patients.")
    memory = training.memory
    moments = memory.get("moments", torch.zeros(2, len(weights), dtype=torch.float64))
    done = int(memory.get("steps", 0))
    for step in range(training.steps):
        direction = gradient(weights, step)
        if training.adjust is not None:
            direction = training.adjust(weights, direction).double()
        progress = min((done + training.skipped * training.steps + step) / (training.rounds * training.steps), 1)
        rate = training.rate * (FINAL_RATE + (1 - FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2)
        weights, moments = kernels.adam(weights, direction, moments, rate, done + step + 1)
    memory["moments"], memory["steps"] = moments, torch.tensor(done + training.steps)
    return weights


def checked(weights: Tensor, like: Tensor) -> Tensor:
    # The kernels do not check bounds.
    if weights.shape != like.shape:
        raise FedbenchError(f"The weights have shape {tuple(weights.shape)}, not {tuple(like.shape)}.")
    return weights.double()


def class_weights(positives: Tensor, patients: int) -> Tensor:
    """Of negatives and positives: 1 over the effective number (Cui et al. 2019), scaled to 1 for the mean patient.

    With one class there is nothing to balance, and both are 1.
    """
    counts = torch.stack([patients - positives, positives])
    weights = torch.where(counts.min() > 0, 1 / (1 - (1 - 1 / patients) ** counts), 1.0)
    return weights * patients / (weights * counts).sum()


class Batches(NamedTuple):
    """The patients of one round. All but `keep` are (steps, batch), or (1, rows) if every step takes all rows."""

    positions: Tensor
    keep: Tensor
    """(12, batch + steps) dropout factors. Step s reads from column s on, so each patient gets new ones."""
    targets: Tensor
    shares: Tensor
    """Each patient's factor in the step's loss."""


def compiled_layers(inputs: encoding.Encoding, weights: Tensor, rows: TableRows) -> tuple[Tensor, Tensor]:
    """The (patients, 6) last hidden layer and the (patients, outputs) outputs, without dropout."""
    layers = batched(kernels.forward, *inputs.tables(rows))(rows.index[None], NOTHING, weights, 0).T
    return layers[:, : kernels.NARROW], layers[:, kernels.NARROW :]


class MlpModel:
    """Weighting the classes adds the log of their ratio to every logit. `predict` takes it off again."""

    outcome = Binary()

    def __init__(self, learner: Mlp, inputs: encoding.Encoding, weights_of_classes: Tensor, patients: int) -> None:
        self.encoding, self.class_weights = inputs, weights_of_classes
        self.tilt = (weights_of_classes[1] / weights_of_classes[0]).log()
        self._dropout = learner.dropout
        self._device = learner.device
        self._penalties = network.filled(inputs.width, first=learner.penalty / patients)

    @property
    def head(self) -> Tensor:
        return network.filled(self.encoding.width, output=1.0, output_bias=1.0).bool()

    @property
    def columns(self) -> tuple[str, ...]:
        return self.encoding.names

    def seeing(self, columns: Collection[str]) -> "MlpModel":
        view = copy.copy(self)
        view.encoding = self.encoding.only(columns)
        return view

    def initial_weights(self, random: Random) -> Tensor:
        return network.initial_weights(self.encoding.width, random)

    def predict(self, weights: Tensor, rows: TableRows) -> Tensor:
        return self.embed(weights, rows)[1]

    def embed(self, weights: Tensor, rows: TableRows) -> tuple[Tensor, Tensor]:
        weights = checked(weights, self._penalties)
        if self._device is None and not differentiated(weights):
            hidden, logits = compiled_layers(self.encoding, weights, rows)
            return hidden, logits[:, 0] - self.tilt
        device = self._device or "cpu"
        logits, hidden = network.forward(weights.to(device), self.encoding.inputs(rows.x.to(device)))
        return hidden.cpu(), logits.cpu() - self.tilt

    def loss(self, weights: Tensor, rows: TableRows) -> Tensor:
        fit = network.log_loss(self.predict(weights, rows) + self.tilt, rows.y, self._weights_of(rows) / len(rows))
        return fit + (self._penalties * weights.square()).sum() / 2

    def train(self, weights: Tensor, rows: TableRows, training: Training) -> Tensor:
        terms = [model._gradient(rows, batches) for model, batches in self._terms(rows, training)]

        def gradient(at: Tensor, step: int) -> Tensor:
            total = self._penalties * at
            for term in terms:
                total = total + term(at, step)
            return total

        return by_adam(checked(weights, self._penalties), gradient, training)

    def _terms(self, rows: TableRows, training: Training) -> list[tuple["MlpModel", Batches]]:
        """Each term of this round's loss, with the model that predicts in it."""
        if training.batch_size is None or training.batch_size >= len(rows):
            chosen, shares = torch.arange(len(rows))[None], self._weights_of(rows)[None] / len(rows)
        else:
            chosen, shares = self._sample(rows, training.random.about("batches"), training.steps, training.batch_size)
        draws = training.random.about("dropout").uniform(kernels.WIDE, chosen.shape[1] + training.steps)
        keep = (draws >= self._dropout).double() / (1 - self._dropout)
        terms = [(self, Batches(rows.index[chosen], keep, rows.y[chosen], shares))]
        if (teacher := training.teacher) is not None:
            taught = torch.sigmoid(teacher.logits[chosen] + self.tilt)
            terms.append(
                (self.seeing(teacher.columns), Batches(rows.index[chosen], keep, taught, shares * teacher.weight))
            )
        return terms

    def _sample(self, rows: TableRows, random: Random, steps: int, size: int) -> tuple[Tensor, Tensor]:
        """Patients are drawn by their class's weight, which has the weighted loss's mean and far less variance."""
        by_class = rows.keep("by class", lambda: rows.y.byte().argsort(stable=True))
        positives = rows.y.sum()
        negatives = len(rows) - positives
        weight_0, weight_1 = self.class_weights
        border, total = weight_0 * negatives, weight_0 * negatives + weight_1 * positives
        draws = random.uniform(steps, size) * total
        ranks = torch.where(draws < border, draws / weight_0, negatives + (draws - border) / weight_1)
        return by_class[ranks.long().clamp(max=len(rows) - 1)], torch.ones_like(draws) * (total / (len(rows) * size))

    def _gradient(self, rows: TableRows, batches: Batches) -> Callable[[Tensor, int], Tensor]:
        """As a function of the weights and the step."""
        if self._device is None:
            return batched(kernels.gradient, *self.encoding.tables(rows), *batches)
        return partial(self._gradient_by_torch, rows, batches)

    def _gradient_by_torch(self, rows: TableRows, batches: Batches, weights: Tensor, step: int) -> Tensor:
        parts = (batches.positions, batches.targets, batches.shares)
        positions, targets, shares = (part[step % len(part)].to(self._device) for part in parts)
        inputs = self.encoding.inputs(rows.keep(self._device, lambda: rows.table.to(self._device))[positions])
        keep = batches.keep[:, step : step + len(positions)].T.to(self._device)
        return network.gradient(weights.to(self._device), inputs, keep, targets, shares).cpu()

    def _weights_of(self, rows: TableRows) -> Tensor:
        return torch.where(rows.y > 0, self.class_weights[1], self.class_weights[0])

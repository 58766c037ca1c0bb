"""The contracts of a model, and of one call that trains it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from fedbench.outcomes.base import Outcome
from fedbench.utils.randomness import Random

Rows = Any
"""A silo's patients, in the form that its learner reads: table rows, or MRI cases."""

Adjust = Callable[[Tensor, Tensor], Tensor]
"""Takes the current weights and their gradient, and returns the gradient to step along."""

Loss = Callable[[Tensor, "Batch"], Tensor]
"""Takes the current weights and a batch, and returns the number to minimize."""

Predictor = Callable[[Rows], Tensor]
"""Takes unlabelled rows, and returns their outputs: logits, for a binary outcome."""


class Batch(Protocol):
    """The patients of one step. Weights that are being trained run in training mode, and others in evaluation mode."""

    x: Any
    """A tensor, unless a user's dataset gives several or texts."""
    y: Tensor
    positions: Tensor
    """The positions of these patients among the rows that are trained on."""

    def outputs(self, weights: Tensor) -> Tensor: ...

    def activations(self, weights: Tensor, layer: str | None = None) -> tuple[Tensor, Tensor]:
        """The outputs, and what the layer of this name returned. By default, what the output layer read."""

    def loss(self, outputs: Tensor) -> Tensor:
        """Return the benchmark's loss, averaged over this batch."""


@dataclass(frozen=True)
class Teacher:
    """A term of the loss: `weight` times the cross-entropy between `logits` and the model, `restricted_to` `columns`.

    Needs "embedding" and a binary outcome.
    """

    logits: Tensor
    """A logit for each row that is trained on."""
    weight: Tensor
    columns: tuple[str, ...]


@dataclass(frozen=True)
class Noise:
    """One silo's DP-SGD: sample each patient at `sample_rate`, clip, and add `multiplier * clip` of Gaussian noise."""

    sample_rate: float
    clip: float
    multiplier: float


@dataclass(frozen=True)
class Training:
    """One call of `Silo.train`, as the model gets it."""

    steps: int
    batch_size: int | None
    rate: float
    round: int
    """How often this silo was asked before, plus `skipped`. It is at least `rounds` during personalization."""
    rounds: int
    random: Random
    memory: dict[str, Tensor]
    """The model's own notes at this silo, such as momentum. They last across rounds."""
    adjust: Adjust | None = None
    noise: Noise | None = None
    teacher: Teacher | None = None
    skipped: int = 0
    """The rounds so far in which this silo was not sampled."""
    loss: Loss | None = None
    optimizer: str | None = None
    weight_decay: float = 0.0


class Model(Protocol):
    """The architecture that one federation agreed on. It holds no weights: those are one flat tensor."""

    @property
    def outcome(self) -> Outcome: ...

    @property
    def head(self) -> Tensor:
        """A mask of the weights in the output layer. For a linear model, that is each output's intercept."""

    def initial_weights(self, random: Random) -> Tensor: ...

    def train(self, weights: Tensor, rows: Rows, training: Training) -> Tensor: ...

    def loss(self, weights: Tensor, rows: Rows) -> Tensor: ...

    def predict(self, weights: Tensor, rows: Rows) -> Tensor: ...


class ConvexModel(Model, Protocol):
    """The model of a learner that offers "convex"."""

    def derivatives(self, weights: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]: ...

    def solve(self, rows: Rows, mean: Tensor | None, precision: Tensor | None) -> Tensor: ...

    def inputs(self, rows: Rows) -> Tensor:
        """The (columns, rows) values that the model reads. Where it standardizes, an unknown number is 0."""

    def with_terms(self, count: int, terms: Callable[[Rows], Tensor]) -> ConvexModel:
        """Return a model of this kind on (count, rows) `terms`, with no penalty. Its weights are plain coefficients."""


class EmbeddingModel(Model, Protocol):
    """The model of a learner that offers "embedding". Its `train` heeds a `Teacher`."""

    logit_offset: Tensor
    """What class weights add to the network's logits. Predictions have it taken off."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns that it reads."""

    def restricted_to(self, columns: tuple[str, ...]) -> EmbeddingModel:
        """The model for the same weights, with all other columns held at their training means."""

    def embed(self, weights: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """The (rows, units) last hidden layer, and the predictions that follow from it."""

    def with_head_refitted(self, weights: Tensor, rows: Rows, penalty: float) -> Tensor:
        """The weights, with the output layer that fits these rows best under penalty/2 · ‖its weights‖²."""


class NetworkModel(Model, Protocol):
    """The model of a learner that offers "network". Its `train` heeds a `loss` and an `optimizer`."""

    def part(self, name: str) -> Tensor: ...

    def batches(self, rows: Rows, labelled: bool = True) -> Iterator[Batch]:
        """Yield all these rows in order, to be evaluated. Without labels, a batch's `y` is empty."""

    def with_statistics_of(self, weights: Tensor, rows: Rows) -> Tensor:
        """The weights, with batch norm's running statistics taken from these unlabelled rows."""


class TreeModel(Model, Protocol):
    """The model of a learner that offers "trees". Its weights are a stack of trees, and it takes no gradient steps."""

    def empty_tree(self, depth: int) -> Tensor:
        """A tree with no split yet."""

    def slopes(self, outputs: Tensor, rows: Rows) -> Tensor:
        """The loss's first and second derivatives by each of the patients' outputs."""

    def histograms(self, tree: Tensor, level: int, slopes: Tensor, rows: Rows) -> Tensor:
        """The slopes' sums in each node of this level, column and bin, divided by the number of rows."""

    def grown(self, tree: Tensor, level: int, sums: Tensor, penalty: float, shrinkage: float) -> Tensor:
        """The tree with this level's best splits, by the `histograms` of all patients, as sums."""

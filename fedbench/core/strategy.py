"""A strategy, what it sees at a silo and at the server, and the learner that makes its model."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from fedbench.core.budget import Budget
from fedbench.core.models import Adjust, Loss, Model, Predictor, Rows, Teacher
from fedbench.outcomes.base import Outcome
from fedbench.utils import keys
from fedbench.utils.errors import FedbenchError
from fedbench.utils.passed import RemembersPassed
from fedbench.utils.randomness import Random


class Silo(Protocol):
    """What a strategy sees at one hospital."""

    name: str
    size: int
    """The number of training patients."""
    steps: int
    """The gradient steps in one call of `train`."""
    budget: Budget
    """The benchmark's rounds, steps and learning rate."""
    model: Model
    """The model. A linear one also has `inputs(rows)` and `with_terms(count, terms)`, and a network `batches(rows)`."""
    offers: frozenset[str]
    """The learner's `offers`, for a method that uses more than it `needs` where it can."""
    state: dict[str, Tensor]
    """The method's own tensors. They last across rounds, and never leave the hospital."""
    random: Random
    """Random draws, keyed by seed, repeat, silo and round."""

    @property
    def rows(self) -> Rows:
        """The training rows. In a table, `rows.x` is (size, columns), and `rows.y` has the outcome's targets."""

    @property
    def initial_weights(self) -> Tensor:
        """The server's initial weights, which need not be sent."""

    def part(self, *names: str) -> Tensor:
        """A mask of the weights: "head", "norms", "buffers", or a network's "intercepts" or layers, as "encoder.*"."""

    def train(
        self,
        weights: Tensor,
        adjust: Adjust | None = None,
        *,
        loss: Loss | None = None,
        optimizer: str | None = None,
        name: str = "",
        rows: Rows | None = None,
    ) -> Tensor:
        """One round of local gradient steps from `weights`. Each `name` has an optimizer's state of its own.

        `loss` and `optimizer` need "network". With a `loss`, the weights may be several networks', end to end.
        With `rows`, from `silo.rows.take(positions)`, as many steps are taken on those alone.
        """

    def loss(self, weights: Tensor) -> Tensor:
        """The loss per training patient. `fed.mean` of the silos' losses is the pooled objective."""

    def derivatives(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`loss`, its gradient and its Hessian. Needs "convex"."""

    def solve(self, mean: Tensor | None = None, precision: Tensor | None = None) -> Tensor:
        """The exact fit to this silo alone, under the usual penalty or a Gaussian prior. Needs "convex"."""

    def alone(self) -> Alone:
        """A new model of this silo's own, apart from the federation's."""


class Alone(Protocol):
    """A silo as a federation of one: the model has all its columns, and the draws are those of the `local` arm."""

    model: Model
    initial_weights: Tensor
    survey: Tensor | None
    """The description of its rows from which `model` was built."""

    def train(self, weights: Tensor, rows: Rows | None = None, teacher: Teacher | None = None) -> Tensor:
        """One round at the budget's rate, on all training rows or on some, from `silo.rows.take(positions)`."""


class Federation(Protocol):
    """What a strategy sees at the server. It holds no rows."""

    budget: Budget
    """The benchmark's rounds, steps and learning rate."""
    random: Random
    """Random draws, as in `random.about("purpose").normal(3)`. There are also `uniform` and `permutation`."""
    patients: int
    """The training patients of all members."""

    @property
    def sizes(self) -> Mapping[str, int]:
        """Each member's training patients, sorted by name. It lists only those that take part in this round."""

    @property
    def rounds(self) -> int:
        """The number of rounds that the budget allows."""

    @property
    def initial_weights(self) -> Tensor:
        """The weights from which training starts, as one flat tensor."""

    @property
    def model(self) -> Model:
        """The model that the silos train."""

    def part(self, *names: str) -> Tensor:
        """A mask of weights, as `Silo.part` gives. Leave "buffers" at their mean, or variances may fall below 0."""

    def ask(self, step: Callable[..., Any], *tensors: Tensor, silos: Sequence[str] | None = None) -> Mapping[str, Any]:
        """Run `step(silo, *tensors)`, a method of the strategy, at this round's members or at `silos`.

        Each silo answers with a tensor or a tuple of tensors. This is the only communication.
        """

    def shuffled(self, *purpose: str | int, shared: bool = False) -> list[str]:
        """Return this round's members in a random order. One that is `shared` by all repeats lets those be batched."""

    def mean(self, replies: Mapping[str, Any]) -> Any:
        """The replies' mean, weighted by training patients. Tuples are averaged part by part."""


@dataclass(frozen=True)
class Strategy(RemembersPassed):
    """A federated method. Subclass it as a frozen dataclass; its fields are the settings that `--set` changes.

    A field that is passed to the constructor is not tuned, even at its default value.
    """

    name: ClassVar[str]
    """Lower case with hyphens. By default, it is made from the class's name."""
    needs: ClassVar[frozenset[str]] = frozenset()
    """What the learner must offer, such as "convex" or "tabular"."""
    candidates: ClassVar[Sequence[Mapping[str, Any]]] = ()
    """Settings to choose among, in each repeat, on held-out training rows."""
    preconditioned: ClassVar[bool] = True
    """Whether gradient steps get well-scaled coordinates, at the cost of one set-up exchange."""
    standardized: ClassVar[bool] = False
    """Whether, without preconditioning, a linear model's weights may still be those of standardized columns.

    Otherwise they are the coefficients of `rows.x`, and a column far from 0, such as a date, costs precision.
    """

    calculator: ClassVar[str] = ""
    """The source of a published formula that it applies or starts from. Its row is then shown without a rank."""

    single_replies: ClassVar[bool] = False
    """Whether the server reads some silo's own reply. The masked channel then refuses it before anything runs."""
    common_columns: ClassVar[bool] = False
    """Whether a network on tables sees only the columns that all members have, and not all that any has."""

    def __init_subclass__(cls) -> None:
        # A subclass may read `rows.x`, so it must ask for itself.
        cls.standardized = vars(cls).get("standardized", False)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|_", "-", cls.__name__).lower()

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        """Runs at the server, and yields the global model after each round. The last one is the result."""
        raise FedbenchError(f"{type(self).__name__} needs a method `federate(self, fed)` that yields weights.")

    def personalize(self, silo: Silo, weights: Tensor) -> Tensor | Predictor:
        """Runs at each member after federation, and sends nothing. A free-rider gets the global model."""
        return weights

    def predict(self, model: Model, weights: Tensor, rows: Rows) -> Tensor:
        """Outputs for unlabelled rows. Override it if `federate` yields more than one vector of weights."""
        return model.predict(weights, rows)

    def features(self, patient: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Override it to bring your own columns, as a function of one patient's raw values."""
        raise NotImplementedError


@dataclass(frozen=True)
class GradientStrategy(Strategy):
    """A strategy that learns through `Silo.train`. It gets a tuned learning rate, and differential privacy."""

    candidates: ClassVar[Sequence[Mapping[str, Any]]] = tuple({"pace": pace} for pace in (1, 0.5, 2, 0.25, 4, 0.1))

    pace: float = 1.0
    """Multiplies the budget's learning rate."""
    epsilon: float | None = None
    """If set, all that a silo sends is (epsilon, delta)-private for each of its patients."""
    delta: float = 1e-5
    clip: float = 1.0
    """The largest norm of one patient's gradient, when `epsilon` is set."""

    def __post_init__(self) -> None:
        if not (self.pace > 0 and self.clip > 0 and 0 < self.delta < 1 and (self.epsilon is None or self.epsilon > 0)):
            raise FedbenchError("pace, clip and epsilon must be above 0, and delta between 0 and 1.")


keys.freeze(GradientStrategy, "GradientStrategy", "pace", "epsilon", "delta", "clip")


class Learner:
    """A family of models, and how one silo trains them. A subclass overrides `model`, and what else differs."""

    offers: frozenset[str] = frozenset()
    """What its models can do, in the words of `Strategy.needs`. `core.models` has a protocol for each."""
    may_diverge = False
    """Whether each reply is checked for NaN and infinity."""
    interleaves = False
    """Whether its trainings gain from waiting for each other, as `utils.interleaving` lets them."""
    device: str | None = None
    """Where its models compute, if the user chose that."""

    @property
    def home(self) -> torch.device | None:
        """The device on which a federation keeps its tensors. None leaves them where they are."""
        return None

    @property
    def size(self) -> int:
        """The number of weights, where that is known before a survey and may be too much for memory. Otherwise 0."""
        return 0

    @property
    def scored_by(self) -> Outcome | None:
        """The outcome that scores its outputs, if that is not the benchmark's own."""
        return None

    def repeats_at_once(self, sizes: Collection[int]) -> int:
        """Return the most repeats that may be batched, at silos of these sizes."""
        return sys.maxsize

    def needs_survey(self, strategy: Strategy) -> int:
        """Return how many times the silos must describe their data before `strategy` can start."""
        return 0

    def survey(self, rows: Rows, *earlier: Tensor) -> Tensor:
        """Return one silo's description of its training rows, to be summed over silos. It may use `earlier` sums."""
        raise NotImplementedError

    def needed_of(self, survey: Tensor, strategy: Strategy) -> Tensor:
        """Return the summed survey as a saved model keeps it, with zeros for what `model` does not read."""
        return survey

    def coarsened(self, survey: Tensor, patients: int, least: int, alone: bool) -> Tensor:
        """Return the survey for a model that is to be saved: with no count below `least`, or `alone` no exact one."""
        return survey

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> Model:
        """Return the model of a federation with this summed survey and this many training patients."""
        raise NotImplementedError


def as_learner(given: Any) -> Learner:
    """Return a user's learner with the defaults of `Learner`, which it need not inherit from."""
    if isinstance(given, Learner):
        return given
    learner = Learner()
    stated = ("offers", "needs_survey", "survey", "model")
    vars(learner).update({name: getattr(given, name) for name in stated if hasattr(given, name)})
    learner.offers = frozenset(learner.offers)
    return learner


def privacy_of(strategy: Strategy) -> GradientStrategy | None:
    """Return the strategy itself, if it asks for differential privacy."""
    return strategy if isinstance(strategy, GradientStrategy) and strategy.epsilon is not None else None

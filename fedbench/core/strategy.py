"""A strategy, what it sees at a silo and at the server, and the learner that makes its model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import Tensor

from fedbench.core.budget import Budget
from fedbench.core.models import Adjust, Loss, Model, Predictor, Rows, Teacher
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
    model: Model
    state: dict[str, Tensor]
    """Lasts across rounds, and never leaves the hospital."""
    random: Random
    """Keyed by seed, repeat, silo and round."""

    @property
    def rows(self) -> Rows:
        """The training rows. In a table, `rows.x` is (size, columns), and `rows.y` has the outcome's targets."""

    @property
    def initial_weights(self) -> Tensor:
        """The server's, which need not be sent."""

    def part(self, *names: str) -> Tensor:
        """A mask of the weights: "head", "norms", "buffers", or a network's layers by name, as in "encoder.*"."""

    def train(
        self,
        weights: Tensor,
        adjust: Adjust | None = None,
        *,
        loss: Loss | None = None,
        optimizer: str | None = None,
        name: str = "",
    ) -> Tensor:
        """One round of local gradient steps from `weights`. Each `name` has an optimizer's state of its own.

        `loss` and `optimizer` need "network". With a `loss`, the weights may be several networks', end to end.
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
    random: Random
    patients: int
    """The training patients of all members."""

    @property
    def sizes(self) -> Mapping[str, int]:
        """Each member's training patients, sorted by name. It lists only those that take part in this round."""

    @property
    def rounds(self) -> int: ...

    @property
    def initial_weights(self) -> Tensor: ...

    @property
    def model(self) -> Model: ...

    def part(self, *names: str) -> Tensor:
        """As `Silo.part`. A server's optimizer must leave "buffers" at their mean, or a variance may fall below 0."""

    def ask(self, step: Callable[..., Any], *tensors: Tensor, silos: Sequence[str] | None = None) -> Mapping[str, Any]:
        """Run `step(silo, *tensors)`, a method of the strategy, at this round's members or at `silos`.

        Each silo answers with a tensor or a tuple of tensors. This is the only communication.
        """

    def shuffled(self, *purpose: str | int, shared: bool = False) -> list[str]:
        """This round's members in a random order. One that is `shared` by all repeats lets those be batched."""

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


class Learner(Protocol):
    """A family of models, and how one silo trains them."""

    def needs_survey(self, strategy: Strategy) -> int:
        """How many times the silos must describe their data before `strategy` can start."""

    def survey(self, rows: Rows, *earlier: Tensor) -> Tensor:
        """One silo's description of its training rows, which can be summed over silos. It may use `earlier` sums."""

    def model(self, strategy: Strategy, survey: Tensor | None, patients: int) -> Model:
        """The model of a federation with this summed survey and this many training patients."""


def privacy_of(strategy: Strategy) -> GradientStrategy | None:
    """The strategy itself, if it asks for differential privacy."""
    return strategy if isinstance(strategy, GradientStrategy) and strategy.epsilon is not None else None

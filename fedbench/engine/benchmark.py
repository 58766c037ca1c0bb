"""What every benchmark offers to `run`, `verify` and the leaderboards."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from fedbench.channels import MASKED, PLAIN
from fedbench.core import Budget, privacy_of
from fedbench.engine.methods import Method
from fedbench.engine.models import ModelChoice
from fedbench.engine.options import FREE_RIDERS, Options
from fedbench.engine.scores import Scores
from fedbench.engine.sources import Source
from fedbench.engine.trials import Cost
from fedbench.errors import FedbenchError
from fedbench.metrics.intervals import Interval, Uncertainty
from fedbench.outcomes.base import Outcome
from fedbench.runtimes.masking import SINGLE_REPLIES

SHORTFALL = "quorum_shortfall"
"""The key in a run's details that names the silos which `Options.quorum` let it go on without."""
ARITHMETIC = "arithmetic"
"""The key in a run's details that says how its machine rounded, where a score depends on that."""
SITE_DIFFERENCES = "site_differences"
"""The key in the details of a board's references for `Benchmark.site_differences`."""
CALCULATOR = "calculator"
"""The key in a run's details for `Strategy.calculator`."""
_MEANINGS = {
    "convex": "That takes a linear model.",
    "network": "That takes a torch network, from --model FILE.py.",
    "trees": "That takes --model trees.",
    "gradients": "Trees take no gradient steps. They are grown by --method boosting.",
    "sgd": "It reads a gradient off each update, which Adam and momentum distort. Take --model linear, or a torch "
    "network with --set optimizer=sgd and a rate that suits SGD.",
    "embedding": "That takes the model mlp, and for any method but lf2l a binary outcome.",
    "privacy": "Its encoding or its training would tell of the patients beyond what epsilon covers.",
    "open features": "Its model's columns are fixed.",
    "tabular": "That takes a table.",
}


@dataclass(frozen=True)
class Scored:
    scores: Scores
    cost: Cost = field(default_factory=Cost)
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further facts for the manifest, such as how often tuning chose each candidate."""
    curves: pd.DataFrame | None = None


@dataclass(frozen=True, kw_only=True)
class Benchmark(ABC):
    """A versioned protocol. Any change that moves a score needs a new `version`."""

    name: str
    version: int
    title: str
    outcome: Outcome
    budget: Budget
    offers: frozenset[str]
    """What strategies may need of its learner, such as "convex" and "tabular"."""
    metrics: tuple[str, ...]
    """The first ranks the board."""
    uncertainty: Uncertainty
    repeats: int
    seed: int = 1234
    synthetic: bool = False
    verified_repeats: int | None = None
    """The fewest repeats that `verify` reruns by default, however long they take. None is all of them."""
    comparable_since: int | None = None
    """The earliest version with this one's data, splits and metrics, whose entries may share a board with its own."""
    published: Mapping[str, Mapping[str, Interval]] = field(default_factory=dict)
    """Rows for the board that a paper printed and nobody reran: each one's figures, by metric."""
    model: ModelChoice | None = None
    """In the place of its own."""
    device: str | None = None
    """None leaves the choice to the learner."""
    by_patients: bool = False
    """Whether a board's means weight each silo by its patients."""
    free_riders: int = FREE_RIDERS
    """The most silos that a run leaves out in turn, unless it asks for more."""
    unranked_because: str = ""

    @property
    def undefined_when(self) -> dict[str, str]:
        return {name: self.outcome.metric(name).undefined_when for name in self.metrics}

    def is_comparable_with(self, version: int) -> bool:
        return (self.comparable_since or self.version) <= version <= self.version

    def unsuited(self, method: Method) -> str | None:
        """Why this method cannot run here, if it cannot."""
        if self.budget.channel == MASKED and method.strategy.single_replies:
            return f"{method.name} {SINGLE_REPLIES}. Take a method that needs only sums, such as fedavg or glore."
        needs = set(method.strategy.needs) | ({"open features"} if method.brings_features else set())
        needs |= {"privacy"} if privacy_of(method.strategy) else set()
        needs |= {"gradients"} if "trees" in self.offers - needs else set()
        needs |= {"network"} if self.budget.optimizer else set()
        if "convex" in self.offers or self.budget.optimizer == "sgd":
            needs -= {"sgd"}
        if "hidden layer" in self.offers and getattr(method.strategy, "takes_any_hidden_layer", False):
            needs -= {"embedding"}
        if lacking := sorted(needs - self.offers - {self.outcome.name}):
            reasons = " ".join(_MEANINGS.get(need, f"Its outcome is {self.outcome.name!r}.") for need in lacking)
            wanted = " and ".join(map(repr, lacking))
            return f"{method.name} needs {wanted}, which {self.name} does not offer. {reasons}"
        return None

    @property
    def sources(self) -> dict[str, Source]:
        """The user's files that define it, by their keys in a manifest's hashes."""
        return {"model": self.model.source} if self.model and self.model.source else {}

    def with_model(self, model: ModelChoice) -> Self:
        """The same data and splits under another model, with that model's budget. This executes nothing."""
        raise FedbenchError(
            f"{self.name} keeps its own model. `fedbench train --network` has the others that it takes."
        )

    def on_device(self, device: str) -> Self:
        raise FedbenchError(f"{self.name} takes the first GPU that CUDA_VISIBLE_DEVICES shows. Leave out --device.")

    @property
    def details(self) -> dict[str, Any]:
        """For the manifest of any run of it on this machine."""
        return {}

    def site_differences(self) -> dict[str, float] | None:
        """How far the silos' patients differ, where that can be said."""
        return None

    def for_references(self) -> Self:
        """They send nothing between hospitals, so neither sampling nor a channel applies to them."""
        whole = replace(self.budget, participation=1.0, channel=PLAIN)
        return self if whole == self.budget else replace(self, budget=whole)

    def marked_synthetic(self) -> Self:
        """For generated data under a benchmark that is meant for real data, as with a user's own exports."""
        return self if self.synthetic else replace(self, synthetic=True, title=f"{self.title} (synthetic)")

    def with_metrics(self, names: Sequence[str]) -> Self:
        return replace(self, metrics=tuple(names))

    def test_size(self, patients: int) -> int | None:
        """How many of a silo's patients are scored in one repeat, if a rule says."""
        return None

    def labelled(self) -> Self:
        """This benchmark, marked synthetic if its data turns out to be."""
        return self

    def write_predictions(self, method: Method | None, options: Options, folder: Path) -> None:  # noqa: B027
        """Fill `folder` with what `rescore` takes, after a method or the references have run. Tables need none."""

    def rescore(self, predictions: Path, method: str, options: Options) -> Scores:
        """Score the `predictions` folder of a run, on a benchmark that is too costly to rerun."""
        raise FedbenchError(f"{self.name} takes methods, not predictions.")

    @abstractmethod
    def patients(self) -> Mapping[str, int]:
        """The size of each scored silo."""

    @abstractmethod
    def fingerprint(self, options: Options) -> Mapping[str, str]:
        """The sha256 of the `data`, and of the `splits` in these repeats."""

    @abstractmethod
    def run_method(self, method: Method, options: Options) -> Scored:
        """Score a method in the `federated` arm, and in the `free-riding` arm where there is one."""

    @abstractmethod
    def run_references(self, method: Method | None, options: Options) -> Scores:
        """Score local and centralized training and any fixed baselines, on `method`'s columns if it brings its own."""

"""A benchmark: its data, design, model and references. It is the same value at the server, the site and the board."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, final

import numpy as np

from fedbench.channels import MASKED, PLAIN
from fedbench.core import Budget, Learner, as_learner, privacy_of
from fedbench.data.base import DataSource
from fedbench.data.encoded import EncodedDatasets
from fedbench.data.indicators import Indicators
from fedbench.data.tables import Tables, TableSchema
from fedbench.datasets.tabular import TabularDataset
from fedbench.designs.base import Design, Split
from fedbench.encoders.base import PretrainedEncoder
from fedbench.engine.experiment import Experiment
from fedbench.engine.methods import Method
from fedbench.engine.options import FREE_RIDERS, Options
from fedbench.engine.scores import Series
from fedbench.metrics.intervals import Interval, Uncertainty
from fedbench.models.choice import LEARNER, OWN, ModelChoice
from fedbench.models.lora import LORA
from fedbench.models.network import NETWORK
from fedbench.models.spec import ModelSpec, Problem
from fedbench.outcomes.base import Outcome
from fedbench.runtimes.masking import SINGLE_REPLIES
from fedbench.user_code.own_classes import source_of
from fedbench.user_code.sources import Source
from fedbench.utils import limits
from fedbench.utils.errors import FedbenchError

_MEANINGS = {
    "convex": "That takes a linear model.",
    "network": "That takes --model mlp, or a torch network from --model FILE.py.",
    "trees": "That takes --model trees.",
    "gradients": "Trees take no gradient steps. They are grown by --method boosting.",
    "sgd": "It reads a gradient off each update, which Adam, momentum and a schedule distort. Take --model linear, "
    "or a network with --set optimizer=sgd and a constant rate that suits SGD.",
    "embedding": "That takes --model mlp.",
    "privacy": "Its encoding or its training would tell of the patients beyond what epsilon covers.",
    "open features": "Its model's columns are fixed.",
    "tabular": "That takes a table.",
    "classification": "That takes a binary outcome, classes or masks.",
    "adapters": "That takes --model lora on a benchmark with an encoder, or a network with peft's LoRA in it.",
}


class Reference(Protocol):
    """Something that methods are compared with, such as each silo training alone."""

    @property
    def key(self) -> str | None:
        """What tells it from any other, so that its scores can be kept. None if nothing does."""

    def evaluate(
        self, benchmark: "Benchmark", method: Method | None, options: Options, earlier: Mapping[Series, np.ndarray]
    ) -> Mapping[Series, np.ndarray]:
        """Return (repeats, silos, metrics) scores. `method` is given if it brings its own columns."""


@final
@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """A versioned protocol. A change to its data, splits, metrics or budget needs a new `version`."""

    name: str
    version: int
    title: str
    outcome: Outcome
    metrics: tuple[str, ...]
    """The first ranks the board."""
    data: DataSource
    design: Design
    model: ModelSpec
    references: tuple[Reference, ...]
    repeats: int
    seed: int = 1234
    synthetic: bool = False
    chunk: int = 100
    """The most repeats that are batched together."""
    verified_repeats: int | None = None
    """The fewest repeats that `verify` reruns by default, however long they take. None is all of them."""
    comparable_since: int | None = None
    """The earliest version with this one's data, splits and metrics, whose entries may share a board with its own."""
    published: Mapping[str, Mapping[str, Interval]] = field(default_factory=dict)
    """Rows for the board that a paper printed and nobody reran: each one's figures, by metric."""
    by_patients: bool = False
    """Whether a board's means weight each silo by its patients."""
    free_riders: int = FREE_RIDERS
    """The most silos that a run leaves out in turn, unless it asks for more."""
    unranked_because: str = ""
    definition: Any = None
    """What a user's own benchmark is rebuilt from: a recipe, or the `Source` of its file. A built-in one has none."""
    resumable: bool = True
    """Whether its name, version, definition and data say all about it, so that kept work can be found by them."""
    chosen_model: ModelChoice | None = None
    """What the user asked for, if `model` is not the benchmark's own."""
    chosen_budget: Budget | None = None
    device: str | None = None

    @property
    def budget(self) -> Budget:
        return self.chosen_budget or self.model.budget

    @property
    def silos(self) -> tuple[str, ...]:
        return self.data.silos

    @property
    def uncertainty(self) -> Uncertainty:
        return self.design.uncertainty

    @property
    def offers(self) -> frozenset[str]:
        return self.model.offers

    @property
    def encoder(self) -> PretrainedEncoder | None:
        return self.data.encoder if isinstance(self.data, EncodedDatasets) else None

    @property
    def tables(self) -> Tables:
        if not isinstance(self.data, Tables):
            raise FedbenchError(f"This takes a benchmark of tables, and {self.name} is not one.")
        return self.data

    @property
    def dataset(self) -> TabularDataset:
        return self.tables.dataset

    @property
    def undefined_when(self) -> dict[str, str]:
        return {name: self.outcome.metric(name).undefined_when for name in self.metrics}

    @property
    def sources(self) -> dict[str, Source]:
        """The user's files that define it, by their keys in a manifest's hashes."""
        found = {"model": self.chosen_model and self.chosen_model.source, "benchmark": self.definition}
        if not isinstance(self.definition, Source):
            found |= {"outcome": source_of(self.outcome), "design": source_of(self.design)}
        return {key: source for key, source in found.items() if isinstance(source, Source)}

    def patients(self) -> Mapping[str, int]:
        """Return the size of each scored silo."""
        return self.data.sizes()

    def split(self, silo: str, seed: int, repeats: np.ndarray) -> Split:
        return self.design.split(silo, self.data.index(silo, self.outcome), seed, repeats)

    def is_comparable_with(self, version: int) -> bool:
        return (self.comparable_since or self.version) <= version <= self.version

    def unsuited(self, method: Method) -> str | None:
        """Return why this method cannot run here, if it cannot."""
        # A user's own learner states what it offers, and their own network may hold adapters.
        asked = self.model.kind == LEARNER or (self.model.kind == NETWORK and "adapters" in method.strategy.needs)
        offers = self.offers | set(self.learner_for().offers if asked else ())
        if self.budget.channel == MASKED and method.strategy.single_replies:
            return f"{method.name} {SINGLE_REPLIES}. Take a method that needs only sums, such as fedavg or glore."
        needs = set(method.strategy.needs) | ({"open features"} if method.brings_features else set())
        needs |= {"privacy"} if privacy_of(method.strategy) else set()
        needs |= {"gradients"} if "trees" in offers - needs else set()
        needs |= {"network"} if self.budget.optimizer or self.budget.weight_decay or self.budget.is_scheduled else set()
        if "convex" in offers or (self.budget.optimizer == "sgd" and not self.budget.is_scheduled):
            needs -= {"sgd"}
        if self.outcome.name in ("binary", "classes", "segmentation"):
            needs -= {"classification"}
        if lacking := sorted(needs - offers - {self.outcome.name}):
            reasons = " ".join(_MEANINGS.get(need, f"Its outcome is {self.outcome.name!r}.") for need in lacking)
            wanted = " and ".join(map(repr, lacking))
            return f"{method.name} needs {wanted}, which {self.name} does not offer. {reasons}"
        return None

    def with_model(self, choice: ModelChoice) -> "Benchmark":
        """Return the same data and splits under another model, with that model's budget. This executes nothing."""
        if self.encoder and choice.encoder == self.encoder.declared:
            choice = replace(choice, encoder=None)
        if choice.key == OWN or (self.chosen_model is None and choice.key == self.model.kind != LORA):
            return self
        data = choice.data_for(self.data)
        model = choice.spec_for(self.data.kind, self.outcome, self.model)
        model = replace(model, offers=model.offers | self.offers & {"open features"})
        verified = min(self.verified_repeats or 3, 3)
        return replace(self, data=data, model=model, chosen_model=choice, chosen_budget=None, verified_repeats=verified)

    def with_budget(self, budget: Budget | None = None, /, **changes: Any) -> "Benchmark":
        budget = replace(budget or self.budget, **changes)
        return self if budget == self.budget else replace(self, chosen_budget=budget)

    def with_dataset(self, dataset: TabularDataset) -> "Benchmark":
        return replace(self, data=replace(self.tables, load=lambda: dataset))

    def on_device(self, device: str) -> "Benchmark":
        if isinstance(self.data, EncodedDatasets):
            return replace(self, data=replace(self.data, device=device), device=device)
        if device.partition(":")[0] in self.model.devices:
            return replace(self, device=device)
        if self.data.kind == "scans":
            raise FedbenchError(f"{self.name} takes the first GPU that CUDA_VISIBLE_DEVICES shows. Leave out --device.")
        if device != "cpu":
            raise FedbenchError(
                f"This model cannot run on {device}. Take --device cpu, or a network from --model FILE.py."
            )
        return self

    def for_references(self) -> "Benchmark":
        """Return this benchmark with full participation, the plain channel and no stress, for the references."""
        return self.with_budget(participation=1.0, channel=PLAIN, stress=None)

    def marked_synthetic(self) -> "Benchmark":
        return self if self.synthetic else replace(self, synthetic=True, title=f"{self.title} (synthetic)")

    def with_synthetic_flag(self) -> "Benchmark":
        """Return this benchmark, marked synthetic if its data turns out to be, as a user's own exports may."""
        return self.marked_synthetic() if self.data.synthetic else self

    def schema_for(self, method: Method | None = None) -> Any:
        own = method.strategy.features if method and method.brings_features else None
        schema = self.data.schema(self.model.encoder, own)
        if isinstance(schema, TableSchema):
            limits.check_model_columns(len(Indicators(schema.columns).names), self.outcome.outputs)
        return schema

    def learner_for(self, method: Method | None = None) -> Learner:
        """Return the learner, for `method`'s columns if it brings its own. This reads no rows."""
        return self._built(method) if method and method.brings_features else self._own_learner

    def experiment(self, seed: int, method: Method | None = None) -> Experiment:
        """Return the data as the learner gets it."""
        learner = self.learner_for(method)
        silos = self.data.open(self.schema_for(method), self.outcome)
        most = learner.repeats_at_once([own.index.size for own in silos.values()])
        chunk = min(most, self.chunk) if self.data.batched else None
        return Experiment(silos, learner, self.design, self.budget, seed, learner.scored_by or self.outcome, chunk)

    @cached_property
    def _own_learner(self) -> Learner:
        return self._built(None)

    def _built(self, method: Method | None) -> Learner:
        return as_learner(self.model.learner(Problem(self.schema_for(method), self.outcome, self.budget, self.device)))

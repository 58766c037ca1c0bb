"""Any torch datasets and network as a `Benchmark`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch

from fedbench import keys
from fedbench.core import Budget
from fedbench.datasets.fetch import cache_folder
from fedbench.engine import arms
from fedbench.engine.benchmark import ARITHMETIC, Benchmark, Scored
from fedbench.engine.methods import Method
from fedbench.engine.models import NETWORK, ModelChoice
from fedbench.engine.options import Options
from fedbench.engine.samples.arithmetic import arithmetic_of
from fedbench.engine.samples.class_numbers import require_one_numbering
from fedbench.engine.samples.data import TEST, TRAIN, SampleData
from fedbench.engine.samples.design import BySeed, draws_of
from fedbench.engine.samples.holding import SampleHolding, held_out
from fedbench.engine.samples.in_process import SampleEngine
from fedbench.engine.samples.outcome import DatasetOutcome, fault_in
from fedbench.engine.scores import CENTRALIZED, LOCAL, Scores
from fedbench.engine.sources import Source
from fedbench.engine.tables.chunks import PROGRESS_VERSION
from fedbench.engine.tables.design import Task
from fedbench.engine.tables.method_run import run_method
from fedbench.engine.trials import Conditions, Trial
from fedbench.errors import FedbenchError, listed
from fedbench.learners.networks.architecture import Architecture
from fedbench.learners.networks.network import Network, NetworkError
from fedbench.learners.networks.on_samples import SampleNetwork
from fedbench.outcomes.masks import Masks
from fedbench.progress import log
from fedbench.runtimes.store import Progress
from fedbench.strategies.fedavg import FedAvg

REPEATS, SEEDS = 300, 3


@dataclass(frozen=True)
class Form:
    """What a machine without the data must know of it."""

    shape: tuple[int, ...]
    """Of one input."""
    floats: bool
    outputs: int
    """The classes, the labels, or 1."""
    event_first: bool = False
    """Whether survival targets are (event, time)."""
    class_numbers: dict[str, int] = dataclasses.field(default_factory=dict)
    """By the classes' names, as far as the first silo's datasets state them."""

    @property
    def example(self) -> torch.Tensor:
        return torch.zeros(2, *self.shape, dtype=torch.float32 if self.floats else torch.int64)


@dataclass(frozen=True, kw_only=True)
class SampleBenchmark(Benchmark):
    data: SampleData
    form: Form
    architecture: Architecture
    outcome: DatasetOutcome
    seeds: int = SEEDS
    offers: frozenset[str] = frozenset({NETWORK})
    repeats: int = REPEATS
    verified_repeats: int | None = 1
    source: Source | None = None
    """The user's file that defines it."""
    built_in: bool = False
    own_budget: Budget | None = None
    """The one that it was defined with, whatever a run changes."""

    @property
    def silos(self) -> tuple[str, ...]:
        return self.data.silos

    @property
    def sources(self) -> dict[str, Source]:
        return super().sources | ({"benchmark": self.source} if self.source else {})

    def with_model(self, model: ModelChoice) -> Self:
        if model.kind != NETWORK:
            raise FedbenchError(
                f"The model {model.name} is for tables. {self.name} takes a network, as --model FILE.py."
            )
        return replace(self, model=model)

    def on_device(self, device: str) -> Self:
        return replace(self, device=device)

    @cached_property
    def learner(self) -> SampleNetwork:
        """With the outcome that suits its network."""
        device = self.device or "cpu"
        if self.device is None and torch.cuda.is_available():
            log.info("The network runs on the CPU. --device cuda takes the GPU.")
        architecture = self.model.architecture if self.model else self.architecture
        learner = SampleNetwork(architecture, self.form.example, self.outcome, self.budget.batch_size or 32, device)
        self._require_outputs(network := learner.network)
        suited = replace(learner, outcome=replace(self.outcome, squashing=network.squashing))
        suited._built.append(network)
        return suited

    def holding(self, seed: int, tuning: bool, options: Options) -> SampleHolding:
        outcome = self.learner.outcome
        assert isinstance(outcome, DatasetOutcome)
        metrics = [outcome.criterion] if tuning else self.metrics
        return SampleHolding(
            self.data, outcome, metrics, options.seed, draws_of(seed, self.seeds, options.repeats), tuning
        )

    def patients(self) -> Mapping[str, int]:
        return {silo: self.data.size(silo, TRAIN) + self.data.size(silo, TEST) for silo in self.silos}

    def fingerprint(self, options: Options) -> Mapping[str, str]:
        splits = keys.digest(options.seed, self.seeds, list(options.repeats))
        return {"data": self.checked_digest(self.silos), "splits": splits}

    def checked_digest(self, silos: Sequence[str]) -> str:
        """Reads these silos' data, and refuses targets that the outcome cannot have."""
        numberings = [*self.data.numberings(silos), (f"Silo {self.silos[0]!r}", self.form.class_numbers)]
        named = {name for _, numbers in numberings for name in numbers}
        classes = enumerate(getattr(self.outcome.base, "classes", ()))
        ours = {name: number for number, name in classes if name in named and not name.isdecimal()}
        require_one_numbering([*numberings, ("The outcome", ours)])
        for called, targets in self.data.targets(silos) if (base := self.outcome.base) else ():
            if fault := fault_in(base, self.outcome.in_order(targets)):  # type: ignore[arg-type]
                values = listed([f"{value:g}" for value in targets.double().unique().tolist()], 5)
                raise FedbenchError(
                    f"{called} has a target that is not {fault}, as the outcome {self.outcome.name} needs. A batch "
                    f"holds {values}. Recode them, or give federation another outcome= or your own loss=."
                )
        return self.data.digest(silos)

    def run_method(self, method: Method, options: Options) -> Scored:
        with self._engine(self.budget, method, options) as engine:
            return run_on(engine, self, self.silos, method, options)

    def run_references(self, method: Method | None, options: Options) -> Scores:
        """The pooled model takes as many steps as all silos of a federation do together."""
        candidates, repeats, values = Method(FedAvg()).candidates(self.budget.trials), np.asarray(options.repeats), {}
        pooled = replace(self.budget, steps=self.budget.steps * len(self.silos))
        for series, budget, memberships in (
            (LOCAL, self.budget, map(arms.local, self.silos)),
            (CENTRALIZED, pooled, [arms.centralized(self.silos)]),
        ):
            with self._engine(budget, None, options) as engine:
                parts = [Task(candidates, (arm,)).evaluate(engine, repeats).values for arm in memberships]
            values[series] = np.concatenate(parts, axis=1)
        return Scores(self.silos, self.metrics, values, self.undefined_when)

    @property
    def details(self) -> dict[str, str]:
        return {ARITHMETIC: arithmetic_of(self.learner.device)}

    @contextmanager
    def _engine(self, budget: Budget, method: Method | None, options: Options) -> Iterator[BySeed]:
        def holding(trial: Trial) -> SampleHolding:
            return self.holding(int(trial.repeats[0]), trial.tuning, options)

        weights, data = self.learner.network.size, self.checked_digest(self.silos)
        code = [self.name if self.built_in else self.source and self.source.code_key]
        code += [*([self.model.key] if self.model else []), *([method.code_key] if method else [])]
        with nullcontext(options.progress) if options.progress else Progress() as progress:
            store = None
            if options.resume and all(code):
                key = keys.digest(code, self.version, data, options.seed, self.metrics, self.details)
                store = progress.store(cache_folder() / f"progress-v{PROGRESS_VERSION}" / key[:24])
            conditions = Conditions(self.learner, budget, options.seed)
            inner = SampleEngine(conditions, holding, weights, options, store)
            repeats = np.asarray(options.repeats)
            yield BySeed(
                inner,
                self.seeds,
                repeats,
                self.outcome,
                self.metrics,
                lambda silo: held_out(self.data.size(silo, TRAIN)),
            )

    def _require_outputs(self, network: Network) -> None:
        base, found = self.outcome.base, network.output_shape
        if isinstance(base, Masks):
            channels = {base.outputs, 1} if base.outputs == 2 else {base.outputs}
            sound, wanted = len(found) > 2 and found[1] in channels, f"(2, {base.outputs}, ...)"
        else:
            shapes = [(2, *base.shape), (2, *(base.shape or (1,)))] if base else [(2, *found[1:])]
            sound, wanted = found in shapes, str(shapes[-1])
        if not sound:
            raise NetworkError(f"{network.called} returns shape {found} for 2 patients, and must return {wanted}.")
        if network.squashing and self.outcome.own_loss is None:
            raise NetworkError(
                f"{network.called} must return logits. Leave out its last {network.squashing}, or give its own loss=."
            )


def run_on(
    engine: BySeed, benchmark: SampleBenchmark, silos: Sequence[str], method: Method, options: Options
) -> Scored:
    """All repeats are one chunk, since they share their trainings. The engine spreads those over the workers."""
    whole = dataclasses.replace(options, chunk=None, jobs=1, ray_address=None)
    return run_method(engine, benchmark, silos, method, whole, len(options.repeats))

"""Any scikit-learn estimator as a reference, fitted at each silo alone and on all rows pooled."""

import functools
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from fedbench.data.matrices import filled, model_inputs
from fedbench.data.tables import SiloTable
from fedbench.engine.arms import Member, Target
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.experiment import Draw
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.scores import Series
from fedbench.engine.spill import undefined
from fedbench.learners.seeding import seeded
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.of_datasets import base_of
from fedbench.references import fitting
from fedbench.references.fixed import Values, score_outputs
from fedbench.utils.errors import FedbenchError


@dataclass(frozen=True, eq=False)
class Estimator:
    estimator: Any
    name: str
    key = None

    def evaluate(self, benchmark: Benchmark, method: Method | None, options: Options, earlier: Values) -> Values:
        outcome, experiment = self.outcome_on(benchmark), benchmark.experiment(options.seed)
        on_tables, sizes, pooled = (
            benchmark.data.kind == "tables",
            benchmark.patients(),
            tuple(sorted(experiment.trainers)),
        )
        tables = (
            {} if on_tables else {silo: _as_table(own, benchmark.outcome) for silo, own in experiment.silos.items()}
        )
        experiment = experiment if on_tables else replace(experiment, silos=tables, outcome=outcome)

        @functools.cache
        def inputs(trainers: tuple[str, ...], tested: tuple[str, ...]) -> pd.DataFrame:
            if not on_tables:
                return pd.DataFrame(np.concatenate([tables[silo].values for silo in (*trainers, *tested)]))
            return model_inputs(benchmark.tables, (*trainers, *tested), benchmark.dataset.select(*trainers).all_columns)

        @functools.lru_cache(maxsize=experiment.chunk or 1)
        def fitted(trainers: tuple[str, ...], tested: tuple[str, ...], repeat: int) -> dict[str, np.ndarray]:
            draw = Draw(experiment, np.array([repeat]))
            (training,), start = draw.training(Member(trainers)), sum(map(sizes.__getitem__, trainers))
            starts = start + np.cumsum([0, *map(sizes.__getitem__, tested)])
            tests = [first + draw.split(silo).test[0] for first, silo in zip(starts, tested, strict=False)]
            rows, targets = filled(inputs(trainers, tested), training), experiment.pooled(trainers).targets[training]
            parts = (rows.iloc[training], targets, rows.iloc[np.concatenate(tests)])
            outputs = fitting.outputs_of(self._seeded(repeat), outcome, *parts)
            return dict(zip(tested, np.split(outputs, np.cumsum(list(map(len, tests)))[:-1]), strict=True))

        def outputs(arm: str, draw: Draw, target: Target) -> np.ndarray | None:
            silo = target.hospital
            if arm == "local" and silo not in pooled:
                return None
            silos = ((silo,), (silo,)) if arm == "local" else (pooled, benchmark.silos)
            return np.stack([fitted(*silos, repeat)[silo] for repeat in draw.repeats.tolist()])

        # A dataset's own metrics take its network's outputs, which an estimator does not have.
        own = getattr(benchmark.outcome, "own_metrics", ())
        scored = [name not in own and fitting.can_score(self.estimator, outcome, name) for name in benchmark.metrics]
        names, found = list(compress(benchmark.metrics, scored)), {}
        for arm in ("local", "centralized"):
            values = found[Series(f"{arm} {self.name}", arm)] = undefined(len(options.repeats), len(sizes), len(scored))
            values[..., scored] = score_outputs(functools.partial(outputs, arm), experiment, options.repeats, names)
        return found

    def outcome_on(self, benchmark: Benchmark) -> Outcome:
        """Return the outcome that it is fitted to, or raise if it does not suit the benchmark."""
        outcome = base_of(benchmark.outcome)
        fitting.check_suited(self.estimator, outcome)
        if benchmark.data.kind != "tables" and len(getattr(benchmark.schema_for(), "shape", ())) != 1:
            raise FedbenchError(f"An estimator takes a vector for each patient, which {benchmark.name} does not have.")
        return outcome

    def _seeded(self, repeat: int) -> Any:
        """Return a clone, in which each `random_state` that the user left open is the repeat's number."""
        settings = self.estimator.get_params()
        unset = [key for key, value in settings.items() if key.endswith("random_state") and value is None]
        return clone(self.estimator).set_params(**dict.fromkeys(unset, repeat))


def estimators_of(given: Any) -> list[Estimator]:
    """Return the references for one estimator or a list of them, named after their classes."""
    found: dict[str, Estimator] = {}
    for number, one in enumerate(given if isinstance(given, list | tuple) else [given], 1):
        name = type(one[-1] if isinstance(one, Pipeline) else one).__name__
        name = f"{name} {number}" if name in found else name
        found[name] = Estimator(one, name)
    return list(found.values())


def _as_table(silo: Any, outcome: Any) -> SiloTable:
    """Return a silo's torch datasets as rows of numbers."""
    with seeded(0):
        x, y = silo.samples.read()
    return SiloTable(x.double().numpy(), outcome.as_arrays(x.new_zeros(len(x), *outcome.shape), y)[1], silo.index)

"""Any scikit-learn estimator as a reference, fitted at each silo alone and on all rows pooled."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from fedbench.data.matrices import filled, model_inputs
from fedbench.engine.arms import Member, Target
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.experiment import Draw
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.scores import Series
from fedbench.references import fitting
from fedbench.references.fixed import Values, score_outputs


@dataclass(frozen=True, eq=False)
class Estimator:
    estimator: Any
    name: str
    key = None

    def evaluate(self, benchmark: Benchmark, method: Method | None, options: Options, earlier: Values) -> Values:
        outcome, experiment = benchmark.outcome, benchmark.experiment(options.seed)
        fitting.check_suited(self.estimator, outcome)
        sizes, pooled = benchmark.patients(), tuple(sorted(experiment.trainers))

        @functools.cache
        def inputs(trainers: tuple[str, ...], tested: tuple[str, ...]) -> pd.DataFrame:
            return model_inputs(benchmark.tables, (*trainers, *tested), benchmark.dataset.select(*trainers).all_columns)

        @functools.lru_cache(maxsize=experiment.chunk)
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

        scored = np.array([fitting.can_score(self.estimator, outcome, metric) for metric in benchmark.metrics])
        return {
            Series(f"{arm} {self.name}", arm): np.where(
                scored,
                score_outputs(functools.partial(outputs, arm), experiment, options.repeats, benchmark.metrics),
                np.nan,
            )
            for arm in ("local", "centralized")
        }

    def _seeded(self, repeat: int) -> Any:
        """Return a clone, in which each `random_state` that the user left open is the repeat's number."""
        settings = self.estimator.get_params()
        unset = [key for key, value in settings.items() if key.endswith("random_state") and value is None]
        return clone(self.estimator).set_params(**dict.fromkeys(unset, repeat))

"""scikit-learn: a splitter that leaves out each silo, and any estimator as a local and centralized reference."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import BaseCrossValidator, LeaveOneGroupOut

from fedbench.adapters import fitting
from fedbench.adapters.frames import data_kind, table_benchmark
from fedbench.adapters.inputs import filled, model_inputs
from fedbench.engine import arms
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.options import Options
from fedbench.engine.scores import Scores, Series
from fedbench.engine.tables.experiment import Draw
from fedbench.engine.tables.holding import score
from fedbench.errors import FedbenchError
from fedbench.progress import progress_bar


class LeaveSiloOut(BaseCrossValidator):
    """Tests on each silo's rows in turn, and trains on the rest. `silos` names each row's silo.

    Folds come in the order of `names`, which is that of first appearance.
    """

    def __init__(self, silos: Iterable[str]) -> None:
        self._codes, names = pd.factorize(pd.Series(list(silos)))
        self.names = tuple(names)
        if isinstance(silos, str) or len(names) < 2 or (self._codes < 0).any():
            raise FedbenchError(
                'LeaveSiloOut needs the silo of every row, as in frame["silo"], and at least two silos.'
            )

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return len(self.names)

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if (rows := np.shape(X)[0]) != len(self._codes):
            raise FedbenchError(f"X has {rows:,} rows, but LeaveSiloOut was given the silos of {len(self._codes):,}.")
        return LeaveOneGroupOut().split(X, groups=self._codes)

    def __repr__(self) -> str:
        return f"LeaveSiloOut({len(self.names)} silos)"


def score_classifier(
    benchmark: str | Benchmark, classifier: BaseEstimator, *, repeats: int | None = None, seed: int | None = None
) -> pd.DataFrame:
    """Train clones of `classifier` in the `local` and `centralized` arms, and return a frame like `Result.scores`.

    The splits are those of `fedbench.run`, so scores pair with a method's by repeat and silo. For an outcome that is
    a number, `classifier` is a regressor.
    """
    found = table_benchmark(benchmark)
    fitting.check_suited(classifier, found.outcome)
    options = Options(range(found.repeats if repeats is None else repeats), found.seed if seed is None else seed)
    name, silos, metrics = type(classifier).__name__, found.silos, found.metrics
    memberships = [*map(arms.local, silos), arms.centralized(silos)]
    groups = [arm.members[0].hospitals for arm in memberships]
    inputs = [model_inputs(found, group, found.dataset.select(*group).all_columns) for group in groups]
    targets = [target for arm in memberships for target in arm.targets]
    experiment, patients = found.experiment(options.seed), found.patients()
    values = np.empty((len(options.repeats), len(targets), len(metrics)))
    with progress_bar(name, len(options.repeats), "repeat") as bar:
        for repeat in options.repeats:
            draw, logits = Draw(experiment, np.array([repeat])), []
            for arm, group, table in zip(memberships, groups, inputs, strict=True):
                (training,), (labels,) = draw.training(arm.members[0])
                starts = dict(zip(group, np.cumsum([0, *(patients[silo] for silo in group)]), strict=False))
                tests = [starts[target.hospital] + draw.scored(target)[0] for target in arm.targets]
                rows, seeded = filled(table, training), _seeded(classifier, repeat)
                outputs = fitting.outputs_of(
                    seeded, found.outcome, rows.iloc[training], labels, rows.iloc[np.concatenate(tests)]
                )
                logits += [part[None] for part in np.split(outputs, np.cumsum(list(map(len, tests)))[:-1])]
            for column, (own, target) in enumerate(zip(logits, targets, strict=True)):
                values[repeat, column] = score(own, draw.truth(target), found.outcome, metrics)[0]
            bar.update()
    reasons = found.undefined_when
    for position, metric in enumerate(metrics):
        if not fitting.can_score(classifier, found.outcome, metric):
            values[:, :, position], reasons[metric] = np.nan, "the classifier has no predict_proba"
    by_arm = {Series(name, "local"): values[:, : len(silos)], Series(name, "centralized"): values[:, len(silos) :]}
    return Scores(silos, metrics, by_arm, reasons).frame().assign(data=data_kind(found))


def _seeded(classifier: BaseEstimator, repeat: int) -> BaseEstimator:
    """A clone, in which each `random_state` that the user left open is the repeat's number."""
    settings = classifier.get_params()
    unset = [key for key, value in settings.items() if key.endswith("random_state") and value is None]
    return clone(classifier).set_params(**dict.fromkeys(unset, repeat))

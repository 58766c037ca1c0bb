"""scikit-learn: a splitter that leaves out each silo, and any estimator as a local and centralized reference."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.model_selection import BaseCrossValidator, LeaveOneGroupOut

from fedbench.adapters.frames import data_kind, table_benchmark
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.options import Options
from fedbench.engine.scores import Scores, Series
from fedbench.references import fitting
from fedbench.references.estimator import Estimator
from fedbench.utils.errors import FedbenchError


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
    options = Options(range(found.repeats if repeats is None else repeats), found.seed if seed is None else seed)
    name, reasons = type(classifier).__name__, found.undefined_when
    values = Estimator(classifier, name).evaluate(found, None, options, {})
    unscored = [metric for metric in found.metrics if not fitting.can_score(classifier, found.outcome, metric)]
    reasons |= dict.fromkeys(unscored, "the classifier has no predict_proba")
    by_arm = {Series(name, series.arm): part for series, part in values.items()}
    return Scores(found.silos, found.metrics, by_arm, reasons).frame().assign(data=data_kind(found))

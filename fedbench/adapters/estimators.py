"""scikit-learn: a splitter that leaves out each silo, and any classifier as a local and centralized reference."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.model_selection import BaseCrossValidator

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

# Trees predict risks of exactly 0 and 1, whose logits are infinite.
_LEAST_RISK = 1e-15
_WITHOUT_RISKS = ("auc", "ap", "accuracy", "prevalence")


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
        for code in range(len(self.names)):
            yield np.flatnonzero(self._codes != code), np.flatnonzero(self._codes == code)

    def __repr__(self) -> str:
        return f"LeaveSiloOut({len(self.names)} silos)"


def score_classifier(
    benchmark: str | Benchmark, classifier: BaseEstimator, *, repeats: int | None = None, seed: int | None = None
) -> pd.DataFrame:
    """Train clones of `classifier` in the `local` and `centralized` arms, and return a frame like `Result.scores`.

    The splits are those of `fedbench.run`, so scores pair with a method's by repeat and silo.
    """
    if not (isinstance(classifier, BaseEstimator) and is_classifier(classifier)):
        raise FedbenchError(f"{classifier!r} is not a scikit-learn classifier. Pass one such as LogisticRegression().")
    found = table_benchmark(benchmark)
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
                logits += _fit_and_predict(
                    _seeded(classifier, repeat), filled(table, training), training, labels, tests
                )
            for column, (own, target) in enumerate(zip(logits, targets, strict=True)):
                values[repeat, column] = score(own, draw.truth(target), found.outcome, metrics)[0]
            bar.update()
    reasons = found.undefined_when
    if not hasattr(classifier, "predict_proba"):
        for position, needs_risks in enumerate(metrics):
            if needs_risks not in _WITHOUT_RISKS:
                values[:, :, position], reasons[needs_risks] = np.nan, "the classifier has no predict_proba"
    by_arm = {Series(name, "local"): values[:, : len(silos)], Series(name, "centralized"): values[:, len(silos) :]}
    return Scores(silos, metrics, by_arm, reasons).frame().assign(data=data_kind(found))


def _seeded(classifier: BaseEstimator, repeat: int) -> BaseEstimator:
    """A clone, in which each `random_state` that the user left open is the repeat's number."""
    settings = classifier.get_params()
    unset = [key for key, value in settings.items() if key.endswith("random_state") and value is None]
    return clone(classifier).set_params(**dict.fromkeys(unset, repeat))


def _fit_and_predict(
    classifier: Any, inputs: pd.DataFrame, training: np.ndarray, labels: np.ndarray, tests: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """(1, rows) logits for each of `tests`."""
    tested, positives = inputs.iloc[np.concatenate(tests)], int(labels.sum())
    if positives in (0, len(labels)):
        # Many classifiers refuse one class. This is the answer of fedbench's own logistic regression.
        logits = np.full(len(tested), logit((positives + 0.5) / (len(labels) + 1)))
    else:
        classifier.fit(inputs.iloc[training], labels.astype(int))
        if hasattr(classifier, "predict_proba"):
            logits = logit(classifier.predict_proba(tested)[:, 1].astype(float).clip(_LEAST_RISK, 1 - _LEAST_RISK))
        elif hasattr(classifier, "decision_function"):
            logits = classifier.decision_function(tested).astype(float)
        else:
            logits = classifier.predict(tested) - 0.5
    if not np.isfinite(logits).all():
        raise FedbenchError(f"{type(classifier).__name__} predicted NaN or infinity. Try scaling its inputs.")
    return [part[None] for part in np.split(logits, np.cumsum([len(rows) for rows in tests])[:-1])]

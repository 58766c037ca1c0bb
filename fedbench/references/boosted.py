"""`centralized-boosted`: LightGBM (Ke et al. 2017) on the pooled rows, with the site as a column.

The trees follow the outcome's own loss, so survival stays stratified by site, and an unknown label counts for nothing.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.scores import CENTRALIZED_BOOSTED
from fedbench.outcomes.base import Outcome
from fedbench.references.fixed import Values
from fedbench.references.pooled import Patients, score_pooled
from fedbench.utils.errors import require


class Candidate(NamedTuple):
    depth: int
    rate: float
    penalty: float
    """On a leaf's value, in patients."""
    columns: float
    """The share that each split may choose among."""
    rows: float
    """The share that each tree is grown on."""
    random_cuts: bool = True
    """Whether each column offers one threshold, drawn at random (Geurts et al. 2006). That smooths its effect."""


CANDIDATES = (
    Candidate(1, 0.3, 30, 0.5, 1.0),
    Candidate(2, 0.12, 30, 0.5, 0.6),
    Candidate(3, 0.1, 5, 0.1, 1.0),
    Candidate(3, 0.1, 30, 0.4, 0.6, random_cuts=False),
    Candidate(4, 0.08, 20, 0.5, 0.6),
    Candidate(6, 0.11, 100, 0.3, 1.0),
)
CONTENDERS = (6, 2, 1, 1, 1)
"""How many of the candidates are fitted in each fold: those with the least loss in the folds before it."""
_SHARED = {
    "objective": "none",
    "metric": "none",
    "max_bin": 63,
    "min_data_in_leaf": 5,
    "min_data_per_group": 20,
    "bagging_freq": 1,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}
_MOST_TREES, _TREES_PER_LOOK, _PATIENCE = 3000, 10, 3
_FEW_VALUES = 10


@dataclass(frozen=True)
class Boosted:
    key = None

    def evaluate(self, benchmark: Benchmark, method: Method | None, options: Options, earlier: Values) -> Values:
        return {CENTRALIZED_BOOSTED: score_pooled(boosted_outputs, benchmark, options)}


class _Stopped(NamedTuple):
    """Trees that were grown until the held-out loss stopped falling."""

    loss: float
    trees: int
    booster: Any


def boosted_outputs(outcome: Outcome, training: Patients, targets: np.ndarray, tested: Patients) -> np.ndarray:
    """Return the outputs of tuned trees. With more columns than rows, fits vary most, so three are averaged."""
    centre, spread = (targets.mean(0), targets.std(0)) if outcome.in_units else (0.0, 1.0)
    targets = (targets - centre) / spread if outcome.in_units else targets
    tunings, patience = (3, 2 * _PATIENCE) if training.values.shape[1] > len(targets) else (1, _PATIENCE)
    each = [_tuned_outputs(outcome, training, targets, tested, seed, patience) for seed in range(tunings)]
    return centre + spread * np.mean(each, 0)


def _tuned_outputs(
    outcome: Outcome, training: Patients, targets: np.ndarray, tested: Patients, seed: int, patience: int
) -> np.ndarray:
    """Tune by successive halving over folds of the training rows, and return the mean of the winner's fits."""
    shuffled = np.random.RandomState(seed).permutation(len(targets))
    order = np.lexsort((shuffled, outcome.strata(targets), training.sites))
    numbers = np.argsort(order) % len(CONTENDERS)
    folds = [_Fold(outcome, training, targets, numbers == number) for number in range(len(CONTENDERS))]
    fits: dict[int, list[_Stopped]] = {position: [] for position in range(len(CANDIDATES))}
    for number, (fold, count) in enumerate(zip(folds, CONTENDERS, strict=True)):
        best = sorted(fits, key=lambda position: sum(fit.loss for fit in fits[position]))[:count]
        own_seed = seed * len(folds) + number
        fits = {position: [*fits[position], fold.grow(CANDIDATES[position], own_seed, patience)] for position in best}
    (winner,) = fits.values()
    return np.mean([fold.outputs(fit, tested) for fold, fit in zip(folds, winner, strict=True)], 0)


class _Fold:
    """Trees start from each site's base rate, which is also a column: it puts the sites in a useful order."""

    def __init__(self, outcome: Outcome, patients: Patients, targets: np.ndarray, held: np.ndarray) -> None:
        self.outcome, self.lightgbm = outcome, require("lightgbm", "boosting")
        self.targets, self.held_targets = torch.from_numpy(targets[~held]).double(), targets[held][None]
        kept, self.held = patients.at(~held), patients.at(held)
        sites = range(patients.sites.max() + 1)
        self.rates = np.concatenate([outcome.base_rate(targets[~held][kept.sites == site][None]) for site in sites])
        self.starts, width = self.rates[kept.sites], patients.values.shape[1]
        # LightGBM never draws a column's highest threshold, so a score such as PI-RADS comes negated too.
        self.mirrored = [2 < len(np.unique(column[~np.isnan(column)])) <= _FEW_VALUES for column in kept.values.T]
        self.rows = self.lightgbm.Dataset(self._inputs(kept), categorical_feature=[width], params=_SHARED)
        self.held_rows = self.rows.create_valid(self._inputs(self.held), params=_SHARED)

    def grow(self, candidate: Candidate, seed: int, patience: int) -> _Stopped:
        settings = _SHARED | {
            "max_depth": candidate.depth,
            "num_leaves": 2**candidate.depth,
            "learning_rate": candidate.rate,
            "lambda_l2": candidate.penalty * self.outcome.curvature,
            "feature_fraction_bynode": candidate.columns,
            "bagging_fraction": candidate.rows,
            "extra_trees": candidate.random_cuts,
            "extra_seed": seed,
            "bagging_seed": seed,
            "feature_fraction_seed": seed,
            "num_class": self.outcome.outputs,
        }
        booster = self.lightgbm.Booster(settings, self.rows).add_valid(self.held_rows, "held out")
        best = _Stopped(np.inf, 0, booster)
        for trees in range(_TREES_PER_LOOK, _MOST_TREES + 1, _TREES_PER_LOOK):
            for _ in range(_TREES_PER_LOOK):
                booster.update(fobj=self._slopes)
            if (loss := booster.eval_valid(self._held_loss)[0][2]) < best.loss:
                best = _Stopped(loss, trees, booster)
            elif trees - best.trees >= patience * _TREES_PER_LOOK:
                break
        return best

    def outputs(self, fit: _Stopped, patients: Patients) -> np.ndarray:
        added = fit.booster.predict(self._inputs(patients), num_iteration=fit.trees, raw_score=True, num_threads=1)
        return self.rates[patients.sites] + added

    def _inputs(self, patients: Patients) -> np.ndarray:
        values, sites = patients
        return np.column_stack([values, sites, self.rates[sites], -values[:, self.mirrored]])

    def _slopes(self, added: np.ndarray, _: Any) -> tuple[np.ndarray, ...]:
        return tuple(one.numpy() for one in self.outcome.slopes(torch.from_numpy(self.starts + added), self.targets))

    def _held_loss(self, added: np.ndarray, _: Any) -> tuple[str, float, bool]:
        outputs = np.ascontiguousarray(self.rates[self.held.sites] + added)[None]
        return "loss", float(self.outcome.metric(self.outcome.criterion).compute(outputs, self.held_targets)[0]), False

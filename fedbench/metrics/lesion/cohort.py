"""Many cases: AUROC, AP, the PI-CAI score and their curves."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fedbench.metrics.lesion.extraction import Extraction
from fedbench.metrics.lesion.matching import PICAI_RULES, CaseResult, Matching, Outcome, score_case
from fedbench.metrics.lesion.ranking import Ranking
from fedbench.utils.errors import FedbenchError, listed


class Curve(NamedTuple):
    """Points by falling threshold. The first has an infinite threshold, at which nothing is detected."""

    x: np.ndarray
    y: np.ndarray
    thresholds: np.ndarray


@dataclass(frozen=True, repr=False)
class Cohort:
    """Results by case name. A figure that cannot be computed is NaN, and `undefined` gives the reason."""

    cases: Mapping[str, CaseResult]

    def __post_init__(self) -> None:
        if not self.cases:
            raise FedbenchError("There are no cases to score.")
        object.__setattr__(self, "cases", dict(sorted(self.cases.items())))

    def __repr__(self) -> str:
        return f"Cohort({len(self.cases)} cases, auroc={self.auroc:.4f}, ap={self.ap:.4f}, score={self.score:.4f})"

    @property
    def auroc(self) -> float:
        """How well the case confidence tells cases with a lesion from those without."""
        return float(self._point[0])

    @property
    def ap(self) -> float:
        """Average precision over lesions."""
        return float(self._point[1])

    @property
    def score(self) -> float:
        return float(self._point[2])

    @property
    def undefined(self) -> dict[str, str]:
        reasons = {}
        if math.isnan(self.auroc):
            reasons["auroc"] = f"{'every' if self._by_case.positive.any() else 'no'} case has a lesion"
        if math.isnan(self.ap):
            reasons["ap"] = "no case has a lesion"
        return reasons | {"score": next(iter(reasons.values()))} if reasons else {}

    @property
    def lesions(self) -> int:
        return self.count("hit") + self.count("miss")

    def count(self, outcome: Outcome) -> int:
        return sum(result.count(outcome) for result in self.cases.values())

    def subset(self, cases: Iterable[str]) -> "Cohort":
        names = list(cases)
        if absent := [name for name in names if name not in self.cases]:
            raise FedbenchError(f"There is no result for {listed(absent)}.")
        return Cohort({name: self.cases[name] for name in names})

    def weighted(self, weights: Mapping[str, float]) -> "Cohort":
        """Return these results with a weight for each case. Weights change AUROC and AP, but not FROC or the counts."""
        if absent := [name for name in self.cases if name not in weights]:
            raise FedbenchError(f"There is no weight for {listed(absent)}.")
        return Cohort({n: replace(case, weight=weights[n], record_weights=None) for n, case in self.cases.items()})

    def roc(self) -> Curve:
        """The share of negative cases called positive (x), against that of positive cases (y)."""
        thresholds, true, false = self._by_case.steps()
        return _curve(_share(false, false[-1]), _share(true, true[-1]), thresholds)

    def precision_recall(self) -> Curve:
        """Lesion recall (x) against precision (y)."""
        thresholds, true, false = self._by_record.steps()
        kept = (thresholds > 0) & (true + false > 0)
        recall = _share(true[kept], self._by_record.positive.sum())
        return _curve(recall, true[kept] / (true + false)[kept], thresholds[kept], first_y=1.0)

    def froc(self) -> Curve:
        """False positives per case (x) against lesion sensitivity (y)."""
        records = (record for case in self.cases.values() for record in case.records if record.confidence > 0)
        thresholds, true, false = Ranking.of([(r.confidence, r.is_lesion, 1, 0) for r in records]).steps()
        return _curve(false / len(self.cases), _share(true, self.lesions), thresholds)

    def sensitivity_at(self, false_positives_per_case: float) -> float:
        curve = self.froc()
        return float(curve.y[curve.x <= false_positives_per_case].max(initial=0)) if self.lesions else math.nan

    def resampled(self, copies: np.ndarray, group_of_case: np.ndarray) -> np.ndarray:
        """(3, draws): AUROC, AP and score, where `copies[draw, group]` says how often a group of cases counts."""
        auroc, ap = self._by_case.areas(copies, group_of_case)[0], self._by_record.areas(copies, group_of_case)[1]
        return np.stack([auroc, ap, (auroc + ap) / 2])

    @cached_property
    def _point(self) -> np.ndarray:
        return self.resampled(np.ones((1, 1), np.int64), np.zeros(len(self.cases), np.int64))[:, 0]

    @cached_property
    def _by_case(self) -> Ranking:
        return Ranking.of(
            [(case.confidence, case.positive, case.weight, i) for i, case in enumerate(self.cases.values())]
        )

    @cached_property
    def _by_record(self) -> Ranking:
        return Ranking.of(
            [
                (record.confidence, record.is_lesion, weight, position)
                for position, case in enumerate(self.cases.values())
                for record, weight in zip(case.records, case.weights, strict=True)
            ]
        )


def score_cases(
    cases: Iterable[tuple[str, ArrayLike, ArrayLike]],
    extraction: Extraction | None = None,
    matching: Matching = PICAI_RULES,
) -> Cohort:
    """Score (name, prediction, mask) triples. Pass a generator, and only one case is in memory at a time.

    Predictions are detection maps, or probability maps if `extraction` is given.
    """
    results = {}
    for name, prediction, mask in cases:
        if name in results:
            raise FedbenchError(f"{name} is given twice.")
        try:
            detections = extraction(prediction) if extraction else prediction
        except FedbenchError as error:
            raise FedbenchError(f"{name}: {error}") from None
        results[name] = score_case(detections, mask, matching, case=name)
    return Cohort(results)


def _share(part: np.ndarray, whole: float) -> np.ndarray:
    return part / whole if whole else np.full(len(part), np.nan)


def _curve(x: np.ndarray, y: np.ndarray, thresholds: np.ndarray, first_y: float = 0.0) -> Curve:
    return Curve(np.r_[0.0, x], np.r_[first_y, y], np.r_[np.inf, thresholds])

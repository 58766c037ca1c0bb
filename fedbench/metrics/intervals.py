"""95% intervals from one value per repeat. Give them paired differences to compare two methods."""

import math
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from fedbench.metrics.averages import mean_of_defined


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float = math.nan
    high: float = math.nan

    @property
    def sign(self) -> int:
        """1 if wholly above 0, -1 if wholly below, and 0 for a tie. Differences at rounding level are ties."""
        return int(self.low > 1e-7) - int(self.high < -1e-7)


class Uncertainty(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def fewest_repeats(self) -> int:
        """The fewest repeats that give an interval."""

    def estimate(self, values: np.ndarray) -> float: ...

    def interval(self, values: np.ndarray) -> Interval: ...


@dataclass(frozen=True)
class ResampledT:
    """The interval for repeated random splits of the same patients (Nadeau and Bengio 2003).

    More repeats shrink only the simulation noise, so the variance keeps a term for the overlap between splits.
    """

    test_share: float
    description: str = "corrected resampled t intervals (Nadeau and Bengio)"
    fewest_repeats: ClassVar[int] = 2

    def estimate(self, values: np.ndarray) -> float:
        return float(mean_of_defined(values))

    def variance_factor(self, repeats: int) -> float:
        """Return the factor from the variance between repeats to that of their mean."""
        return 1 / repeats + self.test_share / (1 - self.test_share)

    def interval(self, values: np.ndarray) -> Interval:
        from scipy.special import stdtrit

        values = values[~np.isnan(values)]
        if len(values) < self.fewest_repeats:
            return Interval(self.estimate(values))
        variance = self.variance_factor(len(values)) * values.var(ddof=1)
        mean, reach = float(values.mean()), float(stdtrit(len(values) - 1, 0.975)) * math.sqrt(variance)
        return Interval(mean, mean - reach, mean + reach)


@dataclass(frozen=True)
class Bootstrap:
    """The interval for a fixed test set, where each repeat scores a resample of its patients."""

    n_seeds: int = 0
    """So many repeats come first that score the test set as it is. Their mean is the estimate, or else that of all.

    Each is of another training seed, and the later repeats take those seeds in turn.
    """
    description: str = "percentile intervals of a patient-level bootstrap"
    fewest_repeats: ClassVar[int] = 100
    """The range of a few draws is far narrower than the middle 95% of many."""

    def estimate(self, values: np.ndarray) -> float:
        return float(mean_of_defined(values[: self.n_seeds or None]))

    def interval(self, values: np.ndarray) -> Interval:
        draws = values[self.n_seeds :]
        draws = draws[~np.isnan(draws)]
        estimate = self.estimate(values)
        if len(values) < self.fewest_repeats or len(draws) < self.fewest_repeats / 2:
            return Interval(estimate)
        if self.n_seeds > 1:
            return Interval(estimate, estimate - (reach := self._reach(values)), estimate + reach)
        low, high = np.percentile(draws, [2.5, 97.5])
        return Interval(estimate, float(low), float(high))

    def _reach(self, values: np.ndarray) -> float:
        """Student's t for the seeds and the normal for the patients, added as Banerjee (1961) does.

        Percentiles would not do: the range of three seeds holds their true mean only three times in four.
        """
        from scipy.special import ndtri, stdtrit

        seeds = values[: self.n_seeds]
        by_patients = np.nanvar((values - np.resize(seeds, len(values)))[self.n_seeds :], ddof=1)
        by_seeds = seeds.var(ddof=1) / self.n_seeds
        return math.sqrt(stdtrit(self.n_seeds - 1, 0.975) ** 2 * by_seeds + ndtri(0.975) ** 2 * by_patients)


def over_seeds(seeds: int) -> Bootstrap:
    if seeds == 1:
        return Bootstrap(1)
    return Bootstrap(seeds, f"intervals over {seeds} training seeds, by Student's t, and a bootstrap of the patients")

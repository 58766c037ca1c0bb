"""Events and censorings counted on a grid of times, with Kaplan and Meier's curve and Breslow's baseline hazard.

The grid has round numbers, and a site first gives each few patients who are neighbours in time their mean time
(microaggregation). All that is sent or saved about time is counted from that one coarsened table, so no cell is small,
and no difference of two. Only in one process, with a minimum count of 1, does the grid have the patients' own times.
"""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fedbench.final.baseline import Baseline
from fedbench.outcomes.survival import EVENT, TIME

MOST_TIMES = 10_000
"""Where patients have more distinct times, the grid has this many of their quantiles."""
# In hundredths. Neighbours are at most 2.5% apart, and each whole number up to 100 is among them.
_ROUND = np.concatenate([np.arange(100, 200, 2), np.arange(200, 500, 5), np.arange(500, 1000, 10)])
_LARGEST_OUTPUT = 30.0
# A time that this share of a site's events have is that of a visit.
_AT_A_VISIT = 0.02
# With fewer runs of events than this, their means would stray from the site's curve.
_FEW_RUNS = 10


class LifeTable(NamedTuple):
    """The life table of one site, or the sum of several. An outcome that is no survival has one with no times."""

    horizon: np.ndarray
    """The time by which calibration and net benefit are judged. It is one of the `times`."""
    times: np.ndarray
    events: np.ndarray
    censored: np.ndarray
    hazards: np.ndarray
    """The summed hazard ratios of the rows that end at each time. Where a site blurred them, some are below 0."""

    @staticmethod
    def empty(horizon: float = 0.0, times: np.ndarray | None = None) -> "LifeTable":
        times = np.zeros(0) if times is None else np.union1d(times, [horizon])
        return LifeTable(np.array(float(horizon)), times, *np.zeros((3, len(times))))

    def filled(self, *sums: np.ndarray) -> "LifeTable":
        """Return the table on this grid with these events, censorings and, if they are given, hazard ratios."""
        return LifeTable(self.horizon, self.times, *(*sums, np.zeros(len(self.times)))[:3])

    def without(self, part: "LifeTable") -> "LifeTable":
        return self.filled(*(whole - own for whole, own in zip(self[2:], part[2:], strict=True)))

    @property
    def at_risk(self) -> np.ndarray:
        return _from_here_on(self.events + self.censored)

    @property
    def hazards_at_risk(self) -> np.ndarray:
        """The summed hazard ratios of the rows at risk, kept above 0."""
        return np.maximum(_from_here_on(self.hazards), math.exp(-_LARGEST_OUTPUT))

    @property
    def end(self) -> float:
        """The last time at which a patient was followed, or NaN if none was."""
        return float(self.times[self.at_risk > 0][-1]) if self.at_risk.any() else math.nan

    def followed_to(self, times: np.ndarray) -> np.ndarray:
        """Return how many rows are at risk at each of these times."""
        return np.append(self.at_risk, 0)[np.searchsorted(self.times, times)]

    @property
    def survival(self) -> np.ndarray:
        """Kaplan and Meier's estimate at each time."""
        return np.cumprod(1 - self.events / np.maximum(self.at_risk, 1))

    @property
    def _variance_of_log(self) -> np.ndarray:
        """The variance of the logarithm of survival, by Greenwood's formula."""
        return np.cumsum(self.events / np.maximum(self.at_risk * (self.at_risk - self.events), 1))

    @property
    @np.errstate(all="ignore")
    def band(self) -> np.ndarray:
        """(2, times): the pointwise 95% interval of `survival`, which is symmetric in log(-log(survival))."""
        reach = ndtri(0.975) * np.sqrt(self._variance_of_log) / -np.log(self.survival)
        return self.survival ** np.exp(np.nan_to_num([reach, -reach]))

    @property
    def position(self) -> int:
        """The position of the horizon among the times."""
        return int(np.searchsorted(self.times, self.horizon))

    @property
    def risk(self) -> tuple[float, float]:
        """The observed risk by the horizon, and its standard error."""
        survival = self.survival[self.position]
        return 1 - survival, survival * math.sqrt(self._variance_of_log[self.position])

    @property
    def median_survival(self) -> float:
        return _median(self.times, self.survival)

    @property
    def median_follow_up(self) -> float:
        """The median follow-up by the reverse Kaplan-Meier estimate, in which censoring is the event."""
        return _median(self.times, self.filled(self.censored, self.events).survival)

    def baseline(self) -> Baseline | None:
        """Return Breslow's estimate, or None if there is no event."""
        if not (at := self.events > 0).any():
            return None
        steps = self.events[at] / self.hazards_at_risk[at]
        return Baseline(self.times[at].tolist(), steps.cumsum().tolist(), self.end)


def _from_here_on(values: np.ndarray) -> np.ndarray:
    return values[::-1].cumsum()[::-1]


def _median(times: np.ndarray, survival: np.ndarray) -> float:
    return float(np.append(times[survival <= 0.5 + 1e-12], math.nan)[0])


def hazard_ratios(outputs: np.ndarray) -> np.ndarray:
    """Return the exponential of log hazard ratios, held to a size that a masked sum can carry."""
    return np.exp(np.nan_to_num(outputs).clip(-_LARGEST_OUTPUT, _LARGEST_OUTPUT))


def default_horizon(mean: float) -> float:
    """Return the patients' mean time, cut to its first digit."""
    power = math.floor(math.log10(mean))
    return float(f"{math.floor(mean / 10.0**power)}e{power}")


def round_times(mean: float) -> np.ndarray:
    """Return the usual grid: 0, and round numbers from under a thousandth of the mean time to 100 times it."""
    power = math.floor(math.log10(mean))
    times = np.array([float(f"{one}e{decade - 2}") for decade in range(power - 3, power + 3) for one in _ROUND])
    return np.append(0.0, times[times <= 100 * mean])


def own_times(times: np.ndarray) -> np.ndarray:
    """Return the grid that coarsens nothing, from all patients' times."""
    if len(distinct := np.unique(times)) <= MOST_TIMES:
        return distinct
    return np.unique(np.sort(times)[np.linspace(0, len(times) - 1, MOST_TIMES).round().astype(int)])


def patient_shares(patients: np.ndarray | None, rows: int) -> np.ndarray:
    """Return each row's share of its patient's rows. Shares that add up to over N - 1 are of at least N patients."""
    if patients is None:
        return np.ones(rows)
    _, own, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    return 1 / sizes[own]


@dataclass(frozen=True, eq=False)
class SiteTimes:
    """One site's rows on a grid, so that each cell has `least` patients or none."""

    grid: LifeTable
    targets: np.ndarray
    least: int
    patients: np.ndarray | None = None
    withheld: bool = False
    """Whether the site withholds its number of events, which its table would give away."""
    given: np.ndarray | None = None
    """The `places`, where they were found together with other sites' rows."""

    @cached_property
    def events(self) -> np.ndarray:
        return self.targets[:, EVENT] > 0

    def _is_small(self, rows: np.ndarray) -> bool:
        return 0 < (rows.sum() if self.patients is None else len(np.unique(self.patients[rows]))) < self.least

    @cached_property
    def places(self) -> np.ndarray:
        """Each row's position in the grid, or -1 if it is in no count.

        Too few censored patients are left out. With too few events all are, or the site would pass for one with none.
        """
        if self.given is not None:
            return self.given
        places, time, last = np.full(len(self.targets), -1), self.targets[:, TIME], len(self.grid.times) - 1
        for kind in () if self.withheld or self._is_small(self.events) else (self.events, ~self.events):
            if self._is_small(kind):
                continue
            early, at = kind & (time <= self.grid.horizon), self.grid.position
            # The counts on the two sides of the horizon are kept, unless one is small.
            sides = [(early, (0, at)), (kind & ~early, (at + 1, last))]
            for rows, ends in [(kind, (0, last))] if any(self._is_small(one) for one, _ in sides) else sides:
                of_events = kind is self.events
                places[rows] = self._rounded(self._shared_times(rows, of_events), of_events).clip(*ends)
        return places

    def _secret(self, purpose: str) -> np.random.RandomState:
        """Return draws that follow from the rows, and that the server therefore cannot repeat."""
        digest = hashlib.sha256(purpose.encode() + self.targets.astype("<f8").tobytes()).digest()
        return np.random.RandomState(np.frombuffer(digest, "<u4"))

    def _shared_times(self, rows: np.ndarray, of_events: bool) -> np.ndarray:
        """Return, for each of these rows, the mean time of its run of `least` neighbours. Leftovers join the last.

        The means of many small sites would crowd the middle of the pooled curve. So with few events, a run gets a time
        that is drawn from among its own.
        """
        time = self.targets[rows, TIME]
        if self.least == 1 or not len(time):
            return time
        order, runs = np.argsort(time, kind="stable"), np.zeros(len(time), int)
        reached = patient_shares(None if self.patients is None else self.patients[rows], len(time))[order].cumsum()
        runs[order] = np.minimum((reached - 1e-6) // self.least, max((reached[-1] + 1e-6) // self.least - 1, 0))
        sizes = np.bincount(runs)
        if not of_events or self.events.sum() >= _FEW_RUNS * self.least:
            return (np.bincount(runs, time) / sizes)[runs]
        ranks = sizes.cumsum() - 0.5 - sizes * self._secret(f"times {time.sum()}").random_sample(len(sizes))
        known = [max(2 * time[order[0]] - time[order[1]], 0.0), *time[order], 2 * time[order[-1]] - time[order[-2]]]
        return np.interp(ranks, np.arange(-1, len(time) + 1), known)[runs]

    def _rounded(self, times: np.ndarray, of_events: bool) -> np.ndarray:
        """Return the nearest places.

        The last time is rounded up, so that follow-up to day 1,826 gives a risk by it. The events of a visit on that
        day are rounded down, so that they count in that risk.
        """
        grid, (_, own, sizes) = self.grid.times, np.unique(times, return_inverse=True, return_counts=True)
        nearest = np.searchsorted((grid[1:] + grid[:-1]) / 2, times)
        places = np.where(own == len(sizes) - 1, np.searchsorted(grid, times * (1 - 1e-12)), nearest)
        at_a_visit = of_events & (sizes[own] >= max(2 * self.least, _AT_A_VISIT * self.events.sum()))
        return np.where(at_a_visit, np.searchsorted(grid, times * (1 + 1e-12), "right") - 1, places)

    def _summed(self, rows: np.ndarray | slice, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.places[rows] + 1, values, len(self.grid.times) + 1)[1:]

    def table(self, rows: np.ndarray | slice = slice(None)) -> LifeTable:
        """Return the events and censorings of these rows."""
        return self.grid.filled(self._summed(rows, self.events[rows]), self._summed(rows, ~self.events[rows]))

    def with_hazards(self, ratios: np.ndarray) -> LifeTable:
        """Return the table of all rows, with the sums of these hazard ratios.

        An exact sum over a few patients would tell which of them have a term. So each risk set's sum is blurred by its
        largest ratio.
        """
        table, hazards = self.table(), self._summed(slice(None), ratios)
        if self.least > 1 and len(at := np.flatnonzero(hazards)):
            largest = np.zeros(len(hazards) + 1)
            np.maximum.at(largest, self.places + 1, ratios)
            sums, reach = _from_here_on(hazards[at]), np.maximum.accumulate(largest[1 + at][::-1])[::-1]
            draws, spread = self._secret("hazards").standard_normal(len(at)), reach / sums
            hazards[at] = -np.diff(sums * np.exp(draws * spread - spread**2 / 2), append=0.0)
        return table._replace(hazards=hazards)

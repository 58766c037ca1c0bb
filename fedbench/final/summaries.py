"""The sums that a report needs beyond the fit: the life table, the subgroups, and the test of proportional hazards.

Each step stands here twice: as a site answers it, and as the server asks for it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedbench.final import life_table, performance, proportional, subgroups
from fedbench.final.baseline import Baseline
from fedbench.final.benefit import TimedRisks
from fedbench.final.counts import Counts, SiteRows, Sums
from fedbench.final.inference import Inference
from fedbench.final.life_table import LifeTable, SiteTimes, hazard_ratios
from fedbench.final.plan import FinalPlan
from fedbench.final.proportional import Trends
from fedbench.final.steps import Sites, summed_step
from fedbench.final.subgroups import Candidates, Splits, Subgroup
from fedbench.outcomes import Labels, Survival
from fedbench.outcomes.survival import TIME
from fedbench.runtimes.lockstep import together

_PERIODS = 4


class SiteModel(NamedTuple):
    """The final model in one site's rows."""

    outputs: np.ndarray
    completed: Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]] | None = None
    """Yields the default fit's (rows, slopes) terms and its outputs, in each table that imputation completed."""

    def tables(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """Return `completed`'s tables. Any other model has one, whose only term is its output."""
        return self.completed() if self.completed else [(self.outputs[:, None], self.outputs)]

    @property
    def ratios(self) -> np.ndarray:
        """Each row's hazard ratio, averaged over the tables."""
        return np.mean([hazard_ratios(outputs) for _, outputs in self.tables()], 0)


def site_times(rows: SiteRows, grid: LifeTable) -> SiteTimes:
    return SiteTimes(grid, rows.likelihood.targets, rows.rules.min_count, rows.patients, rows.hides_events)


def _pooled_times(rows: SiteRows, grid: LifeTable) -> SiteTimes:
    """Return a site's part in the pooled table. In one process, neighbours in time may be of different sites."""
    if not (peers := rows.peers):
        return site_times(rows, grid)
    if rows not in peers.places:
        group = [peers.rows[site] for site in sorted(peers.rows)]
        sizes, targets = [len(one.frame) for one in group], np.concatenate([one.likelihood.targets for one in group])
        each = [np.arange(len(one.frame)) if one.patients is None else pd.factorize(one.patients)[0] for one in group]
        patients = np.concatenate(each) * len(group) + np.repeat(np.arange(len(group)), sizes)
        places = SiteTimes(grid, targets, rows.rules.min_count, patients).places
        peers.places.update(zip(group, np.split(places, np.cumsum(sizes)[:-1]), strict=True))
    return replace(site_times(rows, grid), given=peers.places[rows])


def shown_times(rows: SiteRows, grid: LifeTable) -> np.ndarray:
    """Return (2, times): the events and the censorings that a site shows as its own."""
    return np.array((site_times(rows, grid).table() if len(grid.times) else grid)[2:4])


def timed_risks(rows: SiteRows, table: LifeTable, outputs: np.ndarray, baseline: Baseline | None) -> TimedRisks | None:
    """Return the rows' risks by the table's horizon, if the baseline reaches it."""
    if baseline is None or baseline.end < table.horizon:
        return None
    return TimedRisks(site_times(rows, table), baseline.risks(outputs, float(table.horizon)))


def others_baseline(rows: SiteRows, table: LifeTable, model: SiteModel, left_out: np.ndarray) -> Baseline | None:
    """Return nearly the baseline of the other sites under the model without this one, whose outputs are `left_out`."""
    if not table.events.any():
        return None
    others = table.without((own := _pooled_times(rows, table)).with_hazards(model.ratios))
    # A risk set's weighted mean is about that of the patients with events, and both models are 0 at the plain mean.
    change = left_out - model.outputs
    shift = change[own.events].mean() - change.mean() if own.events.any() else 0.0
    return others._replace(hazards=others.hazards * np.exp(shift)).baseline()


def baselines(table: LifeTable) -> dict[str, Baseline]:
    """Return `Fitted.baselines` of the shared model."""
    return {"": found} if (found := table.baseline()) else {}


def own_baselines(rows: SiteRows, site: str, pooled: LifeTable, model: Callable[[], SiteModel]) -> dict[str, Baseline]:
    """Return `Fitted.baselines` of the shared model and of a site's own."""
    if not len(pooled.times):
        return {}
    own = replace(site_times(rows, pooled), withheld=False).with_hazards(model().ratios)
    if rows.hides_events and rows.exact:
        own = _shaped_like(pooled, own, 2 * rows.rules.min_count)
    return baselines(pooled) | ({site: found} if (found := own.baseline()) else {})


def _shaped_like(pooled: LifeTable, own: LifeTable, least: int) -> LifeTable:
    """Return a site's table with its events spread over each of a few periods as the pooled ones are.

    The steps of its baseline then cannot be counted, which would give the events that it withholds.
    """
    expected = pooled.events * own.hazards_at_risk / pooled.hazards_at_risk * (own.at_risk > 0)
    periods = _PERIODS * (pooled.events.cumsum() - pooled.events) // (pooled.events.sum() + 1)
    for run in performance.merged(np.bincount(periods.astype(int), own.events)[:, None], [least]):
        at = (periods >= run.start) & (periods < run.stop)
        expected[at] *= own.events[at].sum() / (expected[at].sum() or 1.0)
    return own._replace(events=expected)


def _expected_events(rows: SiteRows, model: SiteModel, baseline: Baseline) -> np.ndarray:
    """Return each row's cumulative hazard at its own time."""
    reached = np.searchsorted(baseline.times, rows.likelihood.targets[:, TIME], "right")
    return np.append(0.0, baseline.hazards)[reached] * model.ratios


@summed_step(
    "a life table, in which each few neighbours in time share their mean time, so that no count is small",
    "events at each time of the grid",
    "censorings",
    "summed hazard ratios of those patients, blurred",
    of_the_model=True,
)
def LIFE_TABLE(rows: SiteRows, model: SiteModel, *grid: np.ndarray) -> tuple[np.ndarray, ...]:
    return _pooled_times(rows, LifeTable(*grid)).with_hazards(model.ratios)[2:]


@summed_step(
    "what the shared baseline hazard needs of a site that is in no life table",
    "the events that the others' baseline expects of it, rounded up to ten, and those with its excess added",
    of_the_model=True,
)
def UNLISTED(rows: SiteRows, model: SiteModel, *table: np.ndarray) -> tuple[np.ndarray]:
    baseline = LifeTable(*table).baseline()
    assert baseline
    expected = _expected_events(rows, model, baseline).sum()
    excess = rows.likelihood.observed[rows.likelihood.targets[:, TIME] <= baseline.end].sum() - expected
    return ((10 * np.ceil(expected / 10) + np.array([0.0, excess])) * rows.hides_events,)


@summed_step(
    "sums for the test of proportional hazards",
    "Schoenfeld's residuals of each term, weighted by time",
    "information on the model's output, if that is the only term",
    of_the_model=True,
)
def RESIDUALS(rows: SiteRows, model: SiteModel, *table: np.ndarray) -> tuple[np.ndarray, ...]:
    likelihood = rows.likelihood
    weights = proportional.weights_at(LifeTable(*table), likelihood.targets[:, TIME])
    sums = np.mean([proportional.residual_sums(*one, likelihood.targets, weights) for one in model.tables()], 0)
    if model.completed:
        return sums, np.zeros(0)
    return sums, likelihood.derivatives(model.outputs[None, :, None], np.ones((1, 1, 1))).hessian[0]


@summed_step(
    "the subgroups whose counts would give no small count, alone or by subtraction",
    "1 for each such subgroup, in each class of the outcome",
    "patients of each class",
)
def VOUCH(rows: SiteRows, *splits: np.ndarray) -> tuple[np.ndarray, ...]:
    return subgroups.vouches(rows, Splits(*splits)), rows.patients_in(subgroups.classes_of(rows))


@summed_step(
    "sums for the first table, by the class of the outcome",
    "rows, sum and sum of squares of each measurement about its pooled mean",
)
def BY_OUTCOME(rows: SiteRows, entries: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray]:
    return (subgroups.moments_by_class(rows, entries, centres),)


@summed_step(
    "sums over the subgroups for which some site has vouched",
    "each one's rows by class, observed and expected outcomes, and weighted discrimination",
    of_the_model=True,
)
def SUBGROUPS(
    rows: SiteRows, model: SiteModel, entries: np.ndarray, cuts: np.ndarray, judged: np.ndarray, *table: np.ndarray
) -> tuple[np.ndarray]:
    expected = performance.expected_targets(rows.plan.outcome, model.outputs) if len(judged) else None
    if baseline := LifeTable(*table).baseline():
        expected = _expected_events(rows, model, baseline)
    expected = np.zeros(len(rows.frame)) if expected is None else expected
    return (subgroups.subgroup_sums(rows, Splits(entries, cuts), judged, model.outputs, expected),)


class Summaries(NamedTuple):
    table: LifeTable
    subgroups: list[Subgroup]
    moments: dict[int, np.ndarray]
    """By the position of a column of measurements: (classes, 3), which are rows, mean and variance."""
    trends: Trends | None
    coarsened: bool
    """Whether the life tables have other times than the patients' own."""


@dataclass(frozen=True, eq=False)
class Summing:
    """The server's part. With `exact`, all sites are in this process."""

    sites: Sites
    plan: FinalPlan
    counts: Counts
    sums: Sums
    exact: bool

    @cached_property
    def _candidates(self) -> Candidates:
        return Candidates(self.plan, self.counts, self.sums)

    @property
    def _coarsens(self) -> bool:
        return self.sites.rules.min_count > 1 or not self.exact

    @cached_property
    def grid(self) -> LifeTable:
        plan = self.plan
        mean = float(self.sums.means[plan.counted.of_column(len(plan.columns))[0]])
        if not isinstance(plan.outcome, Survival) or not mean > 0:
            return LifeTable.empty()
        horizon = plan.at or life_table.default_horizon(mean)
        if self._coarsens:
            return LifeTable.empty(horizon, life_table.round_times(mean))
        times = [plan.outcome.targets(frame)[:, TIME] for frame in plan.benchmark.dataset.values()]
        return LifeTable.empty(horizon, life_table.own_times(np.concatenate(times)))

    @cached_property
    def allowed(self) -> Splits | None:
        """The subgroups that may be counted. It needs no model, so it can share an exchange with the fit."""
        if isinstance(self.plan.outcome, Labels):
            return None
        vouched, classes = self.sites.total(VOUCH, *self._candidates.splits)
        return self._candidates.allowed(vouched, classes, self.sites.rules, self.exact)

    def life_tables(self, *model: Any) -> tuple[LifeTable, LifeTable]:
        """Return the pooled table, and the one that gives the baseline hazard of all sites.

        In a deployment, the first lacks the sites that withhold their events. The second is scaled to stand for them.
        """
        if not len(self.grid.times):
            return self.grid, self.grid
        table = self.grid.filled(*self.sites.total(LIFE_TABLE, *model, *self.grid))
        if self.exact or not self.sites.hiding or not table.events.any():
            return table, table
        expected, observed = 1 + self.sites.total(UNLISTED, *model, *table)[0] / table.events.sum()
        return table, table.filled(observed * table.events, observed * table.censored, expected * table.hazards)

    def summaries(self, shown: LifeTable, table: LifeTable, found: Inference | None, *model: Any) -> Summaries:
        """Return the further sums, given the two `life_tables`."""
        by_subgroup, moments, trends = together(
            lambda: self._subgroups(table, found, model), self._moments, lambda: self._trends(table, found, model)
        )
        return Summaries(shown, by_subgroup, moments, trends, self._coarsens)

    def _subgroups(self, table: LifeTable, found: Inference | None, model: tuple[Any, ...]) -> list[Subgroup]:
        if self.allowed is None:
            return []
        # The report says of such a term that it sets a few patients apart.
        isolating = found.fit.coding.at[~found.fit.screen.kept] if found else []
        allowed = self.allowed.take(~np.isin(self.allowed.entries, isolating))
        (sums,) = self.sites.total(SUBGROUPS, *model, *allowed, self._candidates.judged_columns(allowed), *table)
        return list(self._candidates.subgroups(allowed, sums))

    @np.errstate(all="ignore")
    def _moments(self) -> dict[int, np.ndarray]:
        at = self._candidates.measured
        if self.allowed is None or self.plan.outcome.in_units or not len(at):
            return {}
        rows, first, second = np.moveaxis(self.sites.total(BY_OUTCOME, at, self.sums.means[at])[0], 2, 0)
        found = np.stack([rows, self.sums.means[at, None] + first / rows, second / rows - (first / rows) ** 2], 2)
        found[self.sites.rules.is_small(rows).any(1)] = np.nan
        return dict(zip(self.plan.counted.column[at].tolist(), found, strict=True))

    def _trends(self, table: LifeTable, found: Inference | None, model: tuple[Any, ...]) -> Trends | None:
        """Return None where the test does not hold: it takes rows to be independent, and needs two times of events."""
        if (table.events > 0).sum() < 2 or self.counts.patients < self.counts.rows:
            return None
        sums, hessian = self.sites.total(RESIDUALS, *model, *table)
        spread = float(np.average(np.square(proportional.weights_at(table, table.times)), 0, table.events))
        if found is None:
            return proportional.trends([], np.zeros((0, 1)), sums, hessian, spread)
        contrasts = np.where(np.isnan(found.coefficients[0, 1:, None]), np.nan, found.contrasts[1:, 1:])
        hessian = found.fit.information.hessian.mean(0)
        return proportional.trends(found.terms, contrasts, sums * found.fit.free.ravel(), hessian, spread)

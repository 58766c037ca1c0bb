"""Subgroups of patients, summed over the sites: their counts by outcome, and how well the model predicts in them.

The server sees a subgroup's counts only if one site vouches for them. That site has, for each outcome, enough patients
who tell the subgroup from every combination of the earlier ones. So no sum or difference of counts is a small count.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from fedbench.final import performance
from fedbench.final.baseline import written
from fedbench.final.counts import Counts, SiteRows, Sums
from fedbench.final.plan import FinalPlan
from fedbench.outcomes import Classes
from fedbench.small_cells import Rules, patients_in

MOST_VOUCHED = 100
"""In a deployment, later subgroups are withheld."""
MOST_COLUMNS, MOST_LEVELS = 15, 8
"""The model is judged in the subgroups of the first so many columns that have at most so many levels."""
_ROWS_TO_VOUCH, _RESAMPLES, _RESAMPLED_EVENTS = 300, 50, 100


class Splits(NamedTuple):
    """Subgroups: the rows in which a counted entry reaches a cut. A column's other rows are its *rest*."""

    entries: np.ndarray
    cuts: np.ndarray

    def members(self, rows: SiteRows) -> np.ndarray:
        """Return (rows, subgroups)."""
        return rows.values[:, self.entries] >= self.cuts

    def take(self, chosen: np.ndarray) -> "Splits":
        return Splits(self.entries[chosen], self.cuts[chosen])


class Subgroup(NamedTuple):
    """A subgroup's performance in all sites' rows. What is withheld is NaN."""

    column: int
    name: str
    by_outcome: np.ndarray
    """The rows of each class of `classes_of`."""
    is_mixed: bool = False
    """Whether it is a rest that also has the rows of withheld subgroups."""
    observed: float = math.nan
    expected: float = math.nan
    """Both are summed over its rows."""
    weight: float = 0.0
    weighted: float = 0.0
    """The sites' inverse variances of discrimination, and their estimates times those, on the scale of pooling."""


def classes_of(rows: SiteRows) -> np.ndarray:
    """Return (rows, classes): an outcome's own, one for a number, or else the rows without an event and with."""
    outcome, observed = rows.plan.outcome, rows.likelihood.observed
    if isinstance(outcome, Classes):
        return observed > 0
    return np.ones((len(observed), 1), bool) if outcome.in_units else np.column_stack([observed == 0, observed != 0])


def is_bounded(plan: FinalPlan) -> bool:
    """Return whether discrimination lies between 0 and 1, and so is pooled on the logit scale."""
    return performance.discrimination_of(plan.outcome) in ("auc", "c_index")


def _round_cut(mean: float, deviation: float) -> float:
    """Return the roundest number near the mean."""
    reach = min(deviation / 2, abs(mean) / 4) if abs(mean) > deviation / 10 else deviation / 2
    roundings = (round(mean, digits) for digits in range(-15, 300))
    return next(cut for cut in roundings if abs(cut - mean) <= reach) + 0.0


@dataclass(frozen=True, eq=False)
class Candidates:
    """The subgroups that the server asks about: levels, gaps, and numbers from about their mean on."""

    plan: FinalPlan
    counts: Counts
    sums: Sums

    @cached_property
    def _of_columns(self) -> list[tuple[str, list[tuple[str, int, float]]]]:
        """The subgroups of each column: the name of its rest, and each other one's name, entry and cut."""
        entries, counts, found = self.plan.counted, self.counts, []
        for position, column in enumerate(self.plan.columns):
            at = entries.of_column(position)
            first, gap = int(at[0]), int(entries.gap[at[0]])
            if column.levels:
                rest = column.levels[counts.ones[at].argmax()]
                levels = zip(column.levels, at.tolist(), strict=True)
                own = [(level, entry, 0.5) for level, entry in levels if level != rest and counts.ones[entry]]
            elif not counts.not_flags[first]:
                rest, own = "0", [("1", first, 0.5)] * bool(counts.ones[first])
            elif variance := self.sums.variances[first]:
                cut = _round_cut(float(self.sums.means[first]), math.sqrt(variance))
                rest, own = f"< {written(cut)}", [(f"≥ {written(cut)}", first, cut)]
            else:
                rest, own = "known", []
            found.append((rest, own + [("unknown", gap, 0.5)] * bool(counts.ones[gap])))
        return found

    @cached_property
    def measured(self) -> np.ndarray:
        """The entries of the columns that are numbers other than 0 and 1."""
        at = np.array([self.plan.counted.of_column(position)[0] for position in range(len(self.plan.columns))], int)
        return at[self.counts.not_flags[at] > 0]

    @cached_property
    def splits(self) -> Splits:
        """Levels come first, since each subgroup must differ from the earlier ones, and a first table needs those."""
        pairs = sorted((one[1:] for _, own in self._of_columns for one in own), key=lambda one: one[0] in self.measured)
        return Splits(np.array([entry for entry, _ in pairs], int), np.array([cut for _, cut in pairs], float))

    def allowed(self, vouched: np.ndarray, classes: np.ndarray, rules: Rules, exact: bool) -> Splits:
        """Return the subgroups whose counts may be summed, from the sum of `vouches` and the patients of each class."""
        if not exact:
            return self.splits.take(((vouched > 0) | (classes == 0)).all(1) & classes.any())
        chosen, columns = rules.is_small(vouched).sum(1) == 0, self.plan.counted.column[self.splits.entries]
        for column in np.unique(columns):
            if rules.is_small(classes - vouched[chosen & (columns == column)].sum(0)).any():
                chosen[columns == column] = False
        return self.splits.take(chosen)

    def judged_columns(self, allowed: Splits) -> np.ndarray:
        columns = np.unique(self.plan.counted.column[allowed.entries]).tolist() * (not self.plan.outcome.shape)
        return np.array([at for at in columns if len(self.plan.columns[at].levels) <= MOST_LEVELS][:MOST_COLUMNS], int)

    def subgroups(self, allowed: Splits, sums: np.ndarray) -> Iterator[Subgroup]:
        """Yield each column's rest and its other subgroups, from the sum of `subgroup_sums`."""
        sent, judged = dict(zip(allowed.entries.tolist(), sums, strict=False)), self.judged_columns(allowed)
        withheld = np.full(sums.shape[1] - 4, math.nan)
        for position, ((rest, own), of_rest) in enumerate(zip(self._of_columns, sums[len(sent) :], strict=True)):
            mixed = any(entry not in sent for _, entry, _ in own)
            each = [(name, sent.get(entry)) for name, entry, _ in own]
            levels = self.plan.columns[position].levels
            each.insert(sum(name in levels[: levels.index(rest)] for name, _ in each) if levels else 0, (rest, of_rest))
            for name, found in each:
                if found is None:
                    yield Subgroup(position, name, withheld)
                else:
                    figures = found[-4:].tolist() if position in judged else ()
                    yield Subgroup(position, name, found[:-4], mixed and found is of_rest, *figures)


def vouches(rows: SiteRows, splits: Splits) -> np.ndarray:
    """Return (subgroups, classes): 1 where this site vouches, or in one process the patients themselves."""
    members, classes = splits.members(rows), classes_of(rows)
    if rows.exact:
        return np.column_stack([rows.patients_in(members & own[:, None]) for own in classes.T])
    found, design = np.zeros((members.shape[1], classes.shape[1])), np.column_stack([np.ones(len(members)), members])
    for kind, own in enumerate(classes.T):
        at = np.flatnonzero(own)
        at = at if rows.patients is None else at[np.unique(rows.patients[at], return_index=True)[1]]
        for subgroup in range(min(members.shape[1], MOST_VOUCHED)):
            inside, outside = (at[members[at, subgroup] == side][:_ROWS_TO_VOUCH] for side in (True, False))
            found[subgroup, kind] = _differs_in_each_fold(
                design[:, : subgroup + 2], inside, outside, rows.rules.min_count
            )
    return found


def _differs_in_each_fold(design: np.ndarray, inside: np.ndarray, outside: np.ndarray, folds: int) -> bool:
    """Return whether the last column is no combination of the others, in each of so many disjoint sets of rows.

    Any combination that includes it is then other than 0 in at least so many rows.
    """
    if min(len(inside), len(outside)) < folds:
        return False
    # Rows that are alike are dealt to different folds.
    rows = design[np.concatenate([inside, outside])]
    rows = rows[np.lexsort(rows.T)]
    for fold in range(folds):
        own = rows[fold::folds]
        if np.abs(own[:, :-1] @ np.linalg.lstsq(own[:, :-1], own[:, -1], 1e-9)[0] - own[:, -1]).max() < 1e-6:
            return False
    return True


def subgroup_sums(
    rows: SiteRows, allowed: Splits, judged: np.ndarray, outputs: np.ndarray, expected: np.ndarray
) -> np.ndarray:
    """Return a row for each subgroup and then for each column's rest: its rows by class, and `Subgroup`'s last four."""
    members, columns = allowed.members(rows), rows.plan.counted.column[allowed.entries]
    every = np.arange(len(rows.plan.columns))
    members = np.column_stack([members, *(~members[:, columns == column].any(1) for column in every)])
    figures = np.zeros((members.shape[1], 4))
    for at in np.flatnonzero(np.isin(np.append(columns, every), judged)):
        own = members[:, at]
        figures[at] = rows.likelihood.observed[own].sum(), expected[own].sum(), *_discrimination(rows, own, outputs)
    return np.column_stack([members.T.astype(float) @ classes_of(rows), figures])


@np.errstate(all="ignore")
def _discrimination(rows: SiteRows, own: np.ndarray, outputs: np.ndarray) -> tuple[float, float]:
    """Return the weight of these rows' discrimination, and the estimate times that. Both are 0 for too few patients."""
    patients = None if rows.patients is None else np.unique(rows.patients[own], return_inverse=True)[1]
    counts = patients_in(classes_of(rows)[own], patients)
    if counts[int(rows.plan.outcome.name == "survival") :].min() < max(
        performance.LEAST_IN_GROUP, rows.rules.min_count
    ):
        return 0.0, 0.0
    given = (rows.plan.outcome, outputs[own], rows.likelihood.targets[own], patients)
    estimate, error = performance.discrimination(*given, _RESAMPLES, _RESAMPLED_EVENTS)
    # All the digits of a share of pairs would give the number of pairs, and so of events.
    estimate = estimate if rows.exact else round(estimate, 3)
    if is_bounded(rows.plan):
        estimate, error = logit(estimate), error / (estimate * (1 - estimate))
    return (error**-2, estimate * error**-2) if np.isfinite([estimate, error, error**-2]).all() else (0.0, 0.0)


def moments_by_class(rows: SiteRows, entries: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return (entries, classes, 3): the rows, and their sum and sum of squares about the entry's centre.

    A deployed site adds to all classes or to none. It counts a gap as a row like the known ones, since the gaps of two
    columns may differ by one patient.
    """
    classes, found = classes_of(rows), np.zeros((len(entries), classes_of(rows).shape[1], 3))
    for position, values in enumerate(rows.values[:, entries].T):
        each = [own & ~np.isnan(values) for own in classes.T]
        present = (known for known, own in zip(each, classes.T, strict=True) if own.any())
        if not rows.exact and (rows.hides_events or not all(_hides_its_patients(rows, values, one) for one in present)):
            continue
        for kind, known in enumerate(each):
            if len(own := values[known] - centres[position]):
                count = len(own) if rows.exact else classes[:, kind].sum()
                found[position, kind] = count * np.array([1, own.mean(), np.square(own).mean()])
    return found


def _hides_its_patients(rows: SiteRows, values: np.ndarray, known: np.ndarray) -> bool:
    """Return whether the mean and variance of the known values leave their counts and each patient's value open."""
    distinct, counts = np.unique(values[known], return_counts=True)
    if not len(distinct):
        return False
    # The counts of up to three values follow from two moments.
    cells = [values == one for one in distinct] if len(distinct) <= 3 else [values != distinct[counts.argmax()]]
    return not rows.rules.is_small(rows.patients_in(np.column_stack(cells) & known[:, None])).any()

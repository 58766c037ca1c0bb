"""The first sums of a final fit: counts of patients, and then the means that those counts allow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
import torch

from fedbench.columns import as_numbers
from fedbench.final.entries import GAP, NUMBER
from fedbench.final.likelihood import Likelihood
from fedbench.final.plan import DROP, FinalPlan
from fedbench.outcomes import Survival
from fedbench.runtimes.refusal import Refusal
from fedbench.small_cells import Rules, patients_in
from fedbench.utils.errors import FedbenchError, listed

LARGEST = 1e15
"""The limit on a value's size. The square of a larger one would not fit into a masked sum."""


class Counts(NamedTuple):
    """Counts at one site, or their sum. From `known` on, there is one for each of the plan's counted entries."""

    rows: Annotated[np.ndarray, "rows"]
    patients: Annotated[np.ndarray, "patients"]
    incomplete: Annotated[np.ndarray, "rows with a gap"]
    dropped: Annotated[np.ndarray, "rows left out for a gap, and for the site's size"]
    informative: Annotated[np.ndarray, "sites, rows and patients that bear on the slopes"]
    sides: Annotated[np.ndarray, "patients with each event, and without"]
    known: Annotated[np.ndarray, "rows with a value"]
    ones: Annotated[np.ndarray, "rows with the value 1"]
    negative: Annotated[np.ndarray, "rows with a value below 0"]
    huge: Annotated[np.ndarray, "rows with a value too large to sum"]
    many: Annotated[np.ndarray, "sites with more than two values"]
    nonzero: Annotated[np.ndarray, "patients with a value other than 0"]
    zero: Annotated[np.ndarray, "patients with the value 0"]
    not_flags: Annotated[np.ndarray, "rows with a value other than 0 and 1"]
    showing: Annotated[np.ndarray, "sites that can show their mean"]
    withholding: Annotated[np.ndarray, "sites that have too few patients to show it"]
    varied: Annotated[np.ndarray, "patients off the site's usual value, for any output and for each"]


class Sums(NamedTuple):
    """The sums of each counted entry, over the sites that may add to it."""

    rows: Annotated[np.ndarray, "rows with a value"]
    values: Annotated[np.ndarray, "sum"]
    within: Annotated[np.ndarray, "sum of squares about the site's mean, unless all values are 0 or 1"]
    between: Annotated[np.ndarray, "the rest of the sum of squares"]
    exposed: Annotated[np.ndarray, "1 where one site could subtract its own sums and be left with a few patients'"]

    @property
    def means(self) -> np.ndarray:
        return self.values / np.maximum(self.rows, 1)

    @property
    def variances(self) -> np.ndarray:
        rows = np.maximum(self.rows, 1)
        return self.within / rows + np.maximum(self.between / rows - self.means**2, 0)


def usual_value(values: np.ndarray) -> float:
    """Return the commonest known value, or NaN if none is known."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    return distinct[counts.argmax()] if len(distinct) else np.nan


def _are_flags(values: np.ndarray) -> np.ndarray:
    """Return the columns that have no value but 0 and 1."""
    return np.all(np.isin(np.nan_to_num(values), (0, 1)), axis=0)


@dataclass(frozen=True, eq=False)
class Peers:
    """What the sites of a fit share if they are in one process."""

    rows: dict[str, "SiteRows"] = field(default_factory=dict)
    places: dict["SiteRows", np.ndarray] = field(default_factory=dict)
    """Their places in the pooled life table."""


@dataclass(frozen=True, eq=False)
class SiteRows:
    """The rows of one site that a final fit uses."""

    plan: FinalPlan
    rules: Rules
    frame: pd.DataFrame
    patients: np.ndarray | None
    """Each row's patient, if some patient has several rows."""
    dropped: tuple[int, int]
    emptied: Sequence[str] = ()
    """The columns whose few values count as gaps."""
    hides_events: bool = False
    """Whether the site withholds all that would give its count of events."""
    peers: Peers | None = field(default=None, repr=False)

    @property
    def exact(self) -> bool:
        """Whether all sites are in one process, where nothing is sent, and only what is published needs protection."""
        return self.peers is not None

    @staticmethod
    def of(plan: FinalPlan, rules: Rules, frame: pd.DataFrame, patients: np.ndarray | None) -> "SiteRows":
        """The default fit leaves out a site below the minimum: its sums are the pooled ones, less those on show."""
        ids = np.arange(len(frame)) if patients is None else np.asarray(patients)
        kept = ~np.isnan(as_numbers(frame, plan.needed)).any(1)
        whole = int(kept.sum())
        if plan.is_default and rules.is_small(len(np.unique(ids[kept]))):
            kept[:] = False
        repeated = len(np.unique(ids[kept])) < kept.sum()
        dropped = (len(frame) - whole, whole - int(kept.sum()))
        frame, patients = frame[kept], ids[kept] if repeated else None
        # One or two measurements enter no sum. Counted as known, they would be the known rows less the summed.
        numbers = as_numbers(frame, plan.columns)
        few = rules.is_small(patients_in(~np.isnan(numbers), patients)) & ~_are_flags(numbers) & plan.is_default
        emptied = [one.name for one in compress(plan.columns, few) if not one.levels]
        return SiteRows(plan, rules, frame.assign(**dict.fromkeys(emptied, np.nan)), patients, dropped, emptied)

    @cached_property
    def likelihood(self) -> Likelihood:
        outcome, formula = self.plan.outcome, self.plan.formula
        offsets = formula.summed_offsets(self.frame) if formula and formula.offsets else None
        return Likelihood.of(outcome, outcome.targets(self.frame), offsets)

    @cached_property
    def values(self) -> np.ndarray:
        """(rows, counted entries)."""
        plan, numbers = self.plan, as_numbers(self.frame, self.plan.described)
        if len(plan.counted.columns) > len(plan.described):
            numbers = np.concatenate([numbers, plan.numbers(self.frame)], 1)
        return plan.counted.values(numbers)

    def patients_in(self, cells: np.ndarray) -> np.ndarray:
        return patients_in(cells, self.patients)

    @cached_property
    def flags(self) -> np.ndarray:
        """The entries that have no value here but 0 and 1."""
        return _are_flags(self.values)

    @property
    def constant(self) -> np.ndarray:
        """The entries that have one value here, or none."""
        return self._variation[0] < 2

    @cached_property
    def few_known(self) -> np.ndarray:
        """The entries that too few patients have a value for."""
        return self.rules.is_small(self.patients_in(~np.isnan(self.values)))

    @cached_property
    def few_unusual(self) -> np.ndarray:
        """The entries in which too few patients differ from a value that the others share."""
        distinct, off, on = self._variation
        few = self.rules.is_small(off) & ((distinct == 2) | (on > 1))
        if formula := self.plan.formula:
            # No site shows the mean of a formula's term, so only one that follows a withheld mean needs the same care.
            variable = self.plan.counted.column - len(self.plan.described)
            few[variable >= 0] &= (formula.sources @ self._of_numbers(few))[variable[variable >= 0]]
        return few

    def _of_numbers(self, marked: np.ndarray) -> np.ndarray:
        """Return the columns that have a marked entry, and a value other than 0 and 1 in it."""
        at = [self.plan.counted.of_column(position)[0] for position in range(len(self.plan.columns))]
        return marked[at] & ~self.flags[at]

    @cached_property
    def withheld_numbers(self) -> set[str]:
        """The names of the measured columns whose mean the site withholds."""
        return {column.name for column in compress(self.plan.columns, self._of_numbers(self.withheld))}

    @property
    def withheld(self) -> np.ndarray:
        """The entries whose mean would tell of single patients."""
        return self.few_known | self.few_unusual

    @cached_property
    def undescribed(self) -> np.ndarray:
        """The entries whose mean, share or count of gaps rests on too few patients, or would give such a one away."""
        entries, is_small = self.plan.counted, self.rules.is_small
        ones, zeros = self.patients_in(self.values == 1), self.patients_in(self.values == 0)
        hidden = np.where(entries.level == NUMBER, self.withheld, self.few_known | is_small(ones))
        hidden |= (entries.level == GAP) & is_small(zeros)
        for column in np.flatnonzero(np.bincount(entries.column, hidden & (entries.level >= 0)) == 1).tolist():
            at = entries.of_column(column)
            hidden[at[np.where(hidden[at] | (ones[at] == 0), np.inf, ones[at]).argmin()]] = True
        return hidden

    @cached_property
    def _variation(self) -> np.ndarray:
        return self._variation_in(np.ones(len(self.frame), bool))

    def _variation_in(self, rows: np.ndarray) -> np.ndarray:
        """Return (3, entries): the distinct values, and the patients off and on the commonest."""
        values, patients = self.values[rows], None if self.patients is None else self.patients[rows]
        distinct = np.array([len(np.unique(one[~np.isnan(one)])) for one in values.T])
        usual = values == np.array(list(map(usual_value, values.T)))
        off, on = patients_in(~usual & ~np.isnan(values), patients), patients_in(usual, patients)
        return np.array([distinct, np.where(distinct == 2, np.minimum(off, on), off), on])

    @cached_property
    def varied(self) -> np.ndarray:
        """(1 + outputs, entries): the patients off the usual value, in the rows that bear on any output and on each."""
        each = (self.likelihood.used, *self.likelihood.informative.T)
        subsets = {one.tobytes(): one for one in each}
        varied = {key: (self._variation if one.all() else self._variation_in(one))[1] for key, one in subsets.items()}
        return np.array([varied[one.tobytes()] for one in each])

    def values_hiding(self, exposed: np.ndarray) -> np.ndarray:
        """Return the values, in which the few patients whom an exposed entry sets apart have the site's usual one."""
        entries, values, used = self.plan.counted, self.values.copy(), self.likelihood.used
        for at in np.flatnonzero((exposed > 0) & self.rules.is_small(self.varied[0])):
            usual = usual_value(self.values[used, at])
            apart = used & ~np.isnan(values[:, at]) & (values[:, at] != usual)
            if entries.level[at] >= 0:
                levels = [one for one in entries.of_column(entries.column[at]) if entries.level[one] >= 0]
                commonest = np.nansum(values[used & ~apart][:, levels], 0).argmax()
                values[np.ix_(apart, levels)] = np.arange(len(levels)) == commonest
            # Three values that all differ have no usual one, and their sum is of enough patients.
            elif self._variation[0, at] == 2 or self._variation[2, at] > 1:
                values[apart, at] = usual
        return values

    def counts(self) -> Counts:
        values, known, likelihood = self.values, ~np.isnan(self.values), self.likelihood
        rows, everyone = likelihood.used, np.ones((len(values), 1), bool)
        used = known & rows[:, None]
        gaps = (self.plan.counted.level == GAP) & (self.plan.counted.column < len(self.plan.columns))
        return Counts(
            rows=np.array(len(values)),
            patients=self.patients_in(everyone)[0],
            incomplete=values[:, gaps].any(1).sum(),
            dropped=np.array(self.dropped),
            informative=np.array([rows.any(), rows.sum(), self.patients_in(rows[:, None])[0]]),
            sides=self.patients_in(likelihood.sides),
            known=known.sum(0),
            ones=(values == 1).sum(0),
            negative=(values < 0).sum(0),
            huge=(np.abs(values) > LARGEST).sum(0),
            many=self._variation[0] > 2,
            nonzero=self.patients_in(used & (values != 0)),
            zero=self.patients_in(used & (values == 0)),
            not_flags=(known & (values != 0) & (values != 1)).sum(0),
            showing=known.any(0) & ~self.withheld,
            withholding=self.undescribed,
            varied=self.varied,
        )

    def sums(self, by_all: np.ndarray, exposed: np.ndarray) -> Sums:
        """Return the sums of the entries whose mean this site shows, and of those to which all sites add."""
        known = ~np.isnan(self.values) & (by_all | ~self.withheld)
        # Counts and the described columns stay true, or their difference from what the site shows would be a patient.
        of_formula = ~self.flags & (self.plan.counted.column >= len(self.plan.described))
        rows, values = known.sum(0), np.where(known, self.values_hiding(exposed * of_formula), 0.0)
        means = values.sum(0) / np.maximum(rows, 1)
        # A flag's squares about the site's own share would be a second equation for the sites' counts.
        within = (np.square(values - means) * known).sum(0) * ~self.flags
        return Sums(rows, rows * means, within, rows * np.where(self.flags, means, means**2), exposed)


def summed_by_all(plan: FinalPlan, rules: Rules, counts: Counts) -> np.ndarray:
    """Return the entries to which a site adds even what it withholds.

    A pooled sum, less the sums that sites show, is the sum of those that withhold theirs. So that must be of enough
    sites, or a mere count.
    """
    is_count = (counts.not_flags == 0) | ((counts.many == 0) & (counts.varied[0] >= rules.min_count))
    by_all = is_count | (counts.withholding >= rules.min_count)
    # A method's model has the mean in the place of each gap, and cannot be saved without it.
    needed = (counts.showing == 0) & (counts.known > 1) & (counts.known < counts.rows)
    return by_all if plan.is_default else by_all | needed


def require_sum_over_rows(likelihood: Likelihood) -> None:
    """Refuse an outside loss in which rows bear on each other, since `Likelihood` differentiates row by row."""
    outcome, targets = likelihood.outcome, torch.tensor(likelihood.targets).double()
    if isinstance(outcome, Survival) or len(targets) < 2:
        return
    outputs = torch.zeros(len(targets), *outcome.shape).double()
    halves = sum(map(outcome.loss, outputs.tensor_split(2), targets.tensor_split(2)))
    if not np.isclose(halves, outcome.loss(outputs, targets)):
        raise Refusal(f"The default fit needs a loss that is a sum over rows. For {outcome.name}, give --method glore.")


def require_values(plan: FinalPlan, frame: pd.DataFrame, silo: str) -> None:
    """Refuse a site's table in which the formula has no value for some patient. The server hears no more than that."""
    used = ~np.isnan(as_numbers(frame, plan.needed)).any(1)
    for cause, rows in plan.formula.faults(frame) if plan.formula else ():
        if count := int((rows & used).sum()):
            raise Refusal(
                f"At site {silo!r}, {cause}, in {count:,} of {len(frame):,} rows. Correct those values, or change the "
                "term, as log(x) to log(x + 1).",
                "The formula has no value for some of its rows. Its own errors.log names the term.",
            )


def require_summable(plan: FinalPlan, counts: Counts) -> None:
    entries = plan.counted
    if huge := [entries.names[at] for at in np.flatnonzero((counts.huge > 0) & (entries.level == NUMBER))]:
        raise FedbenchError(
            f"{listed(list(dict.fromkeys(huge)))} has a value beyond {LARGEST:g}, which no fit can take. Correct that "
            "value, or give the column in a larger unit."
        )
    if not counts.rows:
        by_choice = plan.incomplete == DROP and not (plan.formula and plan.formula.published)
        remedy = "Leave out --incomplete drop." if by_choice else "Leave out the term of that column."
        raise FedbenchError(
            "No rows are left to fit: "
            + ("every site is too small." if not counts.dropped[0] else "every row has a gap. " + remedy)
        )

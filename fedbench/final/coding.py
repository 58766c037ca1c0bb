"""The terms of the default fit, which the server and every site derive alike from the pooled counts and means."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedbench.final.counts import Counts, SiteRows, Sums, summed_by_all, usual_value
from fedbench.final.entries import GAP, NUMBER
from fedbench.final.likelihood import WITH_EVENTS
from fedbench.final.plan import INDICATOR, FinalPlan, against_the_first
from fedbench.small_cells import Rules


@dataclass(frozen=True, eq=False)
class Coding:
    """A term is a counted entry that enough patients vary in. Terms are centred, and numbers are scaled.

    Levels stand against the commonest, with which those that have no term are counted.
    """

    plan: FinalPlan
    rules: Rules
    counts: Counts
    sums: Sums

    @cached_property
    def first(self) -> int:
        """The position of the first variable among the counted columns."""
        return len(self.plan.described) if self.plan.has_formula else 0

    def entries_of(self, variable: int) -> np.ndarray:
        return self.plan.counted.of_column(self.first + variable)

    @cached_property
    def bases(self) -> dict[int, int]:
        """The entry of the commonest level, by variable."""
        each = {at: self.entries_of(at) for at, column in enumerate(self.plan.variables) if column.levels}
        return {variable: int(own[self.counts.nonzero[own].argmax()]) for variable, own in each.items()}

    @cached_property
    def references(self) -> dict[str, str]:
        """The commonest level, by the name of its column."""
        columns, levels = self.plan.variables, self.plan.counted.level
        return {columns[variable].name: columns[variable].levels[levels[at]] for variable, at in self.bases.items()}

    @cached_property
    def candidates(self) -> np.ndarray:
        """The entries that would be terms if enough patients varied in them."""
        entries = self.plan.counted
        wanted = (entries.column >= self.first) & (entries.column < self.first + len(self.plan.variables))
        wanted &= (entries.level != GAP) | ((self.plan.incomplete == INDICATOR) & (self.counts.ones > 0))
        wanted[list(self.bases.values())] = False
        return np.flatnonzero(wanted)

    @cached_property
    def at(self) -> np.ndarray:
        """Each term's entry."""
        return self.candidates[self.counts.varied[0, self.candidates] >= self.rules.min_count]

    @cached_property
    def names(self) -> list[str]:
        return [self.plan.counted.names[at] for at in self.at]

    @cached_property
    def variable(self) -> np.ndarray:
        return self.plan.counted.column[self.at] - self.first

    @cached_property
    def is_number(self) -> np.ndarray:
        return self.plan.counted.level[self.at] == NUMBER

    @cached_property
    def discrete(self) -> np.ndarray:
        """The terms with two values, which tell a cell of patients from the rest."""
        return self.counts.many[self.at] == 0

    @cached_property
    def gaps(self) -> np.ndarray:
        """The patients with a gap in each term."""
        return self.counts.nonzero[self.plan.counted.gap[self.at]] * (self.plan.counted.level[self.at] != GAP)

    @cached_property
    def sparse(self) -> np.ndarray:
        """The other numbers that are absent for a cell of patients: as a 0, or as a gap beside its indicator."""
        absent = self.counts.zero[self.at] + self.gaps * (self.plan.incomplete == INDICATOR)
        return ~self.discrete & (absent >= self.rules.min_count)

    @cached_property
    def centres(self) -> np.ndarray:
        shares = self.counts.ones[self.at] / self.counts.rows
        return np.where(~self.is_number & (self.plan.incomplete == INDICATOR), shares, self.sums.means[self.at])

    @cached_property
    def scales(self) -> np.ndarray:
        spreads = np.sqrt(self.sums.variances[self.at])
        return np.where(self.is_number & (spreads > 0), spreads, 1.0)

    @property
    def variances(self) -> np.ndarray:
        """The variances of the terms as they are fitted."""
        return np.where(self.is_number, 1.0, self.centres * (1 - self.centres))

    @cached_property
    def outcome_scale(self) -> tuple[float, float]:
        """The centre and the unit in which a number is fitted."""
        if not self.plan.outcome.in_units:
            return 0.0, 1.0
        (at,) = self.plan.counted.of_column(len(self.plan.columns))
        return float(self.sums.means[at]), float(np.sqrt(self.sums.variances[at])) or 1.0

    @cached_property
    def outputs(self) -> np.ndarray:
        """The outputs that enough patients have the event of, and enough have not."""
        outcome, (events, others) = self.plan.outcome, self.counts.sides.reshape(2, -1) >= self.rules.min_count
        return (events & (others | (not isinstance(outcome, WITH_EVENTS)))) | outcome.in_units

    @cached_property
    def baseline(self) -> np.ndarray:
        """Marks the commonest class, whose slopes are 0. Other outcomes have none."""
        events = self.counts.sides.reshape(2, -1)[0]
        return (np.arange(len(events)) == events.argmax()) & against_the_first(self.plan.outcome)

    @cached_property
    def free(self) -> np.ndarray:
        """(outputs, terms): the slopes that enough patients bear on."""
        return (self.counts.varied[1:, self.at] >= self.rules.min_count) & (self.outputs & ~self.baseline)[:, None]

    def values(self, rows: SiteRows) -> np.ndarray:
        """Return a site's (rows, terms) in their own units, with NaN for a gap and for what may enter no sum."""
        values, is_flag = rows.values_hiding(self.sums.exposed)[:, self.at], self.plan.counted.level[self.at] == GAP
        # The pooled sums, less those that the other sites show, would give these patients' values.
        values[:, rows.few_known[self.at] & self.is_number & ~self.discrete] = np.nan
        alone = rows.few_unusual[self.at] & ~summed_by_all(self.plan, self.rules, self.counts)[self.at] & ~self.discrete
        # So few gaps must look like any other patient's value, or they would form a cell of their own.
        stray = (self.gaps < self.rules.min_count) & (self.discrete | self.sparse) & ~is_flag
        for term in np.flatnonzero(alone | stray):
            column = values[:, term]
            unknown = np.isnan(column)
            replaced = (alone[term] & ~unknown) | (stray[term] & unknown)
            if not self.is_number[term]:
                column[replaced] = 0.0
            elif not unknown.all():
                column[replaced] = usual_value(column)
        return values

    def standardized(self, values: np.ndarray) -> np.ndarray:
        """Return the terms as they are fitted. Beside indicators, a gap is the mean, or no level."""
        if self.plan.incomplete == INDICATOR:
            values = np.where(np.isnan(values), np.where(self.is_number, self.centres, 0.0), values)
        return (values - self.centres) / self.scales

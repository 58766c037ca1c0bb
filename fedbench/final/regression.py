"""The model of the default fit, as it is saved, and as it predicts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedbench.final import imputation
from fedbench.final.coding import Coding
from fedbench.final.counts import Counts
from fedbench.final.entries import GAP, NUMBER, Entries
from fedbench.final.plan import FinalPlan, has_intercept


@dataclass(frozen=True)
class Regression:
    """A linear model in its columns' own units, with the model that fills a new patient's gaps."""

    terms: list[str]
    references: dict[str, str]
    """The level of each column that the others stand against."""
    intercepts: list[float]
    """Of each output, averaged over the sites. For survival, it gives the average patient a hazard ratio of 1."""
    slopes: list[list[float]]
    means: list[float]
    covariance: list[list[float]]
    """Of the terms, within sites."""
    incomplete: str

    def outputs(self, plan: FinalPlan, frame: pd.DataFrame, intercepts: Sequence[float] | None = None) -> np.ndarray:
        """Return (rows, *outcome.shape), such as logits. They are NaN where a formula meets a gap."""
        numbers = plan.numbers(frame)
        slopes = np.reshape(self.slopes, (len(self.intercepts), -1))
        outputs = self.filled(plan, numbers) @ slopes.T + np.asarray(
            self.intercepts if intercepts is None else intercepts
        )
        if plan.has_formula:
            outputs[np.isnan(numbers).any(1)] = np.nan
        return outputs.reshape(len(frame), *plan.outcome.shape)

    def filled(self, plan: FinalPlan, numbers: np.ndarray) -> np.ndarray:
        """Return (rows, terms). A gap without a term of its own gets its mean given the row's other values."""
        entries, means = Entries(plan.variables), np.array(self.means)
        at = np.array([entries.names.index(term) for term in self.terms], int)
        values, flagged = entries.values(numbers)[:, at], np.isin(entries.gap[at], at) & (entries.level[at] != GAP)
        values = np.where(np.isnan(values) & flagged, np.where(entries.level[at] == NUMBER, means, 0.0), values)
        return means + imputation.expected(values - means, np.reshape(self.covariance, (len(at), len(at))))


class Solution(NamedTuple):
    """The default fit in its standardized terms, as the sites get it."""

    kept: np.ndarray
    intercepts: np.ndarray
    slopes: np.ndarray
    means: np.ndarray
    covariance: np.ndarray
    infinite: np.ndarray
    """Whether a patient with the commonest values has an infinite output, and then whether each term's slope is."""

    def regression(self, coding: Coding) -> Regression:
        plan, kept, scales = coding.plan, self.kept, coding.scales
        assert plan.incomplete
        return Regression(
            list(compress(coding.names, kept)),
            coding.references,
            self.in_units(coding, self.intercepts).tolist(),
            (self.slopes * coding.outcome_scale[1] / scales)[:, kept].tolist(),
            (coding.centres + scales * self.means)[kept].tolist(),
            (self.covariance * np.outer(scales, scales))[np.ix_(kept, kept)].tolist(),
            plan.incomplete,
        )

    def without_support(self, coding: Coding) -> tuple[dict[str, list[str]], list[str]]:
        """Return `Fitted.unsupported` and `Fitted.separated`."""
        unsupported, separated = without_support(coding.plan, coding.counts, coding.names, self.infinite)
        for name, value in _without_a_term(coding):
            unsupported.setdefault(name, []).append(value)
        return unsupported, separated

    def in_units(self, coding: Coding, intercepts: np.ndarray) -> np.ndarray:
        """Return these intercepts of the standardized model as those of the model in the columns' own units."""
        level, unit = coding.outcome_scale
        if not has_intercept(coding.plan.outcome):
            intercepts = -self.slopes @ self.means
        return level + unit * (intercepts - self.slopes @ (coding.centres / coding.scales))


def _without_a_term(coding: Coding) -> Iterator[tuple[str, str]]:
    """Yield the columns' values that would pass for the commonest, as too few patients gave them a term.

    A column that is constant within every site is not among them. It is no part of the model, for any patient.
    """
    entries, counts, least = coding.plan.counted, coding.counts, coding.rules.min_count
    for at in np.setdiff1d(coding.candidates, coding.at) if not coding.plan.has_formula else ():
        column, level = entries.columns[entries.column[at]], entries.level[at]
        if level >= 0 and (counts.nonzero[at] < least or entries.column[at] in coding.variable):
            yield column.name, column.levels[level]
        elif level == NUMBER and not counts.not_flags[at]:
            fewer, more = sorted((counts.nonzero[at], counts.zero[at]))
            if fewer < least <= more:
                yield column.name, str(int(counts.nonzero[at] == fewer))


def commonest_values(plan: FinalPlan, counts: Counts, means: np.ndarray) -> dict[str, float]:
    """Return, by name, the counted entries of a patient with each column's commonest level, or its mean."""
    entries, values = plan.counted, np.where(counts.not_flags == 0, np.round(means), means)
    for position, column in enumerate(entries.columns):
        if column.levels:
            at = entries.of_column(position)
            values[at] = at == at[counts.ones[at].argmax()]
    return dict(zip(entries.names, np.where(entries.level == GAP, 0.0, values).tolist(), strict=True))


def without_support(
    plan: FinalPlan, counts: Counts, terms: Sequence[str], marks: np.ndarray
) -> tuple[dict[str, list[str]], list[str]]:
    """Return what infinite slopes leave without a prediction. `marks` are as `Solution.infinite`, for these terms."""
    infinite = list(compress(terms, marks[1:]))
    entries, unsupported = plan.counted, dict[str, list[str]]()
    if infinite and (marks[0] or plan.has_formula):
        return {}, infinite
    for at in map(entries.names.index, infinite):
        column, level = entries.columns[entries.column[at]], entries.level[at]
        if level == NUMBER and counts.not_flags[at]:
            return {}, infinite
        rarer = str(int(counts.ones[at] <= counts.known[at] / 2))
        value = "" if level == GAP else rarer if level == NUMBER else column.levels[level]
        unsupported.setdefault(column.name, []).append(value)
    return unsupported, []

"""The model of the default fit, as it is saved, and as it predicts. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from fedbench.columns import Column, as_numbers
from fedbench.final import imputation
from fedbench.final.entries import GAP, NUMBER, Entries
from fedbench.final.formulas.model_formula import ModelFormula


class Variables(Protocol):
    """What a regression needs of a fit's plan, or of a saved model. `FinalPlan` explains each."""

    @property
    def outcome(self) -> Any: ...

    @property
    def has_formula(self) -> bool: ...

    @property
    def variables(self) -> tuple[Column, ...]: ...

    def numbers(self, frame: pd.DataFrame) -> np.ndarray: ...


@dataclass(frozen=True)
class Regression:
    """A linear model in its columns' own units, with the model that fills a new patient's gaps."""

    terms: list[str]
    references: dict[str, str]
    """The level of each column that the others stand against."""
    intercepts: list[float]
    """The intercept of each output, averaged over the sites.

    For survival, it gives the average patient a hazard ratio of 1.
    """
    slopes: list[list[float]]
    means: list[float]
    covariance: list[list[float]]
    """The covariance of the terms, within sites."""
    incomplete: str
    formula: ModelFormula | None = None
    """The user's, with its knots and centres."""

    def outputs(self, plan: Variables, frame: pd.DataFrame, intercepts: Sequence[float] | None = None) -> np.ndarray:
        """Return (rows, *outcome.shape), such as logits. They are NaN where a term has no value, and gets none."""
        numbers = (self.formula or plan).numbers(frame)
        if self.formula:
            gaps, offsets = np.isnan(as_numbers(frame, self.formula.needed)), self.formula.summed_offsets(frame)
        else:
            gaps, offsets = np.isnan(numbers) & plan.has_formula, np.zeros(len(frame))
        lost = gaps.any(1) | np.isinf(numbers).any(1) | np.isinf(offsets)
        slopes = np.reshape(self.slopes, (len(self.intercepts), -1))
        outputs = self.filled(plan, np.where(lost[:, None], 0.0, numbers)) @ slopes.T + offsets[:, None]
        outputs += self.intercepts if intercepts is None else intercepts
        outputs[lost] = np.nan
        return outputs.reshape(len(frame), *plan.outcome.shape)

    def filled(self, plan: Variables, numbers: np.ndarray) -> np.ndarray:
        """Return (rows, terms). A gap without a term of its own gets its mean given the row's other values."""
        entries, means = Entries((self.formula or plan).variables), np.array(self.means)
        at = np.array([entries.names.index(term) for term in self.terms], int)
        values, flagged = entries.values(numbers)[:, at], np.isin(entries.gap[at], at) & (entries.level[at] != GAP)
        values = np.where(np.isnan(values) & flagged, np.where(entries.level[at] == NUMBER, means, 0.0), values)
        return means + imputation.expected(values - means, np.reshape(self.covariance, (len(at), len(at))))

"""The covariates from which a model's terms are computed, on the scales on which imputation takes them to be normal.

A level's indicator and a cut-off are drawn as numbers, and multiplied out as such. Were they drawn as 0 or 1, two
completed tables could differ in one patient, and their sums by that patient's record.
"""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fedbench.final.coding import Coding
from fedbench.final.counts import SiteRows, summed_by_all, usual_value
from fedbench.final.formulas.expressions import OF_POSITIVES, ColumnEvaluator, called, column_name, columns_in, within
from fedbench.final.formulas.factors import Factor
from fedbench.final.formulas.model_formula import ModelFormula, main_effects
from fedbench.utils.errors import FedbenchError

_MADE_UP_ROWS = 400
# Of all patients. Up to this share, gaps that are filled once, or between two levels, hardly shrink an interaction.
_NEGLIGIBLE = 0.05
# A site chooses a column's scale by its own values if it has this many, and takes the logarithm for this gain in the
# log-likelihood. Otherwise it takes the logarithm from this coefficient of variation on.
_ENOUGH_VALUES, _GAIN, _SKEWED = 30, 2.0, 0.5


class Covariate(NamedTuple):
    node: ast.expr
    level: float | None = None
    """The value of the node, if this is its indicator."""

    @property
    def key(self) -> tuple[str, float | None]:
        return ast.dump(self.node), self.level

    def values(self, evaluate: ColumnEvaluator) -> np.ndarray:
        x = evaluate(self.node)
        return x if self.level is None else np.where(np.isnan(x), np.nan, x == self.level)


def _is_of_positives(node: ast.expr) -> bool:
    return called(node) in OF_POSITIVES or (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div))


def _parts(node: ast.expr, whole: set[str] | None) -> Iterator[ast.expr]:
    """Yield the columns and cut-offs in a node. Its logarithms, roots and ratios stay whole: all, or those named."""
    stays = _is_of_positives(node) and not any(isinstance(one, ast.Compare) for one in within(node))
    if isinstance(node, ast.Name | ast.Compare) or (stays and (whole is None or ast.dump(node) in whole)):
        yield from [node] * bool(columns_in(node))
        return
    for part in node.args[:1] if isinstance(node, ast.Call) else ast.iter_child_nodes(node):
        if isinstance(part, ast.expr):
            yield from _parts(part, whole)


def _indicators(factor: Factor) -> list[Covariate]:
    """Return those of all levels but the one with the lowest code, whichever is the reference."""
    return [Covariate(factor.node, code) for code in sorted(factor.codes)[1:]]


def covariates_of(formula: ModelFormula) -> list[Covariate]:
    """Return the columns, levels and cut-offs. A logarithm or a ratio stands for columns that enter in no other way."""
    numbers = [one.node for one in formula.factors if one.kind != "levels"]
    largest = {ast.dump(part): set(columns_in(part)) for node in numbers for part in _parts(node, None)}
    whole = {key for key, own in largest.items() if sum(bool(own & other) for other in largest.values()) == 1}
    found = [Covariate(part) for node in numbers for part in _parts(node, whole)]
    found += [one for factor in formula.factors for one in _indicators(factor)]
    return list({one.key: one for one in found}.values())


def require_compatible(coding: Coding, is_drawn: np.ndarray, fewest_drawn: int, filled_once: Mapping[int, int]) -> None:
    """Refuse a formula that imputation would bias.

    `is_drawn` marks terms. `filled_once` has, by variable, the patients whose gaps are alike in all completed tables.
    """
    plan, gaps = coding.plan, coding.counts.nonzero[coding.plan.counted.gap]
    if not (formula := plan.formula):
        return
    for at, patients in filled_once.items():
        if formula.sources[at].sum() > 1 and patients > max(_NEGLIGIBLE * coding.counts.patients, fewest_drawn):
            raise FedbenchError(
                f"The gaps in {formula.variables[at].name} lie in cells of too few patients to be imputed without "
                "showing their records. Take fewer terms or levels, or give --incomplete drop."
            )
    measured, cut = set[str](), set[str]()
    for node, level in covariates_of(formula):
        (cut if level is not None or isinstance(node, ast.Compare) else measured).update(columns_in(node))
    for at, column in enumerate(formula.columns):
        reads, entry = formula.sources[:, at], plan.counted.of_column(at)[0]
        if gaps[entry] < fewest_drawn or not (reads[coding.variable] & is_drawn).any():
            continue
        if column.name in measured & cut:
            raise FedbenchError(
                f"{column.name} has gaps, and the formula takes both its value and a cut-off or level of it, which "
                "imputation cannot keep in step. Keep one of the two, or give --incomplete drop."
            )
        is_category, interacts = column.name in cut or not coding.counts.many[entry], formula.sources[reads].sum(1) > 1
        if is_category and interacts.any() and gaps[entry] > _NEGLIGIBLE * coding.counts.patients:
            raise FedbenchError(
                f"{column.name} enters an interaction as a category, and has gaps in over {_NEGLIGIBLE:.0%} of the "
                "patients. Imputing those would shrink the interaction. Give --incomplete drop."
            )
        if reads.sum() > 1 and not plan.imputes_compatibly:
            raise FedbenchError(
                f"{column.name} has gaps and enters several terms, which imputation would flatten for an outcome that "
                f"is not built in, as {plan.outcome.name} is. Give --incomplete drop."
            )


@dataclass(frozen=True)
class _Given(ColumnEvaluator):
    """Computes expressions from the values of covariates."""

    given: Mapping[tuple[str, float | None], np.ndarray]

    def __call__(self, node: ast.expr) -> Any:
        found = self.given.get(Covariate(node).key)
        return super().__call__(node) if found is None else found

    def basis(self, factor: Factor) -> np.ndarray:
        if factor.kind != "levels":
            return factor.basis(self)
        others = {one.level: self.given[one.key] for one in _indicators(factor)}
        return np.column_stack([others.get(code, 1 - sum(others.values())) for code in factor.codes])


@dataclass(frozen=True, eq=False)
class Covariates:
    """One site's covariates, centred and scaled by about their pooled means and standard deviations."""

    coding: Coding
    rows: SiteRows

    @cached_property
    def _formula(self) -> ModelFormula:
        return self.coding.plan.formula or main_effects(self.coding.plan.columns)

    @cached_property
    def _each(self) -> list[Covariate]:
        return covariates_of(self._formula)

    @cached_property
    def _entries(self) -> dict[str, np.ndarray]:
        plan = self.coding.plan
        return {column.name: plan.counted.of_column(at) for at, column in enumerate(plan.columns)}

    @cached_property
    def _evaluator(self) -> ColumnEvaluator:
        """The formula's evaluator, without the values that `Coding.values` keeps out of all sums."""
        evaluate, coding, rows = self._formula.evaluator(self.rows.frame), self.coding, self.rows
        values, by_all = dict(evaluate.values), summed_by_all(coding.plan, coding.rules, coding.counts)
        for name in rows.withheld_numbers:
            (at,), own = self._entries[name], values[name]
            if rows.few_known[at]:
                values[name] = own * np.nan
            elif not by_all[at]:
                values[name] = 0 * own + usual_value(own)
        return replace(evaluate, values=values)

    @cached_property
    def _own(self) -> np.ndarray:
        return np.column_stack([one.values(self._evaluator) for one in self._each])

    @cached_property
    def _made_up(self) -> np.ndarray:
        """The covariates of patients whose columns have the pooled means and variances."""
        counts, sums, random, values = self.coding.counts, self.coding.sums, np.random.RandomState(0), {}
        for name, at in self._entries.items():
            mean, variance, noise = sums.means[at[0]], sums.variances[at[0]], random.standard_normal(_MADE_UP_ROWS)
            if len(at) > 1:
                shares = counts.ones[at] + 1.0
                values[name] = 1.0 * random.choice(len(at), _MADE_UP_ROWS, p=shares / shares.sum())
            elif counts.negative[at[0]] or mean <= 0:
                values[name] = mean + noise * variance**0.5
            else:
                square = np.log1p(variance / mean**2)
                values[name] = mean * np.exp(noise * square**0.5 - square / 2)
        made_up = np.column_stack([one.values(replace(self._evaluator, values=values)) for one in self._each])
        return np.where(np.isfinite(made_up), made_up, 0.0)

    @cached_property
    def _bounded(self) -> np.ndarray:
        """The columns that are never below 0, and that the formula takes a logarithm or a root of, or divides by."""
        parts = [one for factor in self._formula.factors for one in within(factor.node) if _is_of_positives(one)]
        names = {name for part in parts for name in columns_in(part)}
        names = {name for name in names if not self.coding.counts.negative[self._entries[name]].any()}
        return np.array([isinstance(node, ast.Name) and column_name(node) in names for node, _ in self._each])

    @cached_property
    def _logged(self) -> np.ndarray:
        """The covariates that are drawn as their logarithm."""
        logged = np.zeros(len(self._each), bool)
        for at, (one, own, made_up) in enumerate(zip(self._each, self._own.T, self._made_up.T, strict=True)):
            known, entries = own[~np.isnan(own)], [self._entries[name][0] for name in columns_in(one.node)]
            if (known <= 0).any() or (made_up <= 0).any() or self.coding.counts.zero[entries].any():
                continue
            if len(known) < _ENOUGH_VALUES or not np.ptp(known):
                logged[at] = made_up.std() > _SKEWED * made_up.mean()
            else:
                logged[at] = len(known) * np.log(known.std() / np.log(known).std()) - np.log(known).sum() > _GAIN
            logged[at] |= self._bounded[at]
        return logged

    def _on_scale(self, values: np.ndarray) -> np.ndarray:
        return np.log(values, out=values.copy(), where=self._logged)

    @cached_property
    def _units(self) -> tuple[np.ndarray, np.ndarray]:
        made_up = self._on_scale(self._made_up)
        return made_up.mean(0), np.where(np.ptp(made_up, 0) > 0, made_up.std(0), 0.5)

    @cached_property
    def values(self) -> np.ndarray:
        """(rows, covariates), with NaN for a gap."""
        return (self._on_scale(self._own) - self._units[0]) / self._units[1]

    @cached_property
    def gaps(self) -> np.ndarray:
        """The most patients of all sites who lack one of a covariate's columns, for each covariate."""
        gaps = self.coding.counts.nonzero[self.coding.plan.counted.gap]
        return np.array([max(gaps[self._entries[name][0]] for name in columns_in(one.node)) for one in self._each])

    @cached_property
    def in_terms(self) -> np.ndarray:
        """(terms, covariates): whether a term reads a column of that covariate."""
        names = [column.name for column in self._formula.columns]
        reads = np.array([np.isin(names, columns_in(one.node)) for one in self._each])
        return self._formula.sources[self.coding.variable] @ reads.T

    @np.errstate(all="ignore")
    def terms(self, values: np.ndarray) -> np.ndarray:
        """Return the (..., terms), as they are fitted, of (..., covariates). Not all need be finite."""
        flat = values.reshape(-1, len(self._each)) * self._units[1] + self._units[0]
        flat[:, self._logged] = np.exp(flat[:, self._logged])
        flat[:, self._bounded] = np.maximum(flat[:, self._bounded], 0.0)
        given = {one.key: own for one, own in zip(self._each, flat.T, strict=True)}
        evaluate, entries = _Given(self._evaluator.columns, {}, self._formula.learned, given), []
        bases = {one: evaluate.basis(one) for one in self._formula.factors}
        for product in self._formula.products:
            terms = product.multiplied([bases[one] for one in product.factors])
            # As in `Entries`: a category starts with its reference, and each variable ends with its gaps' indicator.
            for own in [[1 - terms.sum(1), *terms.T]] if product.has_levels else terms.T[:, None]:
                entries += [*own, None]
        chosen = np.column_stack([entries[at] for at in self.coding.at - self.coding.entries_of(0)[0]])
        return ((chosen - self.coding.centres) / self.coding.scales).reshape(*values.shape[:-1], chosen.shape[1])

    @cached_property
    def constant(self) -> np.ndarray:
        """(rows, terms): where no draw changes a term, as none changes age:treated in an untreated patient."""
        one, other = (self.terms(np.nan_to_num(self.values, nan=value)) for value in (0.3, 0.7))
        return one == other

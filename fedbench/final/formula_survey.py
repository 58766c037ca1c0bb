"""The sums that come before a fit with a formula: they check that it sets no patients apart, and place its knots.

Counts come first. No sum here holds an outcome, or joins columns that no term joins.
"""

from dataclasses import replace
from itertools import compress

import numpy as np

from fedbench.final.counts import SiteRows
from fedbench.final.formulas import splines
from fedbench.final.formulas.expressions import columns_in
from fedbench.final.formulas.isolation import CODES, Family, Isolation, Partition
from fedbench.final.formulas.model_formula import ModelFormula
from fedbench.final.likelihood import inverse_of
from fedbench.final.plan import FinalPlan
from fedbench.final.steps import Sites, summed_step
from fedbench.outcomes import Counts, Survival
from fedbench.utils.errors import FedbenchError

MOST_LEVERAGE = 0.95
"""The largest share that one patient may have in the sum of squares of any combination of a family's terms."""
MOST_SPREAD = 10.0
"""The limit on an offset's or a published model's standard deviation, on the scale of the logit or the logarithm."""
_MOST_CELLS, _MOST_WIDTH = 100_000, 200
# At a site with this many rows, one row with this share of the expected events is no accident.
_MANY_ROWS, _NEARLY_ALL = 30, 0.99


def _formula(rows: SiteRows) -> ModelFormula:
    assert rows.plan.formula
    return rows.plan.formula


def _isolation(formula: ModelFormula, is_coded: np.ndarray) -> Isolation:
    return Isolation(formula, frozenset(column.name for column in compress(formula.columns, is_coded)))


def _arguments(rows: SiteRows) -> np.ndarray:
    """Return (to learn, rows): what gets knots or a centre, with NaN where it may enter no sum."""
    formula, withheld = _formula(rows), rows.withheld_numbers
    evaluate, found = formula.evaluator(rows.frame), np.full((len(formula.to_learn), len(rows.frame)), np.nan)
    for at, one in enumerate(formula.to_learn):
        if withheld.isdisjoint(columns_in(one.argument)):
            found[at] = evaluate(one.argument)
    return found


def _complete(rows: SiteRows, family: Family) -> tuple[np.ndarray, np.ndarray]:
    """Return which rows may enter a family's sums, and their values."""
    values = family.values(_formula(rows).evaluator(rows.frame))
    known = ~np.isnan(values).any(1) & rows.withheld_numbers.isdisjoint(family.columns)
    return known, values[known]


def _given(rows: SiteRows) -> np.ndarray:
    """Return the part of each row's output that is not fitted."""
    formula = _formula(rows)
    return formula.summed_offsets(rows.frame) + (formula.numbers(rows.frame)[:, 0] if formula.published else 0.0)


@summed_step(
    "counts, by which the server tells a formula's codes from its measurements",
    "rows with a value other than 0, 1 and 2, in each of the formula's columns",
    "patients with a value, rows with 0, and rows below 0, in what gets knots or a centre",
)
def formula_kinds(rows: SiteRows) -> tuple[np.ndarray, np.ndarray]:
    values, arguments = np.array(list(_formula(rows).evaluator(rows.frame).values.values())), _arguments(rows)
    signs = [rows.patients_in(~np.isnan(arguments).T), (arguments == 0).sum(1), (arguments < 0).sum(1)]
    return (~np.isnan(values) & ~np.isin(values, CODES)).sum(1), np.array(signs)


@summed_step(
    "counts of patients in the cells that the formula cuts out",
    "patients in each cell: of all rows, and of those that bear on the slopes",
)
def formula_cells(rows: SiteRows, is_coded: np.ndarray, stage: np.ndarray) -> tuple[np.ndarray]:
    evaluate, counts = _formula(rows).evaluator(rows.frame), [np.zeros((2, 0))]
    patients = np.arange(len(rows.frame)) if rows.patients is None else np.unique(rows.patients, return_inverse=True)[1]
    for partition in _isolation(_formula(rows), is_coded).stages[int(stage)]:
        cells, size = partition.cells(evaluate), partition.size
        each = (np.unique((patients * size + cells)[(cells >= 0) & own]) % size for own in (True, rows.likelihood.used))
        counts.append(np.array([np.bincount(one, minlength=size) for one in each]))
    return (np.concatenate(counts, 1),)


@summed_step("sums for a formula's knots and centres", "rows, sum and sum of squares of what gets them")
def formula_moments(rows: SiteRows, scales: np.ndarray) -> tuple[np.ndarray]:
    each = (splines.on_scale(x[~np.isnan(x)], scale) for x, scale in zip(_arguments(rows), scales, strict=True))
    return (np.array([(len(x), x.sum(), x @ x) for x in each]),)


@summed_step(
    "sums by which the server checks that no curve of the formula singles out a patient",
    "products of the terms that are functions of the same columns",
    "rows, and sum of squares about this site's mean, of the offset or the published model's output",
    "1 if one row here has nearly all the events that those lead to expect",
)
def formula_products(rows: SiteRows, is_coded: np.ndarray) -> tuple[np.ndarray, ...]:
    families = (_complete(rows, family)[1] for family in _isolation(_formula(rows), is_coded).families)
    given = _given(rows) if len(rows.frame) else np.zeros(1)
    by_rate = isinstance(rows.plan.outcome, Counts | Survival) and len(given) >= _MANY_ROWS
    return (
        np.concatenate([np.zeros(0), *((x.T @ x).ravel() for x in families)]),
        np.array([len(rows.frame), len(given) * given.var() * (not rows.withheld_numbers)]),
        np.array(by_rate and np.exp(given - given.max()).sum() * _NEARLY_ALL < 1),
    )


@summed_step("flags of a formula's curves that single out a patient", "1 for each set of terms that does so here")
def formula_leverage(rows: SiteRows, is_coded: np.ndarray, *inverses: np.ndarray) -> tuple[np.ndarray]:
    flags = []
    for family, inverse in zip(_isolation(_formula(rows), is_coded).families, inverses, strict=True):
        known, x = _complete(rows, family)
        patients = (
            np.arange(len(x)) if rows.patients is None else np.unique(rows.patients[known], return_inverse=True)[1]
        )
        suspects = np.flatnonzero(np.bincount(patients, ((x @ inverse) * x).sum(1)) > MOST_LEVERAGE)
        own = (x[patients == one] for one in suspects)
        flags.append(any(np.linalg.eigvals(inverse @ one.T @ one).real.max() > MOST_LEVERAGE for one in own))
    return (np.array(flags),)


def surveyed(sites: Sites, plan: FinalPlan) -> tuple[Sites, FinalPlan]:
    """Return the sites and the plan with the formula's knots and centres, unless it sets a few patients apart."""
    if not (formula := plan.formula):
        return sites, plan
    sites, guarded = replace(sites, learned=formula.stand_ins), sites.rules.min_count > 1
    measured, signs = sites.total(formula_kinds)
    is_coded = (measured == 0) & [not column.levels for column in formula.columns]
    isolation = _isolation(formula, is_coded)
    for stage, partitions in enumerate(isolation.stages if guarded else ()):
        _require_large_cells(sites, partitions, is_coded, stage)
    if formula.to_learn:
        sites = replace(sites, learned=_learned(sites, formula, signs))
    if guarded and (isolation.families or formula.offsets or formula.published):
        _require_no_spike(sites, plan, isolation.families, is_coded)
    return sites, plan.with_learned(sites.learned)


def _require_large_cells(sites: Sites, partitions: list[Partition], is_coded: np.ndarray, stage: int) -> None:
    sizes = [one.size for one in partitions]
    if sum(sizes) > _MOST_CELLS:
        raise FedbenchError(f"The formula cuts the patients into over {_MOST_CELLS:,} cells. Take fewer interactions.")
    (counts,) = sites.total(formula_cells, is_coded, stage)
    for partition, own in zip(partitions, np.split(counts, np.cumsum(sizes)[:-1], 1), strict=True):
        if ((own > 0) & (own < (least := partition.multiple * sites.rules.min_count))).any():
            raise FedbenchError(
                f"{partition.name} sets fewer than {least} patients apart, and sums over so few would be their "
                "records. Leave the term out, merge its rare levels, or move its cut-off."
            )


def _learned(sites: Sites, formula: ModelFormula, signs: np.ndarray) -> tuple[float, ...]:
    """Return the numbers for `ModelFormula.with_learned`."""
    patients, zeros, negative = signs
    is_spline = np.array([one.knot_count > 0 for one in formula.to_learn])
    scales = np.where((negative > 0) | ~is_spline, splines.PLAIN, np.where(zeros > 0, splines.ROOT, splines.LOG))
    for one, count in zip(formula.to_learn, patients, strict=True):
        if count < sites.rules.min_count:
            raise FedbenchError(f"Too few patients have differing values for {one.name}. Leave the term out.")
    learned: list[float] = []
    for one, scale, (rows, total, squares) in zip(
        formula.to_learn, scales, *sites.total(formula_moments, scales), strict=True
    ):
        mean, variance = total / rows, (squares - total**2 / rows) / max(rows - 1, 1)
        if not variance > 1e-13 * mean**2:
            raise FedbenchError(f"{one.name} has the same value in all patients. Leave the term out.")
        learned += (
            splines.spread_knots(one.knot_count, scale, mean, variance**0.5)
            if one.knot_count
            else [mean, variance**0.5]
        )
    return tuple(map(float, learned))


def _require_no_spike(sites: Sites, plan: FinalPlan, families: list[Family], is_coded: np.ndarray) -> None:
    if wide := [one.name for one in families if one.width > _MOST_WIDTH]:
        raise FedbenchError(f"{wide[0]} has over {_MOST_WIDTH} terms in the same columns. Take fewer.")
    products, (rows, squares), dominated = sites.total(formula_products, is_coded)
    if not plan.outcome.in_units and (dominated or squares > MOST_SPREAD**2 * rows):
        assert plan.formula
        given = "The published model's output" if plan.formula.published else f"The offset {plan.formula.offset}"
        raise FedbenchError(
            f"{given} varies so widely that single patients would decide its sums. Check the units and the extreme "
            "values of its columns. It is on the scale of a logit or a logarithm, as offset(log(years)) is."
        )
    if not families:
        return
    parts = np.split(products, np.cumsum([one.width**2 for one in families])[:-1])
    inverses = [inverse_of(part.reshape(one.width, -1)) for one, part in zip(families, parts, strict=True)]
    if spiked := list(compress(families, *sites.total(formula_leverage, is_coded, *inverses))):
        raise FedbenchError(
            f"One patient alone would decide a coefficient of {spiked[0].name}, whose sums would then be that "
            "patient's record. Take the column's logarithm, or fewer knots or powers, or correct an extreme value."
        )

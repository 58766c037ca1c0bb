"""The names that a study's report gives its outcome, its terms and its counts, and its figures as text."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedbench.benchmarks.own import outcome_name, reading_of
from fedbench.benchmarks.prostate import paper_columns
from fedbench.columns import LABEL, Column
from fedbench.engine.benchmark import Benchmark
from fedbench.final.baseline import written
from fedbench.final.fit import Final
from fedbench.reading.report import counted
from fedbench.report.numbers import fixed

WITHHELD = "withheld"
MIXED = " A row with * also has the patients of its column's withheld rows."
_BUILT_IN_OUTCOMES = {
    **dict.fromkeys(("prostate", "prostate-19", "prostate-synthetic"), "significant prostate cancer"),
    **dict.fromkeys(("heart", "heart-mixed"), "narrowing of a major vessel"),
    **dict.fromkeys(("spc", "spc-synthetic"), "a second primary cancer"),
    **dict.fromkeys(("stroke", "stroke-hospitals"), "death or dependence at six months"),
    "stroke-outcome": "the state at six months",
    **dict.fromkeys(("malaria", "metabric", "tcga-brca", "tcga-pancancer"), "death"),
    "warfarin": "the square root of the weekly dose",
    "brain-injury": "death within six months",
    "gusto": "death within 30 days",
    "immunotherapy": "response",
    "microbiome": "colorectal cancer",
    "brain-age": "age",
}
_BUILT_IN_UNITS = {
    **dict.fromkeys(("tcga-brca", "tcga-pancancer"), "days"),
    **{"metabric": "months", "brain-age": "years", "warfarin": "in mg"},
}
"""The unit of an outcome that is a time or a number. A user's own is in its column's name."""
_PSA_SPLINE = {"psa", "psa_spline_0", "psa_spline_1"}


def outcome_columns(benchmark: Benchmark) -> list[Column]:
    """The outcome's columns, under the names and with the unit that a reader knows them by."""
    name = outcome_name(benchmark) or _BUILT_IN_OUTCOMES.get(benchmark.name, "the outcome")
    first, *others = (replace(one, name=name) if one.name == LABEL else one for one in benchmark.outcome.columns)
    unit = "" if reading_of(benchmark) else _BUILT_IN_UNITS.get(benchmark.name, "")
    return [replace(first, unit=first.unit or unit), *others]


def titled(column: Column) -> str:
    """A column's name, followed by its unit if it has one."""
    return f"{column.name} ({column.unit})" if column.unit else column.name


def predicted(benchmark: Benchmark) -> str:
    """What the model predicts, as the object of a sentence."""
    names = list(map(titled, outcome_columns(benchmark)))
    if benchmark.outcome.name == "survival":
        return f"the hazard of {_BUILT_IN_OUTCOMES.get(benchmark.name, names[1])} over {names[0]}"
    return ", ".join(names)


def with_unit(final: Final, name: str) -> str:
    """A term's or a column's name, followed by the column's unit if it has one."""
    return next((titled(column) for column in final.plan.columns if column.name == name), name)


def fitted_to(final: Final) -> str:
    """Return the count as `540 rows of 90 patients`, or as `90 patients` where each has one row."""
    patients = counted(final.patients, "patient")
    return patients if final.rows == final.patients else f"{counted(final.rows, 'row')} of {patients}"


def rows_word(final: Final) -> str:
    """What the report counts: patients, unless some have several rows."""
    return "patients" if final.rows == final.patients else "rows"


def has_the_papers_terms(final: Final) -> bool:
    """Whether the model has the prostate paper's terms, which no formula defines."""
    return final.plan.features is paper_columns and not final.formula


def spline_terms(final: Final) -> set[str]:
    """The terms of the model's splines. One of them alone means nothing, so it gets no ratio."""
    if has_the_papers_terms(final):
        return _PSA_SPLINE
    products = final.formula.products if final.formula else ()
    return {term for one in products if any(factor.knot_count for factor in one.factors) for term in one.terms}


def subgroup_name(final: Final, column: str, level: str, is_mixed: bool) -> str:
    """Return a subgroup's name, such as `sex = female`, `age ≥ 65` or `age unknown`.

    With no level, it is the column's own name.
    """
    has_levels = any(level in one.levels for one in final.plan.columns if one.name == column)
    name = f"{column} = {level}" if has_levels or level in ("0", "1") else f"{with_unit(final, column)} {level}"
    return name.strip() + " *" * bool(is_mixed)


def time_unit(final: Final) -> str:
    """The unit of a survival time, or else its column's name, which is all that tells it."""
    time = outcome_columns(final.plan.benchmark)[0]
    return time.unit or time.name


def by_the_horizon(final: Final) -> str:
    """Return ` by 365 days` or ` by follow_up = 365`, or nothing for an outcome with no time."""
    if not len((table := final.summaries.table).times):
        return ""
    time, horizon = outcome_columns(final.plan.benchmark)[0], written(float(table.horizon))
    return f" by {horizon} {time.unit}" if time.unit else f" by {time.name} = {horizon}"


def judged_model(final: Final) -> str:
    """Return the name of the model that the calibration groups are of.

    A method has a baseline hazard only for all sites together.
    """
    if final.published:
        return "recalibrated" if len(final.summaries.table.times) else "published"
    return "left out" if any(len(one.groups) for own in final.left_out.values() for one in own) else "apparent"


def model_words(kind: str) -> str:
    """The model that `judged_model` names, in a sentence."""
    return {"left out": "the model without that site", "apparent": "the shared model"}.get(kind, f"the {kind} model")


def interval(figures: np.ndarray, places: int = 3, *, by_least: bool = False) -> str:
    """An estimate with its interval, if it has one, as `aligned` writes them."""
    estimate, low, high = aligned(figures, places, by_least=by_least)
    return estimate + (f" [{low}, {high}]" if np.isfinite(figures[1]) else "")


def aligned(figures: Sequence[float] | np.ndarray, places: int = 3, *, by_least: bool = False) -> list[str]:
    """Figures with equal decimals, at which the largest, or else the least, has `places` significant digits."""
    sizes = [abs(one) for one in figures if np.isfinite(one) and one] or [1.0]
    size = min(sizes) if by_least else max(sizes)
    if size < 1e-6 or max(sizes) >= min(1e9, 1e5 * size):
        return ["" if np.isnan(one) else f"{one:.{places}g}" for one in figures]
    decimals = max(places - 1 - math.floor(math.log10(size)), 0)
    return ["" if np.isnan(one) else f"{round(one, decimals) + 0.0:,.{decimals}f}" for one in figures]


def mean_and_deviation(mean: float, deviation: float) -> str:
    """Return a text such as `137.9 (4.0)`: three digits of the larger figure, and at least two of the deviation."""
    centre, spread = aligned([mean, deviation])
    if len(spread.replace(".", "").lstrip("0")) < 2 and deviation > 1e-6 * abs(mean):
        centre, spread = aligned([mean, deviation], 2, by_least=True)
    return f"{centre} ({spread})" if spread else centre


def percent(share: float, decimals: int) -> str:
    return "" if np.isnan(share) else f"{share:.{decimals}%}"


def count(number: float) -> str:
    return WITHHELD if np.isnan(number) else f"{number:,.0f}"


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else fixed(p, 3)


def picture_path(folder: Path, name: str, position: int, output: str) -> Path:
    """The file of a plot. Those of an outcome's several outputs are numbered."""
    return folder / (f"{name}-{position + 1}.svg" if output else f"{name}.svg")

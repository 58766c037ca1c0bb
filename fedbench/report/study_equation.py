"""A linear model's equation as text, from which a reader can compute a patient's prediction by hand."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedbench.benchmarks.prostate import PSA_KNOTS
from fedbench.final.baseline import written
from fedbench.final.entries import level_name
from fedbench.final.fit import Final
from fedbench.final.performance import output_names
from fedbench.report import study_tables, study_words
from fedbench.report.page import Block, Code, Heading

_PREDICTIONS = {
    "binary": "risk = 1 / (1 + exp(-score))",
    "labels": "risk of a label = 1 / (1 + exp(-its score))",
    "classes": "risk of a class = exp(its score) / the sum of exp(score) over all classes",
    "number": "prediction = score",
    "counts": "expected count = exp(score)",
}


def blocks(final: Final) -> Iterator[Block]:
    if final.coefficients is None or final.fitted.separated:
        return
    yield Heading("The equation")
    text = (
        "This is the shared model, for a patient with no gap. A term for a level is 1 if the patient has it, or else 0."
    )
    lacking = study_tables.coefficients(final)["estimate"].isna().any()
    columns = (*final.plan.columns, *study_words.outcome_columns(final.plan.benchmark))
    if units := [study_words.titled(column) for column in columns if column.unit]:
        text += f" The units are: {', '.join(units)}."
    yield text + " It does not hold for a patient who has a term with no estimate." * bool(lacking)
    yield Code("\n".join(lines(final)))


def lines(final: Final) -> Iterator[str]:
    outcome, table = final.plan.outcome, study_tables.coefficients(final)
    for position, name in enumerate(output_names(outcome)):
        own = (table[table["output"] == name] if name else table).query("term != 'intercept'").dropna(subset="estimate")
        yield f"score{f' of {name}' * bool(name)} = {_intercept(final, position):.6g}"
        yield from _products(own["term"], own["estimate"])
        if final.formula and final.formula.offset:
            yield f"      + {final.formula.offset}"
        yield ""
    if baseline := final.fitted.baselines.get(""):
        horizon = min(float(final.summaries.table.horizon), baseline.end)
        yield f"risk by the time {written(horizon)} = 1 - {np.exp(-baseline.hazard(horizon)):.6g} ^ exp(score)"
        yield "For another time, take its survival from baseline.csv."
    elif outcome.name in _PREDICTIONS:
        yield _PREDICTIONS[outcome.name]
    if final.published:
        given = {term: estimate for term, estimate in final.published.items() if term != "intercept"}
        yield from (
            "",
            f"linear predictor = {final.published['intercept']:.6g}",
            *_products([*given], [*given.values()]),
        )
    if study_words.has_the_papers_terms(final):
        yield from ("", "where", *_papers_definitions())
    if final.formula and final.formula.definitions:
        yield from ("", "where", *final.formula.definitions)


def _papers_definitions() -> Iterator[str]:
    """Yield the terms of `paper_columns`, in words."""
    *early, third, last = PSA_KNOTS
    for number, knot in enumerate(early):
        weights = (last - knot) / (last - third), (third - knot) / (last - third)
        yield f"psa_spline_{number} = c({knot}) - {weights[0]:.10g} * c({third}) + {weights[1]:.10g} * c({last})"
    yield "c(k) = max(psa - k, 0) ^ 3"
    yield "pirads_3, pirads_4 and pirads_5 are 1 at that PI-RADS score, or else 0."


def _products(terms: Sequence[str], estimates: Sequence[float]) -> Iterator[str]:
    for term, estimate in zip(terms, estimates, strict=True):
        # Such a name would read as an equation of its own.
        name = f"[{term}]" if " = " in term else term
        yield f"      {'-' if estimate < 0 else '+'} {abs(estimate):.6g} * {name}"


def _intercept(final: Final, output: int) -> float:
    """Return the constant. That of a default Cox fit gives the average patient a score of 0, as its baseline needs."""
    assert final.coefficients is not None
    if final.plan.outcome.name != "survival" or not (regression := final.fitted.regression):
        return float(final.coefficients[output, 0])
    slopes = dict(zip(regression.terms, regression.slopes[0], strict=True))
    references = (level_name(one, final.references[one.name]) for one in final.plan.variables if one.levels)
    return regression.intercepts[0] + sum(slopes.get(name, 0) for name in references)

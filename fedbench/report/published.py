"""What a study's report says of a published model, whose coefficients were given, and of its recalibration."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from fedbench.final.fit import Final
from fedbench.final.formulas.model_formula import INTERCEPT, LINEAR_PREDICTOR
from fedbench.final.plan import has_intercept
from fedbench.reading.report import counted
from fedbench.report import study_tables, study_words
from fedbench.report.numbers import digits
from fedbench.report.page import Block, Table

VALIDATED = "These figures are of the published model as it was given, at each site (external validation)."


def tables(final: Final) -> dict[str, pd.DataFrame]:
    """Return the given coefficients, which have no error or p-value, and the two that were fitted."""
    assert final.published and final.coefficients is not None
    intercept, slope = final.coefficients[0]
    given = pd.DataFrame(final.published.items(), columns=["term", "estimate"])
    given = given.assign(se=np.nan, low=np.nan, high=np.nan, p=np.nan)
    is_intercept = given["term"] == INTERCEPT
    if ratio := study_tables.RATIOS.get(final.plan.outcome.name):
        with np.errstate(over="ignore"):
            given[ratio] = np.exp(given["estimate"]).mask(is_intercept)
    given["recalibrated"] = slope * given["estimate"] + intercept * is_intercept
    fitted = study_tables.coefficients(final)[["term", "estimate", "se", "low", "high"]]
    return {"coefficients": given[~is_intercept | has_intercept(final.plan.outcome)], "recalibration": fitted}


def summary(final: Final) -> str:
    return (
        f"This is the validation of a published model, which predicts {study_words.predicted(final.plan.benchmark)} "
        f"from {counted(len(final.plan.columns), 'column')}. It was applied to {study_words.fitted_to(final)} at "
        f"{counted(len(final.profiles), 'site')}, who had all of those. Only its recalibration was fitted. It is for "
        "research, and is no medical device."
    )


def blocks(final: Final, tables: Mapping[str, pd.DataFrame]) -> Iterator[Block]:
    given, fitted = tables["coefficients"], tables["recalibration"]
    columns = {"as given": "estimate", "recalibrated": "recalibrated"}
    shown = pd.DataFrame(
        {"term": given["term"]} | {title: given[name].map(lambda x: digits(x, 4)) for title, name in columns.items()}
    )
    yield Table(shown, "The published coefficients were not fitted here, so they have no interval and no p-value.")
    yield (
        f"The {LINEAR_PREDICTOR} is the published model's score. The recalibration fits a slope for it, and for each "
        f"site {'an intercept, whose average is shown' if has_intercept(final.plan.outcome) else 'a baseline hazard'}. "
        "The saved model, which `fedbench predict` applies, and the equation below are the recalibrated ones."
    )
    intervals = [study_words.interval(row) or "no estimate" for row in fitted[["estimate", "low", "high"]].to_numpy()]
    yield Table(
        pd.DataFrame({"term": fitted["term"], "coefficient": intervals}),
        "The recalibration, with 95% intervals. A slope of 1 and an intercept of 0 would leave the model as it is.",
    )

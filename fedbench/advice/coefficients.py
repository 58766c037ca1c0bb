"""An option's final model, fitted on all the hospital's patients, as a formula that a spreadsheet can compute."""

import dataclasses
from collections.abc import Collection

import numpy as np
import pandas as pd
import torch

from fedbench.advice import prostate
from fedbench.advice.assessment import HOSPITAL, Assessment
from fedbench.advice.options import plain, pooled_fit
from fedbench.advice.rule import JOIN
from fedbench.final.performance import output_names
from fedbench.learners.rows import TableRows
from fedbench.utils.batching import one_thread


def coefficients(assessment: Assessment, option: str) -> pd.DataFrame:
    """`term, coefficient, definition`, after `output` if there are several. An output is the sum of their products."""
    if option in assessment.calculators:
        table = pd.DataFrame({"": prostate.CALCULATORS[option]})
    else:
        table = _never_falling(assessment, option) if assessment.is_prostate else fitted(assessment, option)
    definitions = {"intercept": "1"} | (prostate.DEFINITIONS if assessment.is_prostate else _definitions(assessment))
    rows = [(name, term, value, definitions[term]) for name in table for term, value in table[name].items()]
    found = pd.DataFrame(rows, columns=["output", "term", "coefficient", "definition"])
    return found if assessment.outcome.shape else found.drop(columns="output")


def fitted(assessment: Assessment, option: str, without: Collection[str] = ()) -> pd.DataFrame:
    """(terms, outputs), in the terms' own units. Joining is the exact pooled fit here."""
    learner, targets, kept = assessment.learner, assessment.targets, ~assessment.centres.index.isin(without)
    tables, silos = {silo: table * kept for silo, table in assessment.tables.items()}, list(assessment.cohorts)
    with one_thread():
        if option == JOIN:
            weights = pooled_fit(learner, tables, targets, [HOSPITAL, *silos]).weights
        else:
            strategy, count = assessment.strategies[option], len(tables[HOSPITAL])
            if without:
                strategy = dataclasses.replace(strategy, others=pooled_fit(learner, tables, targets, silos))
            everyone = torch.arange(count, dtype=torch.int32)
            rows = TableRows(torch.tensor(tables[HOSPITAL]), everyone, torch.tensor(targets[HOSPITAL]))
            weights = strategy.fitted(plain(learner, count), rows)
    standard = weights.reshape(assessment.outcome.outputs, -1).numpy()
    slopes = standard[:, 1:] * kept / assessment.spreads.to_numpy()
    values = np.column_stack([standard[:, 0] - slopes @ assessment.centres.to_numpy(), slopes])
    return pd.DataFrame(values.T, ["intercept", *assessment.centres.index], output_names(assessment.outcome))


def _never_falling(assessment: Assessment, option: str) -> pd.DataFrame:
    """A PI-RADS score whose risk would lie below its neighbour's is joined to it, and the model is fitted again."""
    steps, joined = list(prostate.STEPS), list[str]()
    while (table := fitted(assessment, option, joined)).loc[steps, ""].min() < 0:
        joined.append(table.loc[steps, ""].idxmin())
    table.loc[steps] = table.loc[steps].cumsum()
    return table


def _definitions(assessment: Assessment) -> dict[str, str]:
    found: dict[str, str] = {}
    for column in assessment.columns:
        name = column.name
        found |= {f"{name} = {level}": f"1 if {name} is {level}, else 0" for level in column.levels}
        found[f"{name} unknown"] = f"1 if {name} is unknown, else 0"
        if not column.levels:
            unit = f" in {column.unit}" if column.unit else ""
            fill = f", or {assessment.centres[name]:.6g} if it is unknown" * (f"{name} unknown" in assessment.centres)
            found[name] = name + unit + fill
    return found

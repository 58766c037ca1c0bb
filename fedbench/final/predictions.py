"""A line for each row of a file of patients: its prediction with notes, or the reason why it has none."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from fedbench.columns import Column
from fedbench.final.description import ColumnProfile
from fedbench.final.new_patients import IMPOSSIBLE, UNSEEN, has_own_ranges, read_patients
from fedbench.final.performance import expected_targets, output_names
from fedbench.final.plausible import plausible_range, typical
from fedbench.final.table_model import TableModel
from fedbench.outcomes import Classes, Labels, Survival
from fedbench.outcomes.base import Outcome
from fedbench.reading.engine import Harmonized
from fedbench.reading.mapping import MappingSource
from fedbench.reading.report import quoted
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log

NOT_FINITE = "the model has no finite output for these values"
FAR_OUT = 10
"""In standard deviations of the training patients. A value beyond it is noted, where a long tail allows it at all."""


class _Notes(defaultdict[int, list[str]]):
    """Sentences by row."""

    def __init__(self) -> None:
        super().__init__(list)

    def add(self, rows: Iterable[int], text: str) -> None:
        for row in rows:
            self[row].append(text)


def predictions(
    model: TableModel, path: Path, site: str | None, mapping: MappingSource, id: str | None
) -> pd.DataFrame:
    """Return, by the file's row: the column `id`, `prediction`, whatever else the outcome has, and `note`."""
    patients, ids = read_patients(path, model, mapping, id)
    log.info("%s", patients.report)
    table = _lines(model, patients, site)
    if id in (table.index.name, *table, "training_data"):
        raise FedbenchError(f"The output has a column {id!r} of its own. Rename the file's, and give that as --id.")
    if id is not None:
        table.insert(0, id, ids)
    return table


def _lines(model: TableModel, patients: Harmonized, site: str | None) -> pd.DataFrame:
    frame, outcome, notes, reasons = patients.frame.copy(), model.plan.outcome, _Notes(), _Notes()
    for finding in patients.report.findings:
        values = frame.get(finding.column, pd.Series(dtype=object))
        for position, (row, value) in enumerate(zip(finding.rows, values.reindex(finding.rows), strict=True)):
            title = f"{finding.column}: {UNSEEN}" if value == UNSEEN else finding.title
            text = title + (f" ({quoted([finding.found[position]])})" if finding.found else "")
            (reasons if finding.action == "dropped" or value in (UNSEEN, IMPOSSIBLE) else notes)[row].append(text)
    reasons.add(frame.index[frame.isna().all(axis=1)], "every value that the model reads is missing")
    gaps = frame.isna()
    for column, profile in zip(model.plan.columns, model.file.profiles, strict=True):
        for row, reason in _unsupported(model, column, profile, frame[column.name]):
            reasons[row].append(f"{column.name}: {reason}")
        if not profile.known and (column.may_be_unknown or model.plan.is_default):
            notes.add(frame.index[~gaps[column.name]], f"{column.name}: not used, as too few training patients had it")
            frame[column.name] = np.nan
            continue
        if not column.levels and profile.variance:
            far = (frame[column.name] - profile.means[0]).abs() > FAR_OUT * profile.variance**0.5
            notes.add(frame.index[far], f"{column.name}: far from most training values, so check its unit")
        if done := _filled(model, column, profile, frame):
            notes.add(frame.index[gaps[column.name]], f"{column.name}: {done}")
        else:
            reasons.add(frame.index[gaps[column.name]], f"{column.name}: missing, and this model needs it")
    usable = frame[~frame.index.isin(list(reasons))]
    outputs = model.outputs(usable, site) if len(usable) else np.zeros((0, *outcome.shape))
    finite = np.isfinite(outputs).reshape(len(outputs), outcome.outputs).all(1)
    reasons.add(usable.index[~finite], NOT_FINITE)
    rows = pd.Index(sorted({*frame.index, *reasons}), name="row")
    table = pd.DataFrame(as_predictions(outcome, outputs[finite]), usable.index[finite]).reindex(rows)
    return table.assign(note=["; ".join(reasons.get(row) or notes.get(row, ())) for row in rows])


def _unsupported(
    model: TableModel, column: Column, profile: ColumnProfile, values: pd.Series
) -> Iterator[tuple[int, str]]:
    """Each row whose value in this column the model cannot stand behind, with the reason."""
    for value in model.file.unsupported.get(column.name, ()):
        has_it = values.isna() if not value else values == (value if column.levels else float(value))
        for row in values.index[has_it]:
            what = repr(value) if value else "a gap"
            yield row, f"training gave no estimate for {what}, which was too rare or had only one outcome"
    if profile.known and not (column.levels or has_own_ranges(model)):
        low, high = plausible_range(column, profile, sum(not one.levels for one in model.plan.columns))
        for row, value in values[(values < low) | (values > high)].items():
            yield row, f"{value:g} is outside what the training patients make plausible, {low:.4g} to {high:.4g}"


def _filled(model: TableModel, column: Column, profile: ColumnProfile, frame: pd.DataFrame) -> str | None:
    """Fill the column's gaps unless the model does, and say what becomes of them. None if it needs the value."""
    plan, had_gaps = model.plan, 0 < profile.known < profile.patients
    if had_gaps and plan.incomplete in (None, "indicator"):
        return "taken as unknown, as it was in some training patients"
    # A formula of someone's own may not mean anything at a column's mean, as with a PI-RADS of 3.4.
    if plan.has_formula or not profile.known:
        return None
    if plan.incomplete:
        return "missing, and filled in from the row's other values"
    frame[column.name] = frame[column.name].fillna(value := typical(column, profile))
    if column.levels:
        return f"filled with the commonest training level, {value!r}"
    return f"filled with the training mean, {value:.4g}"


def as_predictions(outcome: Outcome, outputs: np.ndarray) -> dict[str, object]:
    """Return the columns of a prediction. Outputs that stand for no mean of the outcome are given as they are."""
    names, means = np.array(output_names(outcome), object), expected_targets(outcome, outputs)
    if isinstance(outcome, Survival):
        return {"prediction": outputs, "hazard_ratio": np.exp(outputs)}
    if isinstance(outcome, Classes):
        means, likely = softmax(outputs, 1), list(names[outputs.argmax(1)])
    elif isinstance(outcome, Labels):
        means, likely = expit(outputs), ["; ".join(names[row > 0]) or "none" for row in outputs]
    else:
        found = outputs if means is None else means
        return {"prediction": found.reshape(len(found), outcome.outputs).tolist() if outcome.shape else found}
    return {"prediction": likely} | {f"p_{name}": risk for name, risk in zip(names, means.T, strict=True)}

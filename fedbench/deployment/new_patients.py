"""Reading patients for a saved model, and predicting for each, with a note on whatever was not taken as it stood."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from fedbench.columns import Column
from fedbench.datasets.harmonize import Harmonized, prostate
from fedbench.datasets.harmonize.cells import Changed, Codes, Notation, Number, Unreadable, Value, yes_or_no
from fedbench.datasets.harmonize.engine import apply_schema
from fedbench.datasets.harmonize.mapping import MappingSource, read_mapping
from fedbench.datasets.harmonize.report import quoted
from fedbench.datasets.harmonize.schema import Field, Schema
from fedbench.datasets.prostate.release import COLUMNS as PROSTATE_COLUMNS
from fedbench.deployment.table_model import TableModel
from fedbench.engine.final.description import Profile
from fedbench.engine.final.performance import output_names
from fedbench.engine.tables.indicators import Indicators
from fedbench.outcomes.base import Outcome

FAR_OUT = 10
"""In standard deviations of the training patients. A value beyond it is noted, since its unit may be another."""
_UNSEEN = "not a level that training saw"


@dataclass(frozen=True)
class _SeenLevel:
    """Reads a level, in any letter case. Any other text counts as missing."""

    levels: tuple[str, ...]

    @cached_property
    def _codes(self) -> Codes:
        by_meaning = {
            meaning: level for level in self.levels if (meaning := yes_or_no().get(level.lower())) is not None
        }
        others = yes_or_no(by_meaning[1.0], by_meaning[0.0]) if len(by_meaning) == len(self.levels) == 2 else {}
        spelled = {level.lower() for level in self.levels}
        return Codes(
            {word: level for word, level in others.items() if word not in spelled} | {x: x for x in self.levels}
        )

    def __call__(self, text: str, notation: Notation) -> Value | Changed:
        try:
            return self._codes(text, notation)
        except Unreadable:
            return Changed(None, _UNSEEN)


def read_patients(path: Path, model: TableModel, mapping: MappingSource = None) -> Harmonized:
    """A file may lack a column only if some training patients did."""
    columns = model.plan.columns
    if columns == PROSTATE_COLUMNS:
        return apply_schema(path, prostate.before_biopsy(), read_mapping(mapping))
    fields, needs = [], []
    for column, profile in zip(columns, model.profiles, strict=True):
        seen = tuple(level for level, share in zip(column.levels, profile.means, strict=False) if share > 0)
        fields.append(Field.of(column, _SeenLevel(seen) if column.levels else Number(-math.inf, math.inf)))
        if profile.known == profile.patients:
            needs.append((column.name,))
    names = tuple(column.name for column in columns)
    return apply_schema(path, Schema("model", tuple(fields), tuple(needs) or (names,), names), read_mapping(mapping))


def predictions(model: TableModel, patients: Harmonized, site: str | None = None) -> pd.DataFrame:
    """`row`, which is the file's, then `prediction` and whatever else the outcome has, and `note`."""
    plan, frame = model.plan, patients.frame.copy()
    notes: dict[int, list[str]] = defaultdict(list)
    for finding in patients.report.findings:
        for position, row in enumerate(finding.rows if finding.action == "changed" else ()):
            found = f" ({quoted([finding.found[position]])})" if finding.found else ""
            notes[row].append(finding.title + found)
    # A formula of someone's own may not mean anything at a column's mean, as with a PI-RADS of 3.4.
    can_fill, usable = plan.features is None or isinstance(plan.features, Indicators), np.ones(len(frame), bool)
    for column, profile in zip(plan.columns, model.profiles, strict=True):
        missing = frame[column.name].isna().to_numpy()
        if profile.known < profile.patients:
            done = "taken as unknown, as it was in some training patients"
        elif can_fill:
            typical, done = _typical(column, profile)
            frame.loc[missing, column.name] = typical
        else:
            usable, done = usable & ~missing, "missing, and this model has no prediction without it"
        for row in frame.index[missing]:
            notes[row].append(f"{column.name}: {done}")
        if not column.levels and profile.variance:
            for row in frame.index[(frame[column.name] - profile.means[0]).abs() > FAR_OUT * profile.variance**0.5]:
                notes[row].append(f"{column.name}: far outside the training values, so check its unit")
    outcome = plan.benchmark.outcome
    outputs = model.outputs(frame[usable], site) if usable.any() else np.zeros((0, *outcome.shape))
    table = pd.DataFrame(_as_predictions(outcome, outputs), frame.index[usable]).reindex(frame.index)
    return table.assign(note=["; ".join(notes.get(row, ())) for row in frame.index]).reset_index()


def _typical(column: Column, profile: Profile) -> tuple[str | float, str]:
    if column.levels:
        level = column.levels[int(np.argmax(profile.means))]
        return level, f"filled with the commonest training level, {level!r}"
    return profile.means[0], f"filled with the training mean, {profile.means[0]:.4g}"


def _as_predictions(outcome: Outcome, outputs: np.ndarray) -> dict[str, object]:
    if outcome.name == "survival":
        return {"prediction": outputs, "hazard_ratio": np.exp(outputs)}
    if not outcome.shape:
        return {"prediction": expit(outputs) if outcome.name == "binary" else outputs}
    names = np.array(output_names(outcome), object)
    if outcome.name == "classes":
        risks, likely = softmax(outputs, 1), list(names[outputs.argmax(1)])
    else:
        risks, likely = expit(outputs), ["; ".join(names[row > 0]) or "none" for row in outputs]
    return {"prediction": likely} | {f"p_{name}": risk for name, risk in zip(names, risks.T, strict=True)}

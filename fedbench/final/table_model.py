"""A table's kept model: what is saved of it, and its outputs for new patients.

A linear model is kept as its coefficients alone. Its sums of products would give away a patient who is alone in a
category.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from fedbench import outcomes
from fedbench.columns import Column
from fedbench.data.indicators import Indicators
from fedbench.data.tables import checked
from fedbench.final.formula import formula_of
from fedbench.final.linear_model import Regression
from fedbench.final.model_file import MODEL, ModelFile, damaged, key_of
from fedbench.final.plan import FinalPlan
from fedbench.final.saved_model import SavedModel, write_folder, write_weights
from fedbench.final.site import Fitted
from fedbench.final.table_predictor import TablePredictor
from fedbench.learners.linear import LinearModel
from fedbench.learners.rows import TableRows
from fedbench.outcomes.base import Outcome
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils.batching import one_thread

_ROWS_AT_ONCE = 10_000


def coefficients_by_site(plan: FinalPlan, fitted: Fitted) -> Mapping[str, np.ndarray]:
    """The coefficients of the sites whose linear model, fitted by a method, is not the shared one."""
    found = {} if fitted.regression else _formulas(plan, fitted) or {}
    return {site: own for site, own in found.items() if site and not np.array_equal(own, found[""])}


def write_model(folder: Path, plan: FinalPlan, fitted: Fitted) -> None:
    content = {
        "penalty": plan.used_penalty,
        "columns": list(map(vars, plan.columns)),
        "profiles": list(map(vars, fitted.profiles)),
        "unsupported": dict(fitted.unsupported),
        "separated": list(fitted.separated),
        "outcome": outcomes.described(plan.outcome),
        "baselines": {site: dataclasses.asdict(one) for site, one in fitted.baselines.items()},
    }
    content |= _of_regression(fitted.regression, fitted) if fitted.regression else _of_method(folder, plan, fitted)
    write_folder(folder, plan.benchmark, plan.method, fitted, content)


def _of_regression(regression: Regression, fitted: Fitted) -> dict[str, Any]:
    finite = {site: own for site, own in fitted.by_site.items() if isinstance(own, Tensor) and own.isfinite().all()}
    return {
        "terms": regression.terms,
        "sites": {site: site in finite for site in fitted.by_site},
        "regression": dataclasses.asdict(regression),
        "intercepts": {site: own.tolist() for site, own in finite.items()},
    }


def _of_method(folder: Path, plan: FinalPlan, fitted: Fitted) -> dict[str, Any]:
    """Return a method's coefficients, or else write its weights."""
    if formulas := _formulas(plan, fitted):
        return {"terms": plan.terms, "coefficients": {key_of(site): one.tolist() for site, one in formulas.items()}}
    return {"terms": plan.terms, **write_weights(folder, plan.learner, fitted)}


def _formulas(plan: FinalPlan, fitted: Fitted) -> dict[str, np.ndarray] | None:
    """The coefficients of each site that has weights, and under "" the shared ones. None unless all are linear."""
    model, found = fitted.setup.model(plan.learner, fitted.strategy), {}
    too_few = {column.name for column, profile in zip(plan.columns, fitted.profiles, strict=True) if not profile.known}
    for site, own in {"": fitted.weights, **fitted.by_site}.items():
        if own is None:
            continue
        if not (formula := isinstance(own, Tensor) and formula_of(model, fitted.strategy, own, plan.features)):
            return None
        found[site] = formula.coefficients
        # The model cannot hold the mean of a few values, so such a column's unknown value goes into the intercept.
        for number, _ in plan.features.flags if isinstance(plan.features, Indicators) else ():
            if plan.terms[number] in too_few:
                mean = float(cast(LinearModel, model).units().centres[number])
                found[site][:, 0] += mean * found[site][:, 1 + number]
                found[site][:, 1 + number] = 0.0
    return found


class TableModel(SavedModel, TablePredictor):
    """A saved model of a table, with its benchmark and its method rebuilt."""

    def __init__(self, folder: Path, file: ModelFile) -> None:
        super().__init__(folder, file)
        tables = dataclasses.replace(self.benchmark.tables, declared=file.columns)
        incomplete = file.regression.incomplete if file.regression else None
        benchmark = dataclasses.replace(self.benchmark, data=tables)
        self.plan = FinalPlan(benchmark, self.method, file.penalty, incomplete, self.formula)
        if not (file.regression or self._is_consistent()):
            raise damaged(folder / MODEL, "its columns, terms, sites and coefficients do not agree")
        self.learner = self.plan.learner

    def _is_consistent(self) -> bool:
        """Whether a method's model has the parts that it names. Files of format 1 have no checksum."""
        if self.plan.terms != self.file.terms or not self.file.has_its_parts(self.plan.outcome.outputs):
            return False
        return self.file.coefficients is not None or all(map(self.has_weights, self.file.saved_sites))

    @property
    def outcome(self) -> Outcome:
        return self.plan.outcome

    @property
    def has_formula(self) -> bool:
        return self.plan.has_formula

    @property
    def variables(self) -> tuple[Column, ...]:
        return self.plan.variables

    def numbers(self, frame: pd.DataFrame) -> np.ndarray:
        return self.plan.numbers(frame)

    def _of_method(self, frame: pd.DataFrame, site: str | None) -> np.ndarray:
        if self.file.coefficients is not None:
            return super()._of_method(frame, site)
        with one_thread(), blamed_on_user():
            predict, rows = self.predictor(site), self._rows(frame)
            parts = [
                checked(predict, TableRows(rows.table, at), self.outcome) for at in rows.index.split(_ROWS_AT_ONCE)
            ]
        return torch.cat(parts).double().numpy()

    def _terms(self, frame: pd.DataFrame) -> np.ndarray:
        return super()._terms(frame) if isinstance(self.plan.features, Indicators) else self.plan.schema.encode(frame)

    def _rows(self, frame: pd.DataFrame) -> TableRows:
        table = torch.from_numpy(np.array(self.plan.schema.encode(frame), order="C"))
        return TableRows(table, torch.arange(len(table), dtype=torch.int32))

    def _probes(self) -> tuple[TableRows, TableRows]:
        patients = self._average_patient()[0]
        pairs = zip(self.file.columns, self.file.profiles, strict=True)
        moved = {one.name: patients[one.name] + profile.variance**0.5 for one, profile in pairs if not one.levels}
        return self._rows(pd.concat([patients[:1], patients.assign(**moved)])), self._rows(patients.iloc[[0, 0]])

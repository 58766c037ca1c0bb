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

from fedbench.data.indicators import Indicators
from fedbench.data.tables import checked
from fedbench.final.formula import formula_of
from fedbench.final.plan import FinalPlan
from fedbench.final.plausible import typical
from fedbench.final.regression import Regression
from fedbench.final.saved_model import MODEL, ModelFile, SavedModel, damaged, key_of, write_folder, write_weights
from fedbench.final.site import Fitted
from fedbench.learners.linear import LinearModel
from fedbench.learners.rows import TableRows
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


class TableModel(SavedModel):
    def __init__(self, folder: Path, file: ModelFile) -> None:
        super().__init__(folder, file)
        tables = dataclasses.replace(self.benchmark.tables, declared=file.columns)
        incomplete = file.regression.incomplete if file.regression else None
        self.plan = FinalPlan(dataclasses.replace(self.benchmark, data=tables), self.method, file.penalty, incomplete)
        if not (file.regression or self._is_consistent()):
            raise damaged(folder / MODEL, "its columns, terms, sites and coefficients do not agree")
        self.learner = self.plan.learner

    def _is_consistent(self) -> bool:
        """Whether a method's model has the parts that it names. Files of format 1 have no checksum."""
        file = self.file
        widths = [len(profile.means) for profile in file.profiles]
        if (
            not widths
            or self.plan.terms != file.terms
            or widths != [max(len(column.levels), 1) for column in file.columns]
        ):
            return False
        if file.patients < 1 or any(one.variance < 0 or not 0 <= one.known <= one.patients for one in file.profiles):
            return False
        saved = [None, *(site for site, has_own in file.sites.items() if has_own)]
        if file.coefficients is None:
            return all(map(self.has_weights, saved))
        shape = [1 + len(file.terms)] * self.plan.outcome.outputs
        return all(list(map(len, file.coefficients.get(key_of(site), ()))) == shape for site in saved)

    def outputs(self, frame: pd.DataFrame, site: str | None = None) -> np.ndarray:
        """(patients, *outcome.shape), such as logits. A log hazard ratio is against the average training patient."""
        if regression := self.file.regression:
            return regression.outputs(self.plan, frame, None if site is None else self.file.intercepts[site])
        found = self._of_method(frame, site)
        if self.plan.outcome.name != "survival":
            return found
        patients, shares = self._average_patient()
        return found - shares @ self._of_method(patients, site)

    def _average_patient(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Made-up patients, and shares by which their outputs add up to that of the average patient.

        The first has each column's mean or commonest level. Each other differs from him in one column's level. A
        formula is centred on all training patients, so for it a column's gaps count as one more level.
        """
        base: dict[str, object] = {}
        changes: list[tuple[str, object, float]] = []
        for column, profile in zip(self.file.columns, self.file.profiles, strict=True):
            base[column.name] = typical(column, profile) if profile.known else np.nan
            gaps = 1 - profile.known / profile.patients if self.file.coefficients and profile.known else 0.0
            shares = zip((*column.levels, np.nan), (*profile.means[: len(column.levels)], 0.0), strict=True)
            changes += [(column.name, level, share * (1 - gaps)) for level, share in shares if share]
            changes += [(column.name, np.nan, gaps)] if gaps else []
        others = [share for _, _, share in changes]
        patients = pd.DataFrame([base, *(base | {name: value} for name, value, _ in changes)])
        return patients, np.array([1 - sum(others), *others])

    def _of_method(self, frame: pd.DataFrame, site: str | None) -> np.ndarray:
        plan, file = self.plan, self.file
        if file.coefficients is None:
            with one_thread(), blamed_on_user():
                predict, rows = self.predictor(site), self._rows(frame)
                parts = [
                    checked(predict, TableRows(rows.table, at), plan.outcome) for at in rows.index.split(_ROWS_AT_ONCE)
                ]
            return torch.cat(parts).double().numpy()
        table = np.array(plan.schema.encode(frame))
        means = {column.name: profile.means[0] for column, profile in zip(plan.columns, file.profiles, strict=True)}
        for number, flag in plan.features.flags if isinstance(plan.features, Indicators) else ():
            table[table[:, flag] == 1, number] = means[plan.terms[number]]
        coefficients = np.array(file.coefficients[key_of(site)])
        return (coefficients[:, 0] + table @ coefficients[:, 1:].T).reshape(len(table), *plan.outcome.shape)

    def _rows(self, frame: pd.DataFrame) -> TableRows:
        table = torch.from_numpy(np.array(self.plan.schema.encode(frame), order="C"))
        return TableRows(table, torch.arange(len(table), dtype=torch.int32))

    def _probes(self) -> tuple[TableRows, TableRows]:
        patients = self._average_patient()[0]
        pairs = zip(self.file.columns, self.file.profiles, strict=True)
        moved = {one.name: patients[one.name] + profile.variance**0.5 for one, profile in pairs if not one.levels}
        return self._rows(pd.concat([patients[:1], patients.assign(**moved)])), self._rows(patients.iloc[[0, 0]])

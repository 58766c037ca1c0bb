"""A table model as a folder: `model.json`, and `weights.safetensors` unless it is a formula.

A linear model is kept as its coefficients alone. Its sums of products would give away a patient who is alone in a
category.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from fedbench import schema
from fedbench.batching import one_thread
from fedbench.columns import Column
from fedbench.core import Budget
from fedbench.deployment import identity
from fedbench.engine.final.description import Profile
from fedbench.engine.final.formula import formula_of
from fedbench.engine.final.plan import FinalPlan
from fedbench.engine.final.site import Fitted
from fedbench.engine.methods import Method, blamed_on_method, resolve
from fedbench.engine.tables.benchmark import TabularBenchmark, encoder
from fedbench.engine.tables.holding import checked
from fedbench.engine.tables.indicators import Indicators
from fedbench.errors import FedbenchError, unknown_name
from fedbench.files import sha256_of, write_json
from fedbench.learners.rows import TableRows
from fedbench.runtimes.link import Setup
from fedbench.runtimes.site import global_predictor

FORMAT_VERSION = 1
MODEL, WEIGHTS, _METHOD = "model.json", "weights.safetensors", "method.py"
_SHARED, _SURVEY, _OF_SITE = "shared", "survey", "site "
_ROWS_AT_ONCE = 10_000


@dataclass(frozen=True)
class _ModelFile:
    data: Literal["real", "synthetic"]
    benchmark: identity.Description
    benchmark_version: int
    budget: Budget
    method: str
    settings: dict[str, Any]
    penalty: float | None
    patients: int
    columns: tuple[Column, ...]
    profiles: list[Profile]
    """Of each column, in all sites' patients."""
    terms: list[str]
    sites: dict[str, bool]
    """Those that it may be asked for, and whether their own model could be saved."""
    coefficients: dict[str, list[list[float]]] | None
    """The shared model's and each site's: for each output, the intercept and then the terms'."""
    weights_sha256: str | None


def require_saveable(plan: FinalPlan) -> None:
    identity.require_rebuildable(plan.benchmark)
    identity.require_portable(plan.method, plan.benchmark)


def site_coefficients(plan: FinalPlan, fitted: Fitted) -> dict[str, np.ndarray] | None:
    """The shared model's, under "", and those of each site that has weights. None unless all are linear."""
    model = fitted.setup.model(plan.learner, fitted.strategy)
    held = {"": fitted.weights} | {site: own for site, own in fitted.by_site.items() if own is not None}
    formulas = {site: formula_of(model, fitted.strategy, weights, plan.features) for site, weights in held.items()}
    found = {site: formula.coefficients for site, formula in formulas.items() if formula}
    return found if len(found) == len(held) else None


def write_model(folder: Path, plan: FinalPlan, fitted: Fitted) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    benchmark, method, formulas = plan.benchmark, plan.method, site_coefficients(plan, fitted)
    if formulas is None:
        tensors = {_key(site): own for site, own in {"": fitted.weights, **fitted.by_site}.items() if own is not None}
        if (survey := fitted.setup.survey) is not None:
            trimmed = getattr(plan.learner, "needed_of", None)
            tensors[_SURVEY] = trimmed(survey, fitted.strategy) if trimmed else survey
        save_file({key: one.detach().cpu().contiguous().clone() for key, one in tensors.items()}, folder / WEIGHTS)
    if method.source is not None:
        (folder / _METHOD).write_bytes(method.source)
    identity.write_sources(benchmark, folder)
    content = {
        "format_version": FORMAT_VERSION,
        "data": "synthetic" if benchmark.synthetic else "real",
        "benchmark": identity.described(dataclasses.replace(benchmark, device=None)),
        "benchmark_version": benchmark.version,
        "budget": vars(benchmark.budget),
        "method": method.name if method.source is None else _METHOD,
        "settings": method.settings_of(fitted.strategy),
        "penalty": plan.used_penalty,
        "patients": fitted.setup.patients,
        "columns": list(map(vars, plan.columns)),
        "profiles": list(map(vars, fitted.profiles)),
        "terms": plan.terms,
        "sites": {site: own is not None for site, own in fitted.by_site.items()},
        "coefficients": formulas and {_key(site): values.tolist() for site, values in formulas.items()},
        "weights_sha256": None if formulas else sha256_of(folder / WEIGHTS),
    }
    write_json(folder / MODEL, content)


def _key(site: str | None) -> str:
    return _OF_SITE + site if site else _SHARED


class TableModel:
    """Opening one executes the method's or the network's file, if it came from one."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, schema.read(folder / MODEL, _ModelFile, "a saved model", FORMAT_VERSION)
        found = self._file
        sources = identity.read_copies(found.benchmark, folder)
        benchmark = identity.rebuilt(found.benchmark, sources)
        benchmark = cast(TabularBenchmark, dataclasses.replace(benchmark, budget=found.budget))
        self.plan = FinalPlan(benchmark, self._method(), found.columns, found.penalty)
        self.profiles, self.synthetic = found.profiles, found.data == "synthetic"
        shape = (benchmark.outcome.outputs, 1 + len(found.terms))
        rows = [row for one in (found.coefficients or {}).values() for row in (len(one), *map(len, one))]
        fits = rows == [shape[0], *[shape[1]] * shape[0]] * len(found.coefficients or {})
        if not fits or self.plan.terms != found.terms or len(found.profiles) != len(found.columns):
            raise FedbenchError(f"{folder / MODEL} is damaged: its columns, terms and coefficients do not agree.")

    def require_site(self, site: str | None) -> None:
        sites = self._file.sites
        if site is not None and not sites:
            raise FedbenchError("Each site keeps its own model, in `model` in its folder. This is only the shared one.")
        if site is not None and site not in sites:
            raise unknown_name("site", site, sites)
        if site is not None and not sites[site]:
            raise FedbenchError(
                f"{self.plan.method.name} holds a site's model as a function, which cannot be saved. Leave out --site "
                "for the shared model, or train with a method such as shrinkage, fedgamm or fedavg-finetune."
            )

    def outputs(self, frame: pd.DataFrame, site: str | None = None) -> np.ndarray:
        """(patients, *outcome.shape), such as logits."""
        self.require_site(site)
        plan, outcome = self.plan, self.plan.benchmark.outcome
        table = np.array(encoder(plan.features, plan.columns)(frame), order="C")
        if self._file.coefficients is None:
            return self._by_weights(torch.from_numpy(table), site)
        means = {column.name: profile.means[0] for column, profile in zip(plan.columns, self.profiles, strict=True)}
        for number, flag in plan.features.flags if isinstance(plan.features, Indicators) else ():
            table[table[:, flag] == 1, number] = means[plan.terms[number]]
        coefficients = np.array(self._file.coefficients[_key(site)])
        return (coefficients[:, 0] + table @ coefficients[:, 1:].T).reshape(len(table), *outcome.shape)

    def _method(self) -> Method:
        found = self._file
        return resolve(
            self._folder / _METHOD if found.method == _METHOD else found.method, found.settings, found.budget
        )[0]

    def _by_weights(self, table: torch.Tensor, site: str | None) -> np.ndarray:
        path, strategy = self._folder / WEIGHTS, self.plan.method.strategy
        try:
            if sha256_of(path) != self._file.weights_sha256:
                raise SafetensorError("its checksum differs")
            tensors = load_file(path)
        except SafetensorError as error:
            raise FedbenchError(f"{path} is damaged, or belongs to another model: {error}.") from error
        with one_thread(), blamed_on_method():
            model = Setup(self._file.patients, tensors.get(_SURVEY)).model(self.plan.learner, strategy)
            predict, outcome = global_predictor(strategy, model, tensors[_key(site)]), self.plan.benchmark.outcome
            parts = torch.arange(len(table), dtype=torch.int32).split(_ROWS_AT_ONCE)
            return torch.cat([checked(predict, TableRows(table, rows), outcome) for rows in parts]).double().numpy()


def is_table_model(folder: Path) -> bool:
    return (folder / MODEL).is_file()


def coefficients_by_site(plan: FinalPlan, fitted: Fitted) -> Mapping[str, np.ndarray]:
    """Of the sites whose linear model is not the shared one."""
    found = site_coefficients(plan, fitted) or {}
    return {site: own for site, own in found.items() if site and not np.array_equal(own, found[""])}

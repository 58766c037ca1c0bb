"""A table model as a folder: `model.json`, and `weights.safetensors` unless it is a formula.

A linear model is kept as its coefficients alone. Its sums of products would give away a patient who is alone in a
category.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedbench.benchmarks import identity
from fedbench.columns import Column
from fedbench.core import Budget
from fedbench.data.indicators import Indicators
from fedbench.final.description import Profile
from fedbench.final.formula import formula_of
from fedbench.final.plan import FinalPlan
from fedbench.final.regression import Regression
from fedbench.final.site import Fitted
from fedbench.learners.linear import LinearModel
from fedbench.migrations.table_models import from_format_1
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import read_json, sha256_of, write_json

FORMAT_VERSION = 2
MODEL, WEIGHTS, METHOD = "model.json", "weights.safetensors", "method.py"
SURVEY = "survey"
_CHECKSUM = "sha256"


@dataclass(frozen=True)
class ModelFile:
    data: Literal["real", "synthetic"]
    benchmark: identity.Description
    benchmark_version: int
    budget: Budget
    method: str
    settings: dict[str, Any]
    penalty: float | None
    patients: int
    """The training rows."""
    columns: tuple[Column, ...]
    profiles: list[Profile]
    """Of each column, in all sites' patients."""
    terms: list[str]
    sites: dict[str, bool]
    """Those that it may be asked for, and whether their own model could be saved."""
    coefficients: dict[str, list[list[float]]] | None
    """A method's linear model, shared and at each site: for each output, the intercept and then the terms'."""
    weights_sha256: str | None
    regression: Regression | None = None
    """The default fit, which has neither `coefficients` nor weights."""
    intercepts: dict[str, list[float]] = field(default_factory=dict)
    """Each site's own in the default fit, for each output."""
    unsupported: dict[str, list[str]] = field(default_factory=dict)
    """The values of each column for which the data gave no estimate. "" stands for a gap."""
    separated: list[str] = field(default_factory=list)
    """The terms whose slopes are infinite."""
    all_buffers: bool = False
    """Whether a network's weights also hold the buffers of its frozen parts, as in format 1."""


def key_of(site: str | None, part: str | None = None) -> str:
    """The name of a site's model, or of the shared one, in `coefficients` and among the weights."""
    if part is not None:
        return f"part {json.dumps(site)} {part}"
    return f"site {site}" if site else "shared"


def is_table_model(folder: Path) -> bool:
    return (folder / MODEL).is_file()


def require_saveable(plan: FinalPlan) -> None:
    identity.require_rebuildable(plan.benchmark)
    identity.require_portable(plan.method, plan.benchmark)


def coefficients_by_site(plan: FinalPlan, fitted: Fitted) -> Mapping[str, np.ndarray]:
    """The coefficients of the sites whose linear model, fitted by a method, is not the shared one."""
    found = {} if fitted.regression else _formulas(plan, fitted) or {}
    return {site: own for site, own in found.items() if site and not np.array_equal(own, found[""])}


def write_model(folder: Path, plan: FinalPlan, fitted: Fitted) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    benchmark, method = plan.benchmark, plan.method
    if method.source is not None:
        (folder / METHOD).write_bytes(method.source)
    identity.write_sources(benchmark, folder)
    content = {
        "format_version": FORMAT_VERSION,
        "data": "synthetic" if benchmark.synthetic else "real",
        "benchmark": identity.described(dataclasses.replace(benchmark, device=None)),
        "benchmark_version": benchmark.version,
        "budget": vars(benchmark.budget),
        "method": method.name if method.source is None else METHOD,
        "settings": method.settings_of(fitted.strategy),
        "penalty": plan.used_penalty,
        "patients": fitted.setup.patients,
        "columns": list(map(vars, plan.columns)),
        "profiles": list(map(vars, fitted.profiles)),
        "unsupported": dict(fitted.unsupported),
        "separated": list(fitted.separated),
        "coefficients": None,
        "weights_sha256": None,
    }
    content |= _of_regression(fitted.regression, fitted) if fitted.regression else _of_method(folder, plan, fitted)
    write_json(folder / MODEL, content | {_CHECKSUM: _checksum(json.loads(json.dumps(content)))})


def _of_regression(regression: Regression, fitted: Fitted) -> dict[str, Any]:
    finite = {site: own for site, own in fitted.by_site.items() if isinstance(own, Tensor) and own.isfinite().all()}
    return {
        "terms": regression.terms,
        "sites": {site: site in finite for site in fitted.by_site},
        "regression": dataclasses.asdict(regression),
        "intercepts": {site: own.tolist() for site, own in finite.items()},
    }


def _of_method(folder: Path, plan: FinalPlan, fitted: Fitted) -> dict[str, Any]:
    """Also writes the weights, unless the model is a formula."""
    content = {"terms": plan.terms, "sites": {site: own is not None for site, own in fitted.by_site.items()}}
    if formulas := _formulas(plan, fitted):
        return content | {"coefficients": {key_of(site): values.tolist() for site, values in formulas.items()}}
    tensors = {key_of(None): fitted.weights}
    for site, own in fitted.by_site.items():
        if isinstance(own, Tensor):
            tensors[key_of(site)] = own
        elif own is not None:
            tensors |= {key_of(site, part): tensor for part, tensor in own.items()}
    if (survey := fitted.setup.survey) is not None:
        trimmed = getattr(plan.learner, "needed_of", None)
        tensors[SURVEY] = trimmed(survey, fitted.strategy) if trimmed else survey
    save_file({key: one.detach().cpu().contiguous().clone() for key, one in tensors.items()}, folder / WEIGHTS)
    return content | {"weights_sha256": sha256_of(folder / WEIGHTS)}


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
                found[site][:, 0] += found[site][:, 1 + number] * float(
                    cast(LinearModel, model).units().centres[number]
                )
                found[site][:, 1 + number] = 0.0
    return found


def _checksum(content: Mapping[str, Any]) -> str:
    """The hash of the values alone, so that line ends and indentation may change."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def damaged(path: Path, cause: str) -> FedbenchError:
    return FedbenchError(f"{path} is damaged: {cause}. Take a fresh copy of the model's folder, or train it again.")


def read_model(folder: Path) -> ModelFile:
    path = folder / MODEL
    try:
        found = read_json(path)
    except FedbenchError as error:
        raise damaged(path, "it is not valid JSON") from error
    if not isinstance(found, dict) or not isinstance(version := found.get("format_version"), int):
        raise damaged(path, "it names no format")
    if version > FORMAT_VERSION:
        raise FedbenchError(f"{path} has format {version}, which a later fedbench wrote. To read it, upgrade.")
    if version == 1 and _CHECKSUM not in found:
        found = from_format_1(found)
    elif found.pop(_CHECKSUM, None) != _checksum(found):
        raise damaged(path, "it was changed after it was saved")
    return schema.parse(found, ModelFile, path)


def read_weights(folder: Path, model: ModelFile) -> dict[str, Tensor]:
    try:
        if sha256_of(folder / WEIGHTS) != model.weights_sha256:
            raise SafetensorError(f"it is not the file that {MODEL} was saved with")
        return load_file(folder / WEIGHTS)
    except (SafetensorError, FileNotFoundError) as error:
        raise damaged(folder / WEIGHTS, getattr(error, "strerror", None) or str(error)) from error

"""A kept model as a folder, for any data but scans: `model.json`, the user's files, and `weights.safetensors`."""

import dataclasses
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedbench.benchmarks import identity
from fedbench.columns import Column
from fedbench.core import Budget, Learner, Predictor, Rows
from fedbench.core.own_model import ALONE_PATIENTS, ALONE_SURVEY, OwnModel, PredictsOwn
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import Method, resolve
from fedbench.final.description import ColumnProfile
from fedbench.final.regression import Regression
from fedbench.final.site import Fitted
from fedbench.migrations.table_models import from_format_1
from fedbench.runtimes.link import Setup
from fedbench.runtimes.site import global_predictor
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError, listed, unknown_name
from fedbench.utils.files import read_json, sha256_of, write_json
from fedbench.utils.progress import log

FORMAT_VERSION = 2
MODEL, _WEIGHTS, _METHOD = "model.json", "weights.safetensors", "method.py"
_SURVEY, _CHECKSUM = "survey", "sha256"


@dataclass(frozen=True)
class ModelFile:
    data: Literal["real", "synthetic"]
    benchmark: identity.BenchmarkDescription
    benchmark_version: int
    budget: Budget
    method: str
    settings: dict[str, Any]
    patients: int
    """The training rows."""
    sites: dict[str, bool]
    """Those that it may be asked for, and whether their own model could be saved."""
    weights_sha256: str | None = None
    origins: dict[str, str] = field(default_factory=dict)
    """Where the user has the files that the folder holds copies of."""
    network: dict[str, Any] | None = None
    """What a dataset's network must still be when its file is executed again. The fields below are a table's."""
    penalty: float | None = None
    columns: tuple[Column, ...] = ()
    profiles: list[ColumnProfile] = field(default_factory=list)
    """Of each column, in all sites' patients."""
    terms: list[str] = field(default_factory=list)
    coefficients: dict[str, list[list[float]]] | None = None
    """A method's linear model, shared and at each site: for each output, the intercept and then the terms'."""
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


def is_saved_model(folder: Path) -> bool:
    return (folder / MODEL).is_file()


def write_folder(folder: Path, benchmark: Benchmark, method: Method, fitted: Fitted, own: Mapping[str, Any]) -> None:
    """Write `model.json` and the user's files. `own` has the fields that depend on the kind of model."""
    if method.source is not None:
        (folder / _METHOD).write_bytes(method.source)
    content = {
        "format_version": FORMAT_VERSION,
        "data": "synthetic" if benchmark.synthetic else "real",
        "benchmark": identity.described(dataclasses.replace(benchmark, device=None)),
        "benchmark_version": benchmark.version,
        "budget": vars(benchmark.budget),
        "method": method.name if method.source is None else _METHOD,
        "settings": method.settings_of(fitted.strategy),
        "patients": fitted.setup.patients,
        "sites": {site: one is not None for site, one in fitted.by_site.items()},
        "origins": identity.write_sources(benchmark, folder),
        **own,
    }
    write_json(folder / MODEL, content | {_CHECKSUM: _checksum(json.loads(json.dumps(content)))})


def write_weights(folder: Path, learner: Learner, fitted: Fitted) -> dict[str, str]:
    """Write the shared weights and each site's, and return the field of `model.json` that ties them to it."""
    tensors = {key_of(None): fitted.weights}
    for site, own in fitted.by_site.items():
        if isinstance(own, Tensor):
            tensors[key_of(site)] = own
        elif own is not None:
            tensors |= {key_of(site, part): tensor for part, tensor in own.items()}
    if (survey := fitted.setup.survey) is not None:
        tensors[_SURVEY] = learner.needed_of(survey, fitted.strategy)
    save_file({key: one.detach().cpu().contiguous().clone() for key, one in tensors.items()}, folder / _WEIGHTS)
    return {"weights_sha256": sha256_of(folder / _WEIGHTS)}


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


class SavedModel(ABC):
    """A model's folder, opened. That executes the user's files in it."""

    learner: Learner

    def __init__(self, folder: Path, file: ModelFile) -> None:
        self.folder, self.file = folder, file
        try:
            sources = identity.read_copies(file.benchmark, folder) | identity.read_sources(file.origins, folder)
            benchmark = identity.rebuilt(file.benchmark, sources)
            if benchmark.chosen_model and file.all_buffers:
                benchmark = benchmark.with_model(dataclasses.replace(benchmark.chosen_model, all_buffers=True))
            self.benchmark = benchmark.with_budget(file.budget)
            method = folder / _METHOD if file.method == _METHOD else file.method
            self.method = resolve(method, file.settings, file.budget)[0]
        except FedbenchError as error:
            raise FedbenchError(f"{folder / MODEL} is damaged, or needs what this machine lacks. {error}") from error

    def require_predictions(self, site: str | None) -> None:
        """Refuse a model, or a site's version of it, that can predict for nobody."""
        sites = self.file.sites
        if self.file.separated:
            raise FedbenchError(
                f"This model predicts for nobody: {listed(self.file.separated)} separated the training patients' "
                "outcomes, so there is no finite coefficient. Train it again with --penalty 1."
            )
        if site is None:
            return
        if not sites:
            raise FedbenchError(
                "Each site keeps its own version, in `model` in its folder, and this is the server's. Name that "
                "folder, or leave out --site."
            )
        if site not in sites:
            raise unknown_name("site", site, sites)
        if not sites[site]:
            cause = "has too few patients of each outcome for an intercept of its own"
            cause = cause if self.file.regression else f"has no saved version of this {self.method.name} model"
            raise FedbenchError(f"The site {site!r} {cause}. Leave out --site for the shared model.")

    def has_weights(self, site: str | None) -> bool:
        return bool(self.file.weights_sha256 and (key_of(site) in self._tensors or self._parts(site)))

    def predictor(self, site: str | None) -> Predictor:
        """Return the shared predictor or a site's, which reads each row alone.

        FedBN's shared model normalizes by the rows that it is given, so the sites' own models stand in for it.
        """
        if self._reads_rows_alone(predict := self._saved(site)):
            return predict
        own = {name: self._saved(name) for name, has_own in self.file.sites.items() if has_own and site is None}
        if not own or not all(map(self._reads_rows_alone, own.values())):
            raise FedbenchError(
                "This model's output for a patient depends on the other rows, as it does where a network normalizes "
                "by their statistics, so it predicts for nobody. For fedbn, take `model` in a site's folder, or train "
                "it again in one process. Otherwise train a network whose normalization keeps running statistics."
            )
        log.info("The shared model depends on the other rows, so the own models of %s are averaged.", listed([*own]))

        def blended(rows: Rows) -> Tensor:
            each = torch.stack([one(rows) for one in own.values()])
            return self.benchmark.outcome.blend(each, torch.full_like(each, 1 / len(each)))

        return blended

    @abstractmethod
    def _probes(self) -> tuple[Rows, Rows]:
        """Return two sets of made-up rows that differ in all but their first."""

    def _reads_rows_alone(self, predict: Predictor) -> bool:
        with blamed_on_user():
            first, again = (predict(rows)[0].detach() for rows in self._probes())
        return np.allclose(first, again, 1e-4, 1e-4, equal_nan=True)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        if not (path := self.folder / _WEIGHTS).is_file() or sha256_of(path) != self.file.weights_sha256:
            raise damaged(path, f"it is missing, or not the file that {MODEL} was saved with")
        return load_file(path)

    def _parts(self, site: str | None) -> dict[str, Tensor]:
        prefix = key_of(site, "")
        return {key.removeprefix(prefix): part for key, part in self._tensors.items() if key.startswith(prefix)}

    def _saved(self, site: str | None) -> Predictor:
        learner, strategy, parts = self.learner, self.method.strategy, self._parts(site)
        with blamed_on_user():
            model = Setup(self.file.patients, self._tensors.get(_SURVEY)).model(learner, strategy)
            if not parts:
                return global_predictor(strategy, model, self._tensors[key_of(site)])
            size = parts.get(ALONE_PATIENTS)
            alone = None if size is None else learner.model(strategy, parts.get(ALONE_SURVEY), int(size))
        return OwnModel(cast(PredictsOwn, strategy), model, parts, alone)

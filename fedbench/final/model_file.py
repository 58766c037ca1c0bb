"""`model.json`, the description of a kept model. Reading it needs no torch, and executes nothing."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fedbench.columns import Column
from fedbench.final.baseline import Baseline
from fedbench.final.column_profile import ColumnProfile
from fedbench.final.linear_model import Regression
from fedbench.migrations.table_models import from_format_1
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError, listed, unknown_name
from fedbench.utils.files import read_json, write_json

FORMAT_VERSION = 2
MODEL, METHOD = "model.json", "method.py"
_CHECKSUM = "sha256"


@dataclass(frozen=True)
class ModelFile:
    data: Literal["real", "synthetic"]
    benchmark: dict[str, Any]
    """As `identity.described` gives it."""
    benchmark_version: int
    budget: dict[str, Any]
    method: str
    settings: dict[str, Any]
    patients: int
    """The training rows."""
    sites: dict[str, bool]
    """The sites that the model may be asked for, and whether their own model could be saved."""
    weights_sha256: str | None = None
    origins: dict[str, str] = field(default_factory=dict)
    """Where the user has the files that the folder holds copies of, as paths from the folder."""
    network: dict[str, Any] | None = None
    """What a dataset's network must still be when its file is executed again. The fields below are a table's."""
    penalty: float | None = None
    columns: tuple[Column, ...] = ()
    profiles: list[ColumnProfile] = field(default_factory=list)
    """The profile of each column, in all sites' patients."""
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
    outcome: dict[str, Any] | None = None
    """As `outcomes.described` gives it."""
    baselines: dict[str, Baseline] = field(default_factory=dict)
    """For survival: each site's, and under "" the shared one."""

    @property
    def saved_sites(self) -> list[str | None]:
        """The sites that have their own model, after None for the shared one."""
        return [None, *(site for site, has_own in self.sites.items() if has_own)]

    def has_its_parts(self, outputs: int) -> bool:
        """Return whether a method's profiles and coefficients suit its columns, terms and sites."""
        widths = [len(profile.means) for profile in self.profiles]
        if not widths or widths != [max(len(column.levels), 1) for column in self.columns]:
            return False
        if self.patients < 1 or any(one.variance < 0 or not 0 <= one.known <= one.patients for one in self.profiles):
            return False
        shape, saved = [1 + len(self.terms)] * outputs, self.coefficients
        return saved is None or all(list(map(len, saved.get(key_of(site), ()))) == shape for site in self.saved_sites)

    def require_predictions(self, site: str | None) -> None:
        """Refuse a model, or a site's version of it, that can predict for nobody."""
        sites = self.sites
        if self.separated:
            raise FedbenchError(
                f"This model predicts for nobody: {listed(self.separated)} separated the training patients' "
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
            cause = cause if self.regression else f"has no saved version of this {self.method} model"
            raise FedbenchError(f"The site {site!r} {cause}. Leave out --site for the shared model.")


def key_of(site: str | None, part: str | None = None) -> str:
    """The name of a site's model, or of the shared one, in `coefficients` and among the weights."""
    if part is not None:
        return f"part {json.dumps(site)} {part}"
    return f"site {site}" if site else "shared"


def is_saved_model(folder: Path) -> bool:
    return (folder / MODEL).is_file()


def write_file(folder: Path, fields: Mapping[str, Any]) -> None:
    content = {"format_version": FORMAT_VERSION, **fields}
    write_json(folder / MODEL, content | {_CHECKSUM: _checksum(json.loads(json.dumps(content)))})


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

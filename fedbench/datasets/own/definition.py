"""The TOML file that says how to read a user's tables."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from fedbench.columns import LABEL, Column
from fedbench.datasets.harmonize.cells import tidy
from fedbench.errors import FedbenchError, unknown_name

if TYPE_CHECKING:
    from fedbench.outcomes.base import Outcome

FORMAT_VERSION = 1
MODELS = ("logistic", "mlp")
MAX_COLUMNS, MAX_LEVELS = 200, 50


def check_column_count(count: int) -> None:
    if not 0 < count <= MAX_COLUMNS:
        raise FedbenchError(f"A benchmark needs from 1 to {MAX_COLUMNS} columns, not {count}.")


@dataclass(frozen=True, kw_only=True)
class Definition:
    name: str
    data: Path
    label: str
    positive: tuple[str, ...]
    negative: tuple[str, ...]
    columns: tuple[Column, ...]
    site: str | None = None
    """The column that names each row's site. None if `data` is a folder, whose files' names do."""
    patient: str | None = None
    """The column of patient IDs, if a patient may have several rows."""
    outcome: "Outcome | None" = None
    """None is binary."""
    model: str = "logistic"
    synthetic: bool = False
    chunk: int = 100
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise unknown_name("model", self.model, MODELS)
        check_column_count(len(self.columns))
        taken = [tidy(name) for name in (self.label, self.site, self.patient) if name is not None]
        if len(set(taken)) < len(taken):
            raise FedbenchError("The label, the site and the patient must each have a column of their own.")
        if both := set(map(tidy, self.positive)) & set(map(tidy, self.negative)):
            raise FedbenchError(f"{min(both)!r} is listed as both positive and negative.")
        for column in self.columns:
            if column.name == LABEL or tidy(column.name) in taken:
                raise FedbenchError(
                    f"{column.name!r} cannot be a feature: the name is taken by the label, the site or the patient."
                )
            if column.kind != "numeric" and not 0 < len(set(column.levels)) == len(column.levels) <= MAX_LEVELS:
                raise FedbenchError(f"{column.name!r} needs from 1 to {MAX_LEVELS} levels, each listed once.")

    def text(self) -> str:
        plain = {key: value for key, value in vars(self).items() if key != "name" and value is not None}
        columns = {
            column.name: {"kind": column.kind, "may_be_unknown": column.may_be_unknown}
            | ({"levels": column.levels} if column.levels else {})
            for column in self.columns
        }
        return tomli_w.dumps({"format_version": FORMAT_VERSION, **plain, "data": str(self.data), "columns": columns})


_TYPES = {"positive": list, "negative": list, "columns": dict, "synthetic": bool, "chunk": int, "format_version": int}


def read_definition(path: Path) -> Definition:
    return parse_definition(path.read_text("utf-8-sig", "replace"), path.resolve())


def parse_definition(text: str, path: Path) -> Definition:
    """`path` gives the name, and the folder that `data` is relative to."""
    try:
        found = tomllib.loads(text)
        if found.pop("format_version", None) != FORMAT_VERSION:
            raise ValueError(f"it needs format_version = {FORMAT_VERSION}")
        if wrong := [key for key, value in found.items() if not isinstance(value, _TYPES.get(key, str))]:
            raise ValueError(f"{', '.join(wrong)} is no setting, or has the wrong kind of value")
        found["columns"] = tuple(_column(name, **declared) for name, declared in found["columns"].items())
        found |= {key: tuple(map(str, found[key])) for key in ("positive", "negative")}
        found["data"] = path.parent / Path(found["data"]).expanduser()
        return Definition(name=path.stem, **found)
    except (ValueError, TypeError, KeyError, FedbenchError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FedbenchError(f"{path} does not define a benchmark: {cause}") from error


def _column(name: str, kind: Any, levels: Any = (), may_be_unknown: Any = False) -> Column:
    if not isinstance(levels, list | tuple) or not isinstance(may_be_unknown, bool):
        raise ValueError(f"for {name!r}, levels must be a list, and may_be_unknown true or false without quotes")
    if kind not in ("numeric", "ordinal", "categorical") or (kind == "numeric" and levels):
        raise ValueError(f"{name!r} must be numeric, or ordinal or categorical with levels")
    return Column(name, kind, tuple(map(str, levels)), may_be_unknown=may_be_unknown)

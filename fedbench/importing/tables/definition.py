"""The TOML file that says how to read a user's tables."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
import tomli_w

from fedbench.columns import LABEL, Column
from fedbench.importing.tables.target import KINDS, Coding, Target
from fedbench.migrations.definitions import upgraded
from fedbench.reading.cells import tidy
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError, unknown_name

if TYPE_CHECKING:
    from fedbench.outcomes.base import Outcome

MODELS = {"linear": "logistic", "logistic": "logistic", "mlp": "mlp"}
"""Each name that a user may give, with the one that stored runs have."""
MAX_LEVELS = 50
FORMAT_VERSION = 3
PROTOCOL = 3
"""The version of the protocol that a new benchmark gets, which is the suite's."""
NO_IDS = "none"
"""In place of a column of patient IDs, it says that each row is another patient."""


def stored_model(name: str) -> str:
    if name not in MODELS:
        raise unknown_name("model", name, MODELS)
    return MODELS[name]


@dataclass(frozen=True, kw_only=True)
class Definition:
    name: str
    data: Path
    target: Target
    columns: tuple[Column, ...]
    site: str | None = None
    """The column that names each row's site. None if `data` is a folder, whose files' names do."""
    patient: str | None = None
    """The column of patient IDs, if a patient may have several rows. Or `NO_IDS`."""
    missing: tuple[str, ...] = ()
    """Each code for unknown as `COLUMN=CODE`, and `none` if the user has said that there is no other."""
    keep: tuple[str, ...] = ()
    """The columns that the user has confirmed as they are."""
    protocol: int = PROTOCOL
    model: str = "logistic"
    synthetic: bool = False
    chunk: int = 100
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", stored_model(self.model))
        if not self.columns:
            raise FedbenchError("A benchmark needs at least one column besides the outcome, the site and the patient.")
        taken = check_roles(*self.roles)
        for column in self.columns:
            if column.name == LABEL or tidy(column.name) in taken:
                raise FedbenchError(
                    f"{column.name!r} cannot be a feature: the name is kept for the outcome, the site or the patient. "
                    "Rename the column, or leave it out with --ignore."
                )
            if column.kind == "numeric" and column.levels:
                raise FedbenchError(f"{column.name!r} has levels, and so must be ordinal or categorical.")
            if column.kind != "numeric" and not 0 < len(set(column.levels)) == len(column.levels) <= MAX_LEVELS:
                raise FedbenchError(f"{column.name!r} needs from 1 to {MAX_LEVELS} levels, each listed once.")

    @property
    def id_column(self) -> str | None:
        return None if self.patient == NO_IDS else self.patient

    @property
    def roles(self) -> list[str]:
        """The columns that hold the outcome, the site and the patient."""
        return [name for name in (*self.target.headers, self.target.start, self.site, self.id_column) if name]

    @property
    def used(self) -> list[str]:
        return [*(column.name for column in self.columns), *self.roles]

    @property
    def reading(self) -> dict[str, Any]:
        """The entries that tell another machine how to read its own table."""
        # That these tables have no other code says nothing of that one.
        codes = [text for text in self.missing if "=" in text]
        found = {"site": self.site, "patient": self.patient, "missing": codes, "keep": self.keep}
        return json.loads(json.dumps(_entries(self.target) | {key: value for key, value in found.items() if value}))

    @property
    def outcome(self) -> "Outcome | None":
        """None is binary."""
        return self.target.outcome

    @property
    def model_title(self) -> str:
        return "linear" if self.model == "logistic" and self.target.kind != "binary" else self.model

    def text(self) -> str:
        optional = {key: getattr(self, key) for key in _Settings.__struct_fields__ if key not in ("data", "columns")}
        settings = {key: value for key, value in optional.items() if value is not None} | {"model": self.model_title}
        columns = {
            column.name: {"kind": column.kind, "may_be_unknown": column.may_be_unknown}
            | ({"levels": column.levels} if column.levels else {})
            for column in self.columns
        }
        head = {"format_version": FORMAT_VERSION, "data": str(self.data)}
        return tomli_w.dumps(head | _entries(self.target) | settings | {"columns": columns})


def check_roles(*names: str | None) -> set[str]:
    """The tidy names of the columns that are no features."""
    taken = [tidy(name) for name in names if name is not None]
    if len(set(taken)) < len(taken):
        raise FedbenchError("Each part of the outcome, the site and the patient must have a column of their own.")
    return set(taken)


def _entries(target: Target) -> dict[str, Any]:
    codings, first = {name: vars(coding) for name, coding in target.codings.items()}, target.headers[0]
    if target.kind == "binary":
        return {"label": first, **codings[first]}
    if target.kind == "labels":
        return {"outcome": "labels", "labels": codings}
    if target.kind == "survival":
        start = {"start": target.start} if target.start else {}
        return {"outcome": "survival", **start, "time": first, "event": target.headers[1], **codings[target.headers[1]]}
    return {"outcome": target.kind, "label": first} | ({"classes": target.classes} if target.classes else {})


_Words = list[str | int | float | bool]


def _texts(words: _Words) -> tuple[str, ...]:
    return tuple(map(str, words))


class _Column(msgspec.Struct, forbid_unknown_fields=True):
    kind: Literal["numeric", "ordinal", "categorical"]
    levels: _Words = msgspec.field(default_factory=list)
    may_be_unknown: bool = False


class _Coding(msgspec.Struct, forbid_unknown_fields=True):
    positive: _Words
    negative: _Words


def _coding(stored: "_Coding | _Binary | _Survival") -> Coding:
    return Coding(_texts(stored.positive), _texts(stored.negative))


class _Settings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    data: str
    columns: dict[str, Any]
    site: str | None = None
    patient: str | None = None
    missing: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    protocol: Literal[2, 3] = 3
    model: str = "logistic"
    synthetic: bool = False
    chunk: Annotated[int, msgspec.Meta(ge=1)] = 100
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None


class _Binary(_Settings):
    label: str
    positive: _Words
    negative: _Words

    def target(self) -> Target:
        return Target("binary", (self.label,), {self.label: _coding(self)})


class _Classes(_Settings):
    label: str
    classes: _Words

    def target(self) -> Target:
        return Target("classes", (self.label,), classes=_texts(self.classes))


class _Labels(_Settings):
    labels: dict[str, _Coding]

    def target(self) -> Target:
        return Target("labels", tuple(self.labels), {name: _coding(stored) for name, stored in self.labels.items()})


class _Number(_Settings):
    label: str

    def target(self) -> Target:
        return Target("number", (self.label,))


class _Survival(_Settings):
    time: str
    event: str
    positive: _Words
    negative: _Words
    start: str | None = None

    def target(self) -> Target:
        return Target("survival", (self.time, self.event), {self.event: _coding(self)}, start=self.start)


_STORED: Mapping[str, type[_Binary | _Classes | _Labels | _Number | _Survival]] = dict(
    zip(KINDS, (_Binary, _Classes, _Labels, _Number, _Survival), strict=True)
)


def read_definition(path: Path) -> Definition:
    return parse_definition(path.read_text("utf-8-sig", "replace"), path.resolve())


def parse_definition(text: str, path: Path) -> Definition:
    """`path` gives the name, and the folder that `data` is relative to."""
    try:
        found = upgraded(tomllib.loads(text))
        if found.pop("format_version", None) != FORMAT_VERSION:
            raise FedbenchError(f"It needs format_version = {FORMAT_VERSION}. If a later fedbench wrote it, upgrade.")
        return _of_entries(found, path)
    except (tomllib.TOMLDecodeError, FedbenchError) as error:
        raise FedbenchError(f"{path} does not define a benchmark. {error}") from error


def of_reading(reading: Mapping[str, Any], columns: tuple[Column, ...]) -> Definition:
    """A definition without data, from its `reading` and the columns to read."""
    return _of_entries({**reading, "data": "", "columns": {}}, Path("study"), columns)


def _of_entries(found: dict[str, Any], path: Path, columns: tuple[Column, ...] = ()) -> Definition:
    if (kind := str(found.pop("outcome", "binary"))) not in _STORED:
        raise unknown_name("outcome", kind, _STORED)
    stored = schema.parse(found, _STORED[kind], "It")
    settings = {key: getattr(stored, key) for key in _Settings.__struct_fields__}
    settings["columns"] = columns or tuple(_column(name, declared) for name, declared in stored.columns.items())
    settings["data"] = path.parent / Path(stored.data).expanduser()
    return Definition(name=path.stem, target=stored.target(), **settings)


def _column(name: str, declared: Any) -> Column:
    """Each is parsed alone, because msgspec's messages leave out a table's keys."""
    stored = schema.parse(declared, _Column, f"Its column {name!r}")
    return Column(name, stored.kind, _texts(stored.levels), may_be_unknown=stored.may_be_unknown)

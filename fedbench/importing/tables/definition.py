"""The TOML file that says how to read a user's tables."""

import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Final, Literal

import msgspec
import tomli_w

from fedbench.columns import LABEL, Column
from fedbench.importing.tables import dates
from fedbench.importing.tables.target import KINDS, FlagWords, OutcomeColumns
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
PROTOCOL: Final = 3
"""The version of the protocol that a new benchmark gets, which is the suite's."""
NO_IDS = "none"
"""In place of a column of patient IDs, it says that each row is another patient."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a user says of the tables. Each field is an entry of the file, and most are options of `new_benchmark`."""

    site: str | None = None
    """The column that names each row's site. None if the names of files or sheets do."""
    patient: str | None = None
    """The column of patient IDs, if a patient may have several rows. Or `NO_IDS`."""
    split_at: str | None = None
    """`COLUMN=VALUE`: the date or number from which rows are tested."""
    missing: tuple[str, ...] = ()
    """Each code for unknown as `COLUMN=CODE`, and `none` if the user has said that there is no other."""
    keep: tuple[str, ...] = ()
    """The columns that the user has confirmed as they are."""
    protocol: Literal[2, 3] = PROTOCOL
    model: str = "logistic"
    synthetic: bool = False
    chunk: Annotated[int, msgspec.Meta(ge=1)] = 100
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise unknown_name("model", self.model, MODELS)
        object.__setattr__(self, "model", MODELS[self.model])
        if self.split_at is not None:
            dates.cut_of(self.split_at)

    @property
    def id_column(self) -> str | None:
        return None if self.patient == NO_IDS else self.patient

    @property
    def split_column(self) -> str | None:
        return self.split_at and self.split_at.rpartition("=")[0].strip()

    def roles_with(self, headers: Sequence[str], start: str | None) -> list[str]:
        """Return the columns that are no features. The split may be by the date at which follow-up starts."""
        split = None if start and tidy(start) == tidy(self.split_column or "") else self.split_column
        roles = [name for name in (*headers, start, self.site, self.id_column, split) if name]
        if len(set(map(tidy, roles))) < len(roles):
            raise FedbenchError(
                "Each part of the outcome, the site, the patient and the split must have a column of their own."
            )
        return roles


@dataclass(frozen=True, kw_only=True)
class Definition(Settings):
    name: str
    data: Path
    target: OutcomeColumns
    columns: tuple[Column, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.columns:
            raise FedbenchError("A benchmark needs at least one column besides the outcome, the site and the patient.")
        taken = set(map(tidy, self.roles))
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
    def roles(self) -> list[str]:
        return self.roles_with(self.target.headers, self.target.start)

    @property
    def used(self) -> list[str]:
        return [*(column.name for column in self.columns), *self.roles]

    @property
    def reading(self) -> dict[str, Any]:
        """The entries that tell another machine how to read its own table."""
        # That these tables have no other code says nothing of that one.
        codes = [text for text in self.missing if "=" in text]
        found = {
            "site": self.site,
            "patient": self.patient,
            "split_at": self.split_at,
            "missing": codes,
            "keep": self.keep,
        }
        return json.loads(json.dumps(_entries(self.target) | {key: value for key, value in found.items() if value}))

    @property
    def outcome(self) -> "Outcome | None":
        """The outcome, or None for a binary one."""
        return self.target.outcome

    @property
    def model_title(self) -> str:
        return "linear" if self.model == "logistic" and self.target.kind != "binary" else self.model

    def text(self) -> str:
        settings = {key: value for key in _SETTINGS if (value := getattr(self, key)) is not None}
        columns = {
            column.name: {"kind": column.kind, "may_be_unknown": column.may_be_unknown}
            | ({"levels": column.levels} if column.levels else {})
            for column in self.columns
        }
        head = {"format_version": FORMAT_VERSION, "data": str(self.data)}
        return tomli_w.dumps(head | _entries(self.target) | settings | {"model": self.model_title, "columns": columns})


_SETTINGS = [field.name for field in fields(Settings)]


def _entries(target: OutcomeColumns) -> dict[str, Any]:
    codings, first = {name: vars(coding) for name, coding in target.codings.items()}, target.headers[0]
    if target.kind == "binary":
        return {"label": first, **codings[first]}
    if target.kind == "labels":
        return {"outcome": "labels", "labels": codings}
    if target.kind == "survival":
        start = {"start": target.start} if target.start else {}
        return {"outcome": "survival", **start, "time": first, "event": target.headers[1], **codings[target.headers[1]]}
    return {"outcome": target.kind, "label": first} | ({"classes": target.classes} if target.kind == "classes" else {})


_Words = list[str | int | float | bool]


def _texts(words: _Words) -> tuple[str, ...]:
    return tuple(map(str, words))


class _Column(msgspec.Struct, forbid_unknown_fields=True):
    kind: Literal["numeric", "ordinal", "categorical"]
    levels: _Words = msgspec.field(default_factory=list)
    may_be_unknown: bool = False


class _FlagWords(msgspec.Struct, forbid_unknown_fields=True):
    positive: _Words
    negative: _Words


class _Entries(msgspec.Struct, forbid_unknown_fields=True):
    """A file's entries besides its settings. Those of the outcome depend on its kind."""

    data: str
    columns: dict[str, Any]
    outcome: str = "binary"
    label: str = ""
    time: str = ""
    event: str = ""
    start: str | None = None
    positive: _Words = []
    negative: _Words = []
    classes: _Words = []
    labels: dict[str, _FlagWords] = {}

    def target(self) -> OutcomeColumns:
        if self.outcome not in KINDS:
            raise unknown_name("outcome", self.outcome, KINDS)
        headers = {"labels": tuple(self.labels), "survival": (self.time, self.event)}.get(self.outcome, (self.label,))
        if not headers or not all(headers):
            raise FedbenchError("It does not name the outcome's columns.")
        coded = (
            {headers[-1]: _FlagWords(self.positive, self.negative)}
            if self.outcome in ("binary", "survival")
            else self.labels
        )
        codings = {name: FlagWords(_texts(own.positive), _texts(own.negative)) for name, own in coded.items()}
        return OutcomeColumns(self.outcome, headers, codings, _texts(self.classes), self.start)


def read_definition(path: Path) -> Definition:
    path = path.resolve()
    try:
        found = upgraded(tomllib.loads(path.read_text("utf-8-sig", "replace")))
        if found.pop("format_version", None) != FORMAT_VERSION:
            raise FedbenchError(f"It needs format_version = {FORMAT_VERSION}. If a later fedbench wrote it, upgrade.")
        return _of_entries(found, path)
    except (tomllib.TOMLDecodeError, FedbenchError) as error:
        raise FedbenchError(f"{path} does not define a benchmark. {error}") from error


def of_reading(reading: Mapping[str, Any], columns: tuple[Column, ...]) -> Definition:
    """A definition without data, from its `reading` and the columns to read."""
    return _of_entries({**reading, "data": "", "columns": {}}, Path("study"), columns)


def _of_entries(found: dict[str, Any], path: Path, columns: tuple[Column, ...] = ()) -> Definition:
    """Return the definition with these entries. `path` gives the name, and the folder that `data` is relative to."""
    settings = schema.parse({key: found.pop(key) for key in _SETTINGS if key in found}, Settings, "It")
    stored = schema.parse(found, _Entries, "It")
    target, data = stored.target(), path.parent / Path(stored.data).expanduser()
    if unused := found.keys() - _entries(target).keys() - {"data", "columns", "outcome"}:
        raise FedbenchError(f"A {target.kind} outcome takes no `{min(unused)}`.")
    columns = columns or tuple(_column(name, declared) for name, declared in stored.columns.items())
    return Definition(name=path.stem, data=data, target=target, columns=columns, **vars(settings))


def _column(name: str, declared: Any) -> Column:
    """Each is parsed alone, because msgspec's messages leave out a table's keys."""
    stored = schema.parse(declared, _Column, f"Its column {name!r}")
    return Column(name, stored.kind, _texts(stored.levels), may_be_unknown=stored.may_be_unknown)

"""A mapping file: what a user says about a table that its headers and cells do not."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from fedbench.reading.cells import text_of, tidy, whole_number
from fedbench.reading.remedies import as_entry, as_option
from fedbench.utils.errors import FedbenchError, unknown_name

MappingSource = str | Path | Mapping[str, Any] | None


@dataclass(frozen=True)
class FileMapping:
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """A field's headers. With none, the file is said to lack the field."""
    units: Mapping[str, str | float] = field(default_factory=dict)
    """A field's unit, or the factor that converts it."""
    values: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For each field, what to read in place of a cell, by its `value_key`."""
    sheet: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    options: frozenset[str] = frozenset()
    """The settings that the command also takes as options. The file has no such entry."""

    def remedy(self, name: str, value: str) -> str:
        return (as_option if name in self.options else as_entry)(name, value)


def entries_of(given: MappingSource) -> dict[str, Any]:
    """The entries of a TOML file, or of a dictionary of the same shape."""
    if isinstance(given, str | Path):
        try:
            given = tomllib.loads(Path(given).read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise FedbenchError(
                f"{given} is not TOML in UTF-8: {error}. A mapping file has a line [columns], and below it lines of "
                'the form field = "My header", with straight quotes.'
            ) from error
    return dict(given or {})


def read_mapping(given: MappingSource, **options: str | None) -> FileMapping:
    """The checked mapping. `options` that are set take precedence over its entries."""
    given = entries_of(given)
    known = [item.name for item in fields(FileMapping) if item.name != "options"]
    for name in given:
        if name not in known:
            raise unknown_name("entry of the mapping file", name, known)
    mapping = FileMapping(
        {name: _headers(name, headers) for name, headers in _section(given, "columns").items()},
        {name: _checked(f"units.{name}", unit, str, int, float) for name, unit in _section(given, "units").items()},
        {name: _replacements(name, pairs) for name, pairs in _section(given, "values").items()},
        **{name: _checked(name, given[name], str) for name in ("sheet", "encoding", "decimal") if name in given},
    )
    stated: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    return replace(mapping, options=frozenset(options), **stated)


def value_key(text: str) -> str:
    """One key for `03`, `3` and `3.0`, which a spreadsheet turns into each other."""
    number = whole_number(text) if re.fullmatch(r"-?\d+(?:[.,]00?)?", text) else None
    return text if number is None else str(number)


def _checked(name: str, value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        expected = f"a section, [{name}]" if Mapping in kinds else "text in quotes"
        raise FedbenchError(f"In the mapping file, {name} must be {expected}, not {value!r}.")
    return value


def _section(given: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return _checked(name, given.get(name, {}), Mapping)


def _headers(name: str, headers: Any) -> tuple[str, ...]:
    listed = headers if isinstance(headers, list | tuple) else [headers]
    return tuple(_checked(f"columns.{name}", header, str) for header in listed)


def _replacements(name: str, pairs: Any) -> dict[str, str]:
    return {
        value_key(tidy(text_of(found))): tidy(text_of(_checked(f"values.{name}.{found}", meant, str, int, float)))
        for found, meant in _checked(f"values.{name}", pairs, Mapping).items()
    }

"""Stored JSON and TOML as typed values. A dataclass's annotations are its schema."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import read_json

Value = TypeVar("Value")


def parse(found: Any, kind: type[Value], source: object, folder: Path = Path()) -> Value:
    """A field that `found` lacks has its default. `source` names it in the message, and paths start at `folder`."""
    try:
        value = msgspec.convert(found, kind, dec_hook=lambda _, text: folder / text)
    except msgspec.ValidationError as error:
        raise FedbenchError(f"{source} is damaged: {error}.") from error
    _hold_defaults(value)
    return value


def _hold_defaults(value: Any) -> None:
    """msgspec leaves a default on the class, where `vars` does not see it."""
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        vars(value).update(fields)
        value = fields
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        _hold_defaults(part)


def read(path: Path, kind: type[Value], what: str, version: int) -> Value:
    """A JSON file whose `format_version` must be `version`."""
    found = read_json(path)
    if not isinstance(found, dict) or found.get("format_version") != version:
        raise FedbenchError(f"{path} is not {what} of format {version}. If a later fedbench wrote it, upgrade.")
    return parse(found, kind, path)

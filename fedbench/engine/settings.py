"""A setting as text or as any kind of number, brought to the type of its field."""

import dataclasses
import re
import types
import typing
from typing import Any

import numpy as np

from fedbench.utils.errors import FedbenchError
from fedbench.utils.scalars import plain

_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", type(None): "none"}
_WORDS = {"none": None, "true": True, "false": False}
_PATTERNS = {int: r"[+-]?\d+", float: r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?"}


def field_types(instance: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(type(instance))
    return {field.name: hints[field.name] for field in dataclasses.fields(instance)}


def convert(key: str, value: Any, annotation: Any, *, strict: bool) -> Any:
    """Return a setting as its field's type.

    `strict` refuses a value of another type. Without it only text is refused, since Python lets annotations lie.
    """
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    # A field that is meant for a tensor keeps one that has no axes.
    if isinstance(value, np.generic | tuple | list) or {int, float, bool} & set(kinds):
        value = plain(value)
    if isinstance(value, str):
        if str in kinds:
            return value
        if value.lower() in _WORDS and type(_WORDS[value.lower()]) in kinds:
            return _WORDS[value.lower()]
        for kind, pattern in _PATTERNS.items():
            if kind in kinds and re.fullmatch(pattern, value):
                return kind(value)
    elif type(value) in kinds:
        return value
    elif type(value) is int and float in kinds:
        return float(value)
    elif type(value) is float and int in kinds and value.is_integer():
        return int(value)
    elif type(value) is int and bool in kinds and value in (0, 1):
        return bool(value)
    elif not (strict and set(kinds) <= _EXPECTED.keys()):
        return value
    choices = " or ".join(_EXPECTED[kind] for kind in kinds if kind in _EXPECTED) or "set from Python"
    raise FedbenchError(f"{key} must be {choices}, not {value!r}.")

"""How values are spelled in the keys of stored work. Another spelling would orphan users' checkpoints.

A record is spelled `Title(field=value, ...)`. Its form fixes the title, and the fields that are always there. A field
that fedbench adds later enters only when it differs from its default, so that default must mean the behaviour before
it, and never change. A user's own class is spelled with its name and all the fields that it declares.
"""

import dataclasses
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Spelling(NamedTuple):
    title: str
    always: tuple[str, ...] = ()
    never: tuple[str, ...] = ()
    """Fields that change no result."""


class Spelled(NamedTuple):
    """A stand-in for a value whose spelling is known."""

    text: str


_FORMS: dict[type, Spelling] = {}
_SERVER_OPTIMIZER = ("server_pace", "beta1", "beta2", "tau")
# By a strategy's `name`, so that none has to be imported. A subclass inherits its parents' fields.
_STRATEGIES = {
    "one-shot": Spelling("OneShot"),
    "fedavg": Spelling("FedAvg"),
    "fedprox": Spelling("FedProx", ("mu",)),
    "scaffold": Spelling("Scaffold"),
    "fedadam": Spelling("FedAdam", _SERVER_OPTIMIZER),
    "fedyogi": Spelling("FedYogi", _SERVER_OPTIMIZER),
    "fedadagrad": Spelling("FedAdagrad", _SERVER_OPTIMIZER),
    "cyclic": Spelling("Cyclic", ("shuffle",)),
    "fedavg-finetune": Spelling("FedAvgFineTune", ("extra_rounds",)),
    "fednova": Spelling("FedNova"),
    "ditto": Spelling("Ditto", ("strength",)),
    "fedper": Spelling("FedPer"),
    "ensemble": Spelling("Ensemble"),
    "median": Spelling("Median"),
    "glore": Spelling("Glore"),
    "shrinkage": Spelling("Shrinkage", ("strength", "intercept_strength")),
    "lf2l": Spelling("Lf2l"),
    "lf2l-literal": Spelling("Lf2lLiteral"),
    "lf2l-distill": Spelling("Lf2lDistill", ("trust", "highest_beta")),
}


def freeze(kind: type, title: str, *always: str, never: tuple[str, ...] = ()) -> None:
    """Give a dataclass or a named tuple its form. Neither the title nor `always` may change afterwards."""
    _FORMS[kind] = Spelling(title, always, never)


def digest(*parts: Any) -> str:
    return hashlib.sha256(spell(parts).encode()).hexdigest()


def spell(value: Any, /, **written: str) -> str:
    """Return a value's text in a key. `written` gives the text of some of a record's own fields."""
    if isinstance(value, Spelled):
        return value.text
    if type(value) in (tuple, list):
        items = ", ".join(map(spell, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if not _is_record(value):
        return repr(value)
    kind = type(value)
    if not _is_ours(kind) and _has_own_repr(kind):
        # It may hide settings, which must still tell one run from another.
        changed = {field.name: field.value for field in _fields(value) if not field.is_default}
        return repr(value) + (spell(list(changed.items())) if changed else "")
    items = ", ".join(f"{name}={written.get(name) or spell(part)}" for name, part in stated(value).items())
    return f"{form.title if (form := _form_of(kind)) else kind.__qualname__}({items})"


def stated(record: Any) -> dict[str, Any]:
    """The fields that enter a key, with their values."""
    always: set[str] = set()
    never: set[str] = set()
    for kind in type(record).__mro__:
        if form := _form_of(kind):
            always.update(form.always)
            never.update(form.never)
        elif not _is_ours(kind):
            always.update(inspect.get_annotations(kind))
    return {
        field.name: field.value
        for field in _fields(record)
        if field.name not in never and ((field.name in always and field.shown) or not field.is_default)
    }


def defaults(kind: Any) -> dict[str, Any]:
    """Return the defaults of those fields of a dataclass that have one.

    A field that a stored file lacks has this value.
    """
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(kind)
        if field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
    }


class _Field(NamedTuple):
    name: str
    value: Any
    is_default: bool
    shown: bool


def _fields(record: Any) -> Iterator[_Field]:
    known: Mapping[str, Any]
    if dataclasses.is_dataclass(record):
        shown = {field.name: field.repr for field in dataclasses.fields(record) if field.init or field.repr}
        known = defaults(record)
    else:
        shown = dict.fromkeys(record._fields, True)
        known = record._field_defaults
    for name in shown:
        value = getattr(record, name)
        yield _Field(name, value, name in known and _same(value, known[name]), shown[name])


def _same(value: Any, default: Any) -> bool:
    # Arrays have no plain ==.
    return value == default if isinstance(value, int | float) else spell(value) == spell(default)


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) or (isinstance(value, tuple) and _is_ours(type(value)))


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("fedbench.")


def _has_own_repr(kind: type) -> bool:
    """Return whether a class has a `__repr__` of its own.

    The one that `dataclass` writes is wrapped in a guard against recursion.
    """
    return not hasattr(kind.__repr__, "__wrapped__")


def _form_of(kind: type) -> Spelling | None:
    return _FORMS.get(kind) or (_STRATEGIES.get(vars(kind).get("name", "")) if _is_ours(kind) else None)

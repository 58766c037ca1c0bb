"""The fields that a dataclass was given. Its values cannot tell, when one that was passed equals the default."""

import dataclasses
import inspect
import sys
from collections.abc import Mapping
from typing import Any, Self


class RemembersPassed:
    """The record is no field and is not in `vars`, so it leaves equality, `repr` and `asdict` alone."""

    __slots__ = ("__dict__", "__weakref__", "_passed")

    def __new__(cls, *values: Any, **named: Any) -> Self:
        instance, caller = super().__new__(cls), sys._getframe(1)
        if caller.f_globals is vars(dataclasses):
            # `replace` passes every field, and has no hook. Its first argument is the original.
            original = caller.f_locals[caller.f_code.co_varnames[0]]
            names = [*passed_to(original), *_changes(original, named)]
        else:
            positional = list(inspect.signature(cls.__init__).parameters)[1 : 1 + len(values)] if values else []
            names = [*positional, *named]
        object.__setattr__(instance, "_passed", frozenset(names))
        return instance

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, None]]:
        """Copies and pickles name the same fields to `__new__`."""
        return (), dict.fromkeys(sorted(passed_to(self)))

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without the slot, which a frozen class would refuse to restore."""
        return vars(self)


def passed_to(instance: RemembersPassed) -> frozenset[str]:
    return getattr(instance, "_passed", frozenset())


def _changes(original: Any, named: Mapping[str, Any]) -> list[str]:
    """`replace` puts the changes first, and then the original's own values in the order of the fields."""
    changes = list(named)
    for field in reversed(dataclasses.fields(original)):
        if changes and changes[-1] == field.name and named[field.name] is getattr(original, field.name):
            changes.pop()
    return changes

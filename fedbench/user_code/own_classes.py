"""A user's own class, such as an outcome or a design, as the file that defines it. Another machine runs that file."""

import sys
from collections.abc import Mapping
from typing import Any

from fedbench.outcomes.base import Outcome
from fedbench.user_code.sources import Source
from fedbench.utils import schema
from fedbench.utils.errors import FedbenchError

# A class keeps the text that it came from, whatever is edited later.
_sources: dict[type, Source] = {}


def is_outside(instance: object) -> bool:
    """Return whether the instance's class is not fedbench's own."""
    return not type(instance).__module__.startswith("fedbench.")


def source_of(instance: object) -> Source | None:
    """Return the file of an outside class. One from a script, a notebook or a function has none that could be run."""
    kind = type(instance)
    if kind not in _sources and is_outside(instance) and kind.__module__ != "__main__":
        module = sys.modules.get(kind.__module__)
        if getattr(module, kind.__name__, None) is kind and (path := getattr(module, "__file__", None)):
            _sources[kind] = Source.read(path)
    return _sources.get(kind)


def class_in(source: Source, name: str) -> Any:
    """Execute the file, and return its class of this name."""
    if not isinstance(kind := source.execute().get(name), type):
        raise FedbenchError(f"{source.path} defines no class {name}.")
    _sources[kind] = source
    return kind


def outcome_in(source: Source, described: Mapping[str, Any]) -> Outcome:
    """Return the outcome that `outcomes.described` gave this description of."""
    return schema.parse(described, class_in(source, described["class"]), "The outcome")

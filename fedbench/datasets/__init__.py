"""The datasets. Each has a module with its `CARD`, a `load` function and the `REMOTES` that it downloads."""

import importlib
from types import ModuleType
from typing import Any

from fedbench.datasets.base import Card
from fedbench.errors import unknown_name

__all__ = ["Card", "card", "load", "names"]

_MODULES = {
    "prostate": "prostate.cohorts",
    "prostate-19": "prostate.nineteen",
    "prostate-synthetic": "prostate.synthetic",
    "heart": "heart.complete",
    "heart-mixed": "heart.mixed",
    "spc": "spc.registries",
    "spc-synthetic": "spc.synthetic",
    "picai": "picai.public",
    "picai-phantom": "picai.phantom",
}


def names() -> list[str]:
    return list(_MODULES)


def module_of(name: str) -> ModuleType:
    if name not in _MODULES:
        raise unknown_name("dataset", name, _MODULES)
    return importlib.import_module(f"{__name__}.{_MODULES[name]}")


def card(name: str) -> Card:
    """A dataset's description, without fetching it."""
    return module_of(name).CARD


def load(name: str, **options: Any) -> Any:
    """Fetch, verify and harmonize a dataset. `options` go to that dataset's own `load`."""
    return module_of(name).load(**options)

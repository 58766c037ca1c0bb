"""The built-in datasets. Each has a module with its `CARD`, a `load` function and the `REMOTES` that it downloads."""

import importlib
from types import ModuleType
from typing import Any

from fedbench.datasets.base import Card
from fedbench.utils import plugins
from fedbench.utils.errors import unknown_name

__all__ = ["Card", "card", "load", "names"]

COLLECTIONS = ("skin", "skin-masks", "mitoses", "verbal-autopsy", "heart-sounds", "sepsis")
"""The datasets of images, sound, text or time series, which load as a `Collection`."""
MRI = ("picai", "picai-phantom", "picai-phantom-hard")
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
    "picai-phantom-hard": "picai.phantom_hard",
    "blood-cells": "blood_cells",
} | {name: f"studies.{name.replace('-', '_')}" for name in plugins.STUDIES}
_MODULES |= {name: f"deep.{name.replace('-', '_')}" for name in COLLECTIONS}


def names() -> list[str]:
    return list(_MODULES)


def remotes(name: str) -> tuple[Any, ...]:
    return getattr(_module(name), "REMOTES", ())


def card(name: str) -> Card:
    return _module(name).CARD


def load(name: str, **options: Any) -> Any:
    return _module(name).load(**options)


def _module(name: str) -> ModuleType:
    if name not in _MODULES:
        raise unknown_name("dataset", name, _MODULES)
    return importlib.import_module(f"{__name__}.{_MODULES[name]}")

"""The datasets. Each has a module with its `CARD`, a `load` function and the `REMOTES` that it downloads."""

import importlib
from types import ModuleType
from typing import Any

from fedbench.datasets.base import Card
from fedbench.utils import plugins
from fedbench.utils.errors import FedbenchError, unknown_name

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
    "picai-phantom-hard": "picai.phantom_hard",
    "blood-cells": "blood_cells",
} | {name: f"studies.{name.replace('-', '_')}" for name in plugins.STUDIES}


def names() -> list[str]:
    """The built-in datasets, then other packages', then the user's own."""
    return list({**_MODULES, **plugins.registered("datasets"), **plugins.own_definitions()})


def remotes(name: str) -> tuple[Any, ...]:
    """The files that a dataset downloads."""
    if name not in names():
        raise unknown_name("dataset", name, names())
    return getattr(_module(name), "REMOTES", ()) if _is_ours(name) else ()


def card(name: str) -> Card:
    """A dataset's description. A built-in one is not fetched for this."""
    return _module(name).CARD if _is_ours(name) else load(name).card


def load(name: str, **options: Any) -> Any:
    """Fetch, verify and harmonize a dataset. `options` go to that dataset's own `load`."""
    if _is_ours(name):
        return _module(name).load(**options)
    if point := plugins.registered("datasets").get(name):
        from fedbench.datasets.tabular import TabularDataset

        if not isinstance(dataset := plugins.load_plugin(point)(**options), TabularDataset):
            raise FedbenchError(f"{point.value} must return a fedbench.TabularDataset, not {type(dataset).__name__}.")
        return dataset
    if path := plugins.own_definitions().get(name):
        from fedbench.datasets.own import definition, loading
        from fedbench.datasets.own_images import definition as images

        if images.defines_images(path):
            return images.load(images.read_definition(path), **options)
        return loading.load(definition.read_definition(path), **options)
    raise unknown_name("dataset", name, names())


def _is_ours(name: str) -> bool:
    return name in _MODULES and not plugins.overrides(name)


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_MODULES[name]}")

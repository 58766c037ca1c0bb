"""Every dataset by its name: the built-in ones, other packages', and the user's own, which win over the others."""

from typing import Any

from fedbench import datasets
from fedbench.utils import plugins
from fedbench.utils.errors import FedbenchError, unknown_name


def names() -> list[str]:
    return list(dict.fromkeys((*datasets.names(), *plugins.registered("datasets"), *plugins.own_definitions())))


def is_built_in(name: str) -> bool:
    if name not in names():
        raise unknown_name("dataset", name, names())
    return name in datasets.names() and not plugins.overrides(name)


def remotes(name: str) -> tuple[Any, ...]:
    """Return the files that a dataset downloads."""
    return datasets.remotes(name) if is_built_in(name) else ()


def card(name: str) -> datasets.Card:
    """Return a dataset's description. A built-in one is not fetched for this."""
    return datasets.card(name) if is_built_in(name) else load(name).card


def load(name: str, **options: Any) -> Any:
    """Fetch, verify and harmonize a dataset. `options` go to that dataset's own `load`."""
    if is_built_in(name):
        return datasets.load(name, **options)
    if point := plugins.registered("datasets").get(name):
        from fedbench.datasets.tabular import TabularDataset

        if not isinstance(dataset := plugins.load_plugin(point)(**options), TabularDataset):
            raise FedbenchError(f"{point.value} must return a fedbench.TabularDataset, not {type(dataset).__name__}.")
        return dataset
    from fedbench.importing.images import definition as images
    from fedbench.importing.tables import definition, loading

    if images.defines_images(path := plugins.own_definitions()[name]):
        return images.load(images.read_definition(path), **options)
    return loading.load(definition.read_definition(path), **options)

"""Helpers for the tests of networks on mixed columns."""

from dataclasses import replace


def with_values(experiment, tables):
    """The experiment with other values at some silos."""
    changed = {silo: replace(experiment.silos[silo], values=table) for silo, table in tables.items()}
    return replace(experiment, silos={**experiment.silos, **changed})

"""Turning tables as people keep them into a dataset's columns, with an account of every row."""

from pathlib import Path

from fedbench.datasets.harmonize import prostate
from fedbench.datasets.harmonize.engine import Harmonized, apply_schema
from fedbench.datasets.harmonize.mapping import MappingSource, read_mapping
from fedbench.datasets.harmonize.report import Finding, Report
from fedbench.datasets.harmonize.sources import SUFFIXES
from fedbench.datasets.harmonize.table import Table, read_table
from fedbench.utils.errors import unknown_name

__all__ = ["SUFFIXES", "Finding", "Harmonized", "Report", "Table", "harmonize", "read_table"]

_SCHEMAS = {"prostate": prostate.schema}


def harmonize(
    path: str | Path,
    schema: str = "prostate",
    *,
    mapping: MappingSource = None,
    fill_median: bool = False,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
) -> Harmonized:
    """Read a hospital's table, and return a frame with a row for each patient and a report of what was done.

    `mapping` is a TOML file, or a dictionary like one, for headers, units and words that are not known.
    `fill_median` fills missing volumes, whose rows are otherwise dropped. What can be read in two ways raises
    `FedbenchError`.
    """
    if schema not in _SCHEMAS:
        raise unknown_name("schema", schema, _SCHEMAS)
    stated = read_mapping(mapping, sheet=sheet, encoding=encoding, decimal=decimal)
    return apply_schema(Path(path), _SCHEMAS[schema](fill_median), stated)

"""Working out a definition's columns from the tables, for the user to review."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd

from fedbench.columns import LABEL, Column
from fedbench.importing.tables import dates, files
from fedbench.importing.tables.definition import MAX_LEVELS
from fedbench.importing.tables.doubts import Doubts
from fedbench.importing.tables.identifiers import is_identifier
from fedbench.reading.cells import MISSING, text_of, tidy
from fedbench.reading.file_table import FileTable
from fedbench.reading.layout import without_unit
from fedbench.reading.remedies import as_option
from fedbench.reading.report import quoted
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.progress import log

_NUMBER_WITH_UNIT = re.compile(r"[<>≤≥$€£¥=]* ?[+-]?\d[\d.,]* ?(?:[%°$€£¥]|[^\W\d]+(?:/\S+)?)?[cf23]?")
_MOST_DOSES = 10
"""Up to this many values such as `5 mg` or `2a` are taken as categories."""


def feature_names(
    tables: Collection[FileTable], taken: Collection[str], only: Sequence[str], ignore: Sequence[str]
) -> list[str]:
    """The columns in `only`, or else all that are neither `taken` by the outcome, site and patient nor in `ignore`."""
    headers = files.headers_of(tables)
    only, ignore = ([full_name(name, headers) for name in names] for names in (only, ignore))
    for table in () if only else tables:
        for position, column in table.columns.items():
            if not table.headers[position] and any(map(text_of, column.distinct)):
                log.warning("%s: column %d has no header, and was left out.", table.source, position + 1)
    left_out = set(map(tidy, (*taken, *ignore)))
    if used := [name for name in only if tidy(name) in map(tidy, taken)]:
        log.warning("Not features, since they hold the outcome, the site or the patient: %s.", quoted(used))
    return [headers[key] for key in dict.fromkeys(map(tidy, only or list(headers))) if key not in left_out]


def full_name(name: str, headers: Mapping[str, str]) -> str:
    """The header that a user means. The name may lack what a row of units has added."""
    if tidy(name) in headers:
        return name
    longer = [header for header in headers.values() if tidy(without_unit(header)) == tidy(name)]
    if len(longer) != 1:
        raise unknown_name("column", name, headers.values())
    return longer[0]


def infer_columns(
    sites: Mapping[str, files.RowsOfSite], names: Sequence[str], chosen: bool, keep: Collection[str], doubts: Doubts
) -> tuple[Column, ...]:
    """The columns that leave no doubt. If the user has `chosen` each of `names`, none is taken for an identifier."""
    columns = []
    for name in names:
        with doubts.noting():
            columns.append(_column(name, sites, chosen, files.is_among(name, keep)))
    return tuple(columns)


def _column(name: str, sites: Mapping[str, files.RowsOfSite], chosen: bool, kept: bool) -> Column:
    ignore = as_option("ignore", name)
    if name == LABEL:
        raise FedbenchError(f"{name!r} cannot be a feature: the name is kept for the outcome. Rename it, or {ignore}.")
    if not kept and dates.are_dates(words := _words(name, sites)):
        raise FedbenchError(
            f"{name!r} holds dates, such as {quoted(words[:1])}. Replace each by a number, such as the year or an "
            f"age, or {ignore}."
        )
    typed = files.values_by_site(sites, name, partial(files.cells_of, numbers=True)).values()
    parts = [cells for cells in typed if not pd.isna(cells).all()]
    if not parts:
        raise FedbenchError(f"{name!r} is empty at every site. To leave it out, {ignore}.")
    numeric = list(map(files.is_numeric, parts))
    if not (kept or chosen) and is_identifier(name, parts):
        raise FedbenchError(
            f"{name!r} may identify patients or number the rows, and so give the outcome away. If it is a patient's "
            f"ID, {as_option('patient', name)}. For any other, {ignore}. If it is a feature, {as_option('keep', name)}."
        )
    gaps = len(parts) < len(sites) or any(pd.isna(part).any() for part in parts)
    if all(numeric):
        return Column(name, may_be_unknown=gaps)
    if any(numeric):
        raise FedbenchError(f"{name!r} holds numbers in some files and words in others. Code it alike, or {ignore}.")
    cells = files.values_by_site(sites, name).values()
    levels = sorted(files.words_in(cells), key=tidy)
    measured = [word for word in levels if _NUMBER_WITH_UNIT.fullmatch(tidy(word))]
    if not kept and len(measured) > max(_MOST_DOSES, len(levels) / 2):
        example = next((word for word in measured if re.search(r"[^\d.,+-]", word)), measured[0])
        as_categories = f" If they are categories, {as_option('keep', name)}." * (len(levels) <= MAX_LEVELS)
        raise FedbenchError(
            f"{name!r} holds numbers with a unit or a limit, such as {quoted([example])}. Leave only the number in "
            f"each cell, or {ignore}.{as_categories}"
        )
    if len(levels) > MAX_LEVELS:
        raise FedbenchError(
            f"{name!r} is text with {len(levels):,} values, and a category may have {MAX_LEVELS}. If it is a name or "
            f"free text, {ignore}."
        )
    counts = files.counted((cell for part in cells for cell in part), tidy)
    column = Column(name, "categorical", tuple(levels), may_be_unknown=gaps)
    return with_reference(column, max(levels, key=lambda level: counts[tidy(level)]))


def _words(name: str, sites: Mapping[str, files.RowsOfSite]) -> list[str]:
    """The column's distinct cells as they are written, so that 03.2020 keeps its zeros."""
    words: list[str] = []
    for table in files.tables_of(sites):
        if header := files.header_of(table, name):
            words += map(text_of, table.columns[table.headers.index(header)].distinct)
    return [word for word in dict.fromkeys(words) if word.casefold() not in MISSING]


def with_reference(column: Column, level: str) -> Column:
    """The column with this level first. A linear model compares each of the others with it."""
    if not column.levels:
        raise FedbenchError(f"{column.name!r} holds numbers, and so has no reference level.")
    if tidy(level) not in map(tidy, column.levels):
        raise unknown_name(f"level of {column.name}", level, column.levels)
    return replace(column, levels=tuple(sorted(column.levels, key=lambda own: tidy(own) != tidy(level))))

"""An outcome's number or time. A cell that is not plainly one is refused, since any guess would bias the outcome."""

import re

import pandas as pd

from fedbench.datasets.harmonize import Table
from fedbench.datasets.harmonize.cells import Ambiguous, Unreadable, parse_number, tidy
from fedbench.datasets.harmonize.report import quoted
from fedbench.datasets.own import files
from fedbench.datasets.own.identifiers import are_dates
from fedbench.errors import FedbenchError

_DATE = re.compile(r"\d{1,4}([-./])\d\d?\1\d{1,4}(?:[ t].*)?|\d{4}-\d\d|\d\d?[-./ ]+[^\W\d]{3,}[-./ ]+\d{2,4}")
_BOUND = re.compile(r"[<>≤≥].*\d.*|[\d.,]+ ?\+")
_FOR_DATES = "Give the time from the start of follow-up, such as the days from diagnosis to this date."


def numbers_of(table: Table, header: str, is_time: bool) -> pd.Series:
    """Floats by row number, with NaN for unknown."""
    try:
        values = files.cells_of(table, header, numbers=True)
    except FedbenchError:
        _refuse_text(table, header, is_time)
        raise
    if not pd.api.types.is_float_dtype(values):
        _refuse_text(table, header, is_time)
    if is_time and (values < 0).any():
        row = (values < 0).idxmax()
        raise FedbenchError(
            f"{table.source}, row {row}, column {header!r}: the time {values[row]:g} is negative, as in "
            f"{(values < 0).sum():,} of the rows. Correct it, or empty the cell to drop the row."
        )
    if is_time and values.notna().any() and are_dates(values.dropna().to_numpy()):
        raise FedbenchError(f"{table.source}: {header!r} holds dates, written as YYYYMMDD. {_FOR_DATES}")
    return values


def _refuse_text(table: Table, header: str, is_time: bool) -> None:
    notation = table.notation(table.headers.index(header))
    for row, word in files.known(files.cells_of(table, header)).dropna().drop_duplicates().items():
        try:
            parse_number(tidy(word), notation)
        except Ambiguous:
            continue
        except Unreadable:
            where = f"{table.source}, row {row}, column {header!r}"
            raise FedbenchError(f"{where}: {quoted([word])} {_fault(tidy(word), is_time)}") from None


def _fault(text: str, is_time: bool) -> str:
    if _DATE.fullmatch(text):
        return f"is a date. {_FOR_DATES}" if is_time else "is a date, and not a number. Correct the cell."
    if _BOUND.fullmatch(text):
        if is_time:
            return "is a limit. Write the number alone, and mark the row as censored in the event's column."
        return "is a limit, and not a value. Write the number that should stand for it, or empty it to drop the row."
    if re.search(r"\d", text):
        return "is not a plain number. Leave only the number in each cell, all in one unit."
    other = "" if is_time else " If the column holds categories, pass --outcome classes."
    return f"is not a number. Correct the cell, or empty it to drop the row.{other}"

"""An outcome's number or time. A cell that is not plainly one is refused, since any guess would bias the outcome."""

import re

import pandas as pd

from fedbench.importing.tables import dates, files
from fedbench.reading.cells import Ambiguous, Unreadable, parse_number, tidy
from fedbench.reading.file_table import FileTable
from fedbench.reading.remedies import Unsettled
from fedbench.reading.report import quoted
from fedbench.utils.errors import FedbenchError

_BOUND = re.compile(r"[<>≤≥].*\d.*|[\d.,]+ ?\+")


def times_of(table: FileTable, header: str, start: str | None) -> pd.Series:
    """The length of follow-up by row number. With `start`, it runs from that column's number or date."""
    ends = _text(table, header)
    if start is None:
        if _holds_dates(ends):
            cause = f"{table.source}: {header!r} holds dates. Give the time from the start of follow-up."
            raise Unsettled(cause, "Or if a column holds the date of that start", "start", "COLUMN")
        times = numbers_of(table, header, is_time=True)
    else:
        starts = _text(table, start := files.required_header(table, start))
        if _holds_dates(starts) or _holds_dates(ends):
            first, last = dates.as_days([starts, ends], table.source)
        else:
            first, last = (numbers_of(table, name, is_time=True) for name in (start, header))
        # Rounding keeps equal lengths tied, as 0.3 - 0.1 and 0.4 - 0.2 would not be.
        times = (last - first).round(9)
    if (times < 0).any():
        row, since = (times < 0).idxmax(), f" since {start!r}" if start else ""
        cause = (
            f"{table.source}, row {row}, column {header!r}: the time{since} {times[row]:g} is negative, as in "
            f"{(times < 0).sum():,} of the rows. Correct it, or empty the cell to drop the row."
        )
        raise FedbenchError(cause) if start else _or_unknown(cause, header, ends[row])
    return times


def moments_of(table: FileTable, header: str, split_at: str) -> pd.Series:
    """Return when each row was recorded, on the scale of the split's value."""
    cells, (_, by_date) = _text(table, header), dates.cut_of(split_at)
    if by_date:
        return dates.as_days([cells], table.source, months=True)[0]
    if _holds_dates(cells):
        raise FedbenchError(f"{table.source}: {header!r} holds dates. Give --split-at a date, as YYYY-MM-DD.")
    return numbers_of(table, header, is_time=True)


def _holds_dates(cells: pd.Series) -> bool:
    return dates.are_dates(cells.dropna().unique().tolist())


def numbers_of(table: FileTable, header: str, is_time: bool = False) -> pd.Series:
    """Floats by row number, with NaN for unknown."""
    try:
        values = files.cells_of(table, header, numbers=True)
    except FedbenchError:
        _refuse_text(table, header, is_time)
        raise
    if not pd.api.types.is_float_dtype(values):
        _refuse_text(table, header, is_time)
    return values


def _text(table: FileTable, header: str) -> pd.Series:
    return files.known(files.cells_of(table, header))


def _or_unknown(cause: str, header: str, word: str) -> Unsettled:
    return Unsettled(cause, "If it stands for unknown", "missing", f"{header}={word}")


def _refuse_text(table: FileTable, header: str, is_time: bool) -> None:
    notation = table.notation(table.headers.index(header))
    for row, word in _text(table, header).dropna().drop_duplicates().items():
        try:
            parse_number(tidy(word), notation)
        except Ambiguous:
            continue
        except Unreadable:
            cause = f"{table.source}, row {row}, column {header!r}: {quoted([word])} {_fault(tidy(word), is_time)}"
            raise (FedbenchError(cause) if re.search(r"\d", word) else _or_unknown(cause, header, word)) from None


def _fault(text: str, is_time: bool) -> str:
    if dates.is_date(text):
        return "is a date, and not a number. Correct the cell."
    if _BOUND.fullmatch(text):
        if is_time:
            return "is a limit. Write the number alone, and mark the row as censored in the event's column."
        return "is a limit, and not a value. Write the number that should stand for it, or empty it to drop the row."
    if re.search(r"\d", text):
        return "is not a plain number. Leave only the number in each cell, all in one unit."
    other = "" if is_time else " If the column holds categories, pass --outcome classes."
    return f"is not a number. Correct the cell, or empty it to drop the row.{other}"

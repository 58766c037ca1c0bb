"""Dates as people write them: recognizing a column of them, and counting their days."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from fedbench.reading.cells import tidy
from fedbench.reading.report import quoted
from fedbench.utils.errors import FedbenchError

_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"(?:0?[1-9]|1[0-2])", r"(?:0?[1-9]|[12]\d|3[01])"
_NAME = r"(?:jan|feb|m[aä]r|apr|ma[yi]|ju[nl]|aug|sep|o[ck]t|nov|de[cz])[^\W\d]*"
_FORMS = (
    rf"(?:{_YEAR}([-./]){_MONTH}\1{_DAY}|{_DAY}([-./]) ?{_DAY}\2 ?(?:{_YEAR}|\d\d))(?:[ t,].*)?",
    rf"{_MONTH}[-./]{_YEAR}|{_YEAR}[-./](?:0[1-9]|1[0-2])|{_YEAR}[-/][1-9]",
    rf"{_YEAR}(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])?(?:\.0)?",
    rf"(?:{_DAY}[-./ ]*)?{_NAME}[-./ ]*(?:{_DAY},? )?(?:{_YEAR}|\d\d)(?:[ :].*)?",
)
_DATE = re.compile("|".join(_FORMS))
_AS_NUMBER = re.compile(rf"{_MONTH}[.,](?:19|20)[1-9]?|{_YEAR}[.,]1")
"""03.2020 and 2019.10 after a spreadsheet has dropped the last zero."""
_DAY_FIRST = ("%d.%m.%Y", "%d.%m.%y", "%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%m-%y")
_MONTH_FIRST = ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", "%m-%d-%y")
_WITH_NAMES = ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d%b%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", *_DAY_FIRST, *_MONTH_FIRST, *_WITH_NAMES)
_MONTHS = ("%Y-%m", "%Y/%m", "%Y.%m", "%Y%m", "%m.%Y", "%m/%Y", "%m-%Y")
_CLOCK = r"[ T,]+(\d\d?:\d\d(?::\d\d(?:\.\d+)?)?)$"


def is_date(word: str) -> bool:
    return bool(_DATE.fullmatch(tidy(word)))


def are_dates(words: Sequence[str]) -> bool:
    """Whether a column's distinct words are dates. Where they could be numbers, as 03.2019 could, all must be."""
    first = [word for word in words[:20] if is_date(word)]
    if not first or len(words) < 2:
        return False
    if all(re.fullmatch(r"\d+(?:[.,]\d+)?", word) for word in first):
        return all(is_date(word) or _AS_NUMBER.fullmatch(word) for word in words)
    return sum(map(is_date, words)) > len(words) / 2


def cut_of(split_at: str) -> tuple[float, bool]:
    """Return the value of `COLUMN=VALUE` as a number, and whether it is a date, which counts in days."""
    column, _, value = (part.strip() for part in split_at.rpartition("="))
    with suppress(ValueError):
        if column and re.fullmatch(r"\d{4}-\d\d(?:-\d\d)?", value):
            return float(np.datetime64(value, "D").astype(int)), True
        if column and re.fullmatch(r"-?\d+(?:\.\d+)?", value):
            return float(value), False
    raise FedbenchError(f"--split-at takes COLUMN=VALUE, with a number or a date as YYYY-MM-DD, and not {split_at!r}.")


def as_days(columns: Sequence[pd.Series], source: str, months: bool = False) -> list[pd.Series]:
    """Return columns of text as days since 1970. All must be written in one way, which their days show.

    With `months`, they may also be months, each of which stands for its first day.
    """
    names = [column.name for column in columns]
    cells = pd.concat(columns, keys=names).dropna()
    days = cells.str.replace(_CLOCK, "", regex=True).str.removesuffix(".0")
    forms = _MONTHS if months and days.str.fullmatch(rf"{_FORMS[1]}|{_YEAR}\d\d").all() else _FORMATS
    readings = [pd.to_datetime(days, format=form, errors="coerce") for form in forms]
    best = max(readings, key=pd.Series.count)
    if best.isna().any():
        name, row = best.index[best.isna()][0]
        raise FedbenchError(
            f"{source}, row {row}, column {name!r}: {quoted([cells[name, row]])} is not a whole date, written as the "
            "others are. Write it so, or all as YYYY-MM-DD."
        )
    if any(other.notna().all() and (other != best).any() for other in readings):
        raise FedbenchError(
            f"{source}: in {quoted(names)}, {quoted([cells.iloc[0]])} may have its day or its month first. Write the "
            "dates as YYYY-MM-DD."
        )
    clock = cells.str.extract(_CLOCK)[0].str.replace(r"^(\d+:\d+)$", r"\1:00", regex=True).fillna("0:00:00")
    moments = (best + pd.to_timedelta(clock) - pd.Timestamp(0)) / np.timedelta64(1, "D")
    table = moments.unstack(0).reindex(columns[0].index, columns=names)
    return [table[name].astype(float) for name in names]

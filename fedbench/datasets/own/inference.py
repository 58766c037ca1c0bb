"""Working out a definition's labels and columns from the tables, for the user to review."""

import re
from collections.abc import Collection, Iterable, Sequence

import pandas as pd

from fedbench.datasets.harmonize import Table
from fedbench.datasets.harmonize.cells import tidy
from fedbench.datasets.own import files
from fedbench.datasets.own.definition import MAX_LEVELS
from fedbench.datasets.tabular import Column
from fedbench.errors import FedbenchError, unknown_name

_YES, _NO = {"1", "1.0", "1,0", "yes", "y", "true", "positive"}, {"0", "0.0", "0,0", "no", "n", "false", "negative"}
_IDENTIFIER = re.compile(r"(.*[ _.-]|patient|record|case|subject)?(id|mrn|index)")


def _words(cells: Iterable[pd.Series]) -> dict[str, str]:
    return files.spellings(word for part in cells for word in files.known(part).dropna().unique())


def label_values(tables: Sequence[Table], label: str, positive: Collection[str]) -> tuple[tuple[str, ...], ...]:
    """The label's positive values and its negative ones."""
    words = _words(files.frame_of(table, ())[files.required_header(table, label)] for table in tables)
    if len(words) > MAX_LEVELS:
        raise FedbenchError(f"{label!r} has {len(words):,} values, and a label must tell two classes apart.")
    for word in positive:
        if tidy(word) not in words:
            raise unknown_name(f"value of {label}", word, words.values())
    if not positive and not set(words) <= _YES | _NO:
        raise FedbenchError(f"{label!r} holds {list(words.values())}. Say which are positive, with --positive VALUE.")
    yes = set(map(tidy, positive)) or _YES
    classes = tuple(tuple(word for key, word in words.items() if (key in yes) == side) for side in (True, False))
    if not all(classes):
        raise FedbenchError(f"Every patient is in the same class of {label!r}, so there is nothing to predict.")
    return classes


def infer_columns(
    tables: Sequence[Table], taken: Collection[str], only: Sequence[str], ignore: Sequence[str]
) -> tuple[Column, ...]:
    """The columns in `only`, or else all that are neither `taken` by the label and site nor in `ignore`."""
    headers = files.spellings(header for table in tables for header in table.headers if header)
    for name in (*only, *ignore):
        if tidy(name) not in headers:
            raise unknown_name("column", name, headers.values())
    left_out = set(map(tidy, (*taken, *ignore)))
    names = [headers[key] for key in dict.fromkeys(map(tidy, only or list(headers))) if key not in left_out]
    if not only and (identifiers := [name for name in names if _IDENTIFIER.fullmatch(tidy(name))]):
        raise FedbenchError(f"{identifiers} may identify patients. Pass --ignore for it, or --column for each feature.")
    frames = [(table, files.frame_of(table, names), files.frame_of(table, ())) for table in tables]
    columns = []
    for name in names:
        recorded = [
            (typed[header], text[header])
            for table, typed, text in frames
            if (header := files.header_of(table, name)) and typed[header].notna().any()
        ]
        columns.append(_column(name, [typed for typed, _ in recorded], [text for _, text in recorded]))
    return tuple(columns)


def _column(name: str, typed: Sequence[pd.Series], text: Sequence[pd.Series]) -> Column:
    if not typed:
        raise FedbenchError(f"{name!r} is empty at every site. Leave it out with --ignore.")
    gaps = any(part.isna().any() for part in typed)
    numeric = [pd.api.types.is_float_dtype(part) for part in typed]
    if all(numeric):
        return Column(name, may_be_unknown=gaps)
    if any(numeric):
        raise FedbenchError(f"{name!r} holds numbers in some files and words in others. Code it alike, or --ignore it.")
    levels = sorted(_words(text).values(), key=tidy)
    if len(levels) > MAX_LEVELS:
        raise FedbenchError(
            f"{name!r} is text with {len(levels):,} values, and a category may have {MAX_LEVELS}. If it is a name, a "
            "date or free text, leave it out with --ignore."
        )
    return Column(name, "categorical", tuple(levels), may_be_unknown=gaps)

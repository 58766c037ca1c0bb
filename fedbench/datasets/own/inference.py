"""Working out a definition's columns from the tables, for the user to review."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from fedbench import limits
from fedbench.columns import Column
from fedbench.datasets.harmonize import Table
from fedbench.datasets.harmonize.cells import text_of, tidy
from fedbench.datasets.harmonize.layout import without_unit
from fedbench.datasets.harmonize.report import quoted
from fedbench.datasets.own import files, review
from fedbench.datasets.own.definition import MAX_LEVELS
from fedbench.datasets.own.identifiers import is_identifier, names_patients
from fedbench.errors import FedbenchError, unknown_name
from fedbench.progress import log

_NUMBER_WITH_UNIT = re.compile(r"[<>≤≥$€£¥=]* ?[+-]?\d[\d.,]* ?(?:[%°$€£¥]|[^\W\d]+(?:/\S+)?)?[cf23]?")
_MOST_DOSES = 10
"""Up to this many values such as `5 mg` or `2a` are taken as categories."""


def feature_names(
    tables: Collection[Table], taken: Collection[str], only: Sequence[str], ignore: Sequence[str]
) -> list[str]:
    """The columns in `only`, or else all that are neither `taken` by the outcome, site and patient nor in `ignore`."""
    headers = _headers(tables)
    only, ignore = ([_full_name(name, headers) for name in names] for names in (only, ignore))
    for table in () if only else tables:
        for position, column in table.columns.items():
            if not table.headers[position] and any(map(text_of, column.distinct)):
                log.warning("%s: column %d has no header, and was left out.", table.source, position + 1)
    left_out = set(map(tidy, (*taken, *ignore)))
    if used := [name for name in only if tidy(name) in map(tidy, taken)]:
        log.warning("Not features, since they hold the outcome, the site or the patient: %s.", quoted(used))
    return [headers[key] for key in dict.fromkeys(map(tidy, only or list(headers))) if key not in left_out]


def check_width(left_out: int, headers: Sequence[str]) -> None:
    """Refuses a header that is too wide even if each feature is one model column."""
    limits.check_model_columns(sum(map(bool, headers)) - left_out)


def _full_name(name: str, headers: Mapping[str, str]) -> str:
    """The name may lack what a row of units has added."""
    if tidy(name) in headers:
        return name
    longer = [header for header in headers.values() if tidy(without_unit(header)) == tidy(name)]
    if len(longer) != 1:
        raise unknown_name("column", name, headers.values())
    return longer[0]


def _headers(tables: Collection[Table]) -> dict[str, str]:
    return files.spellings(header for table in tables for header in table.headers if header)


def infer_columns(sites: Mapping[str, files.SiteRows], names: Sequence[str], chosen: bool) -> tuple[Column, ...]:
    """Doubtful columns are refused, or only warned of if the user has `chosen` each of `names`."""
    read = partial(files.cells_of, numbers=True)
    typed = {name: _recorded(files.values_by_site(sites, name, read)) for name in names}
    for doubt in _doubts({name: list(parts.values()) for name, parts in typed.items() if parts}):
        if not chosen:
            raise FedbenchError(f"{doubt} To keep such a column as it is, name each feature with --column.")
        log.warning("%s", doubt)
    return tuple(_column(name, typed[name].values(), sites) for name in names)


def _doubts(columns: Mapping[str, Sequence[np.ndarray]]) -> Iterator[str]:
    identifiers = []
    for name, parts in columns.items():
        words = files.words_in(part for part in parts if not files.is_numeric(part))
        measured = [word for word in words if _NUMBER_WITH_UNIT.fullmatch(tidy(word))]
        if len(measured) > max(_MOST_DOSES, len(words) / 2):
            example = next((word for word in measured if re.search(r"[^\d.,+-]", word)), measured[0])
            yield (
                f"{name!r} holds numbers with a unit or a limit, such as {quoted([example])}, which are read as "
                "categories. Leave only the number in each cell, or pass --ignore for it."
            )
        elif is_identifier(name, parts):
            identifiers.append(name)
    if identifiers:
        yield (
            f"{quoted(identifiers)} may identify patients or number the rows, and so give the outcome away. Pass "
            "--patient for a patient's ID, and --ignore for any other."
        )


def _recorded(by_site: files.BySite) -> files.BySite:
    return {site: cells for site, cells in by_site.items() if not pd.isna(cells).all()}


def _column(name: str, typed: Collection[np.ndarray], sites: Mapping[str, files.SiteRows]) -> Column:
    if not typed:
        raise FedbenchError(f"{name!r} is empty at every site. Leave it out with --ignore.")
    gaps = any(pd.isna(part).any() for part in typed)
    numeric = [files.is_numeric(part) for part in typed]
    if all(numeric):
        return Column(name, may_be_unknown=gaps)
    if any(numeric):
        raise FedbenchError(f"{name!r} holds numbers in some files and words in others. Code it alike, or --ignore it.")
    levels = sorted(files.words_in(files.values_by_site(sites, name).values()), key=tidy)
    if len(levels) > MAX_LEVELS:
        raise FedbenchError(
            f"{name!r} is text with {len(levels):,} values, and a category may have {MAX_LEVELS}. If it is a name, a "
            "date or free text, leave it out with --ignore."
        )
    return Column(name, "categorical", tuple(levels), may_be_unknown=gaps)


def warn_of_repeated_ids(sites: Mapping[str, files.SiteRows], used: Collection[str]) -> None:
    """Looks among the columns that are left out for one that shows several rows to be one patient's."""
    taken = set(map(tidy, used))
    for key, name in _headers(dict.fromkeys(site.table for site in sites.values())).items():
        if key not in taken:
            ids = files.values_by_site(sites, name, lambda table, header: files.id_keys(files.cells_of(table, header)))
            if names_patients(name, list(ids.values())):
                for warning in review.repeated_ids(name, ids):
                    log.warning("%s", warning)

"""Finding a user's tables, and their columns whatever the letter case."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedbench.reading.cells import MISSING, tidy
from fedbench.reading.file_table import FileTable
from fedbench.reading.layout import find_layout, without_unit
from fedbench.reading.remedies import Unsettled
from fedbench.reading.report import quoted
from fedbench.reading.sources import SUFFIXES, WORKBOOKS, grids_of
from fedbench.reading.table import read_table, table_in
from fedbench.utils import limits
from fedbench.utils.errors import DataUnavailable, FedbenchError, unknown_name
from fedbench.utils.progress import log

BySite = Mapping[str, np.ndarray]
"""A column at each site that has it: floats, or text with NaN for an empty cell."""
Frames = Mapping[str, pd.DataFrame]
"""Each site's patients, indexed by the numbers of the file's rows."""
_LAYOUTS = (
    "Give a folder with a file for each site, a workbook with a sheet for each, or one table and, with --site, its "
    "site column."
)


class RowsOfSite(NamedTuple):
    table: FileTable
    rows: pd.Index
    """The numbers of the table's rows that are this site's."""
    places: np.ndarray
    """The positions of the rows in the table."""


def read_tables(data: Path, site: str | None, outcome: Sequence[str], **reading: Any) -> dict[str, FileTable]:
    """The tables by the names of their files or sheets, or the one table under an empty name.

    `outcome` holds the outcome's headers.
    """
    if not data.exists():
        raise DataUnavailable(f"There is no file or folder {data}.")
    if site is None and data.is_file() and data.suffix.lower() in WORKBOOKS and reading["sheet"] is None:
        return _sheets(data, outcome, reading["decimal"])
    if data.is_dir() == (site is not None):
        raise FedbenchError(_LAYOUTS)
    if site is not None:
        try:
            return {"": read_table(data, **reading)}
        except Unsettled as error:
            if error.name != "sheet":
                raise
            cause = f"{error} If each is a site, leave out --site."
            raise Unsettled(cause, error.condition, error.name, error.value) from error
    # Office programs keep lock files, named ~$ and .~lock, beside a file that is open.
    paths = sorted(path for path in data.iterdir() if not path.name.startswith((".", "~$")))
    if others := [path.name for path in paths if path.suffix.lower() not in SUFFIXES]:
        log.info("Not tables, and so not read: %s.", ", ".join(others))
    files: dict[str, Path] = {}
    for path in (path for path in paths if path.name not in others):
        name = Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
        if files.setdefault(name, path) != path:
            raise FedbenchError(f"{files[name]} and {path} would both be site {name!r}. Remove or rename one.")
    check_site_count(len(files), data)
    return {name: read_table(path, **reading) for name, path in files.items()}


def _sheets(path: Path, outcome: Sequence[str], decimal: str | None) -> dict[str, FileTable]:
    """A workbook's sheets, but for notes and the like, which have neither the outcome nor most of a site's columns."""
    grids = {str(grid.sheet): grid for grid in grids_of(path)}
    headers = {name: list(filter(None, find_layout(path, [grid], None).headers)) for name, grid in grids.items()}
    named = {name for name, own in headers.items() if any(is_among(header, own) for header in outcome)}
    usual = {tidy(header) for name in named for header in headers[name]}
    sites = [
        name
        for name, own in headers.items()
        if name in named or not named or len(usual.intersection(map(tidy, own))) > len(usual) / 2
    ]
    if len(sites) < 2:
        raise FedbenchError(_LAYOUTS)
    if others := [name for name in grids if name not in sites]:
        log.warning("%s: sheets without the sites' columns, and so not read: %s.", path, quoted(others))
    limits.check_sites(len(sites))
    return {name: table_in(path, [grids[name]], decimal) for name in sites}


def check_site_count(count: int, data: Path | str) -> None:
    if count < 2:
        raise FedbenchError(f"A federation needs at least 2 sites, and {data} has {count}.")
    limits.check_sites(count)


def headers_of(tables: Iterable[FileTable]) -> dict[str, str]:
    """The first spelling of each header, by its tidy form."""
    return spellings(header for table in tables for header in table.headers if header)


def is_among(name: str, others: Collection[str]) -> bool:
    """Whether one of `others` names this column. Either may lack what a row of units has added."""
    key, short = tidy(name), tidy(without_unit(name))
    return any(tidy(other) in (key, short) or tidy(without_unit(other)) == key for other in others)


def header_of(table: FileTable, name: str) -> str | None:
    """The table's spelling of a column's name."""
    matches = table.headers_like(name)
    if len(matches) > 1:
        raise FedbenchError(f"{table.source} has two columns named {name!r}. Rename or delete one.")
    return matches[0] if matches else None


def role_header(table: FileTable, name: str) -> str | None:
    """Return the header as `header_of` does, for a name that may lack what a row of units adds, such as `(0/1)`."""
    if (header := header_of(table, name)) is not None:
        return header
    longer = [header for header in table.headers if header and tidy(without_unit(header)) == tidy(name)]
    return longer[0] if len(longer) == 1 else None


def required_header(table: FileTable, name: str) -> str:
    if (header := role_header(table, name)) is None:
        raise unknown_name(f"column of {table.source}", name, filter(None, table.headers))
    return header


def cells_of(table: FileTable, header: str, numbers: bool = False) -> pd.Series:
    """One column by row number, as text. With `numbers`, as floats if it holds numbers."""
    return table.column(table.headers.index(header), as_text=not numbers)


def site_rows(
    tables: Mapping[str, FileTable], site: str | None, headers: Sequence[str], kind: str
) -> dict[str, RowsOfSite]:
    """Each site's rows, under the first spelling of its name. Rows without a site are in none.

    `headers` and `kind` are the outcome's.
    """
    for name in headers:
        # Of several labels, each need only be in some table.
        if kind != "labels" or not any(role_header(table, name) for table in tables.values()):
            for table in tables.values():
                required_header(table, name)
    if site is None:
        return {name: rows_at(table, np.arange(len(table.rows))) for name, table in tables.items()}
    (table,) = tables.values()
    cells = cells_of(table, required_header(table, site))
    # Rows without an outcome are dropped later, and must decide neither a site's spelling nor its place.
    gaps = np.array([known(cells_of(table, required_header(table, name))).isna() for name in headers])
    unlabelled = gaps.all(0) if kind == "labels" else gaps.any(0)
    first = spellings(cells.iloc[np.argsort(unlabelled, kind="stable")].dropna().unique())
    check_site_count(len(first), table.source)
    names = cells.map({word: first[tidy(word)] for word in cells.dropna().unique()})
    places = names.groupby(names.to_numpy()).indices
    return {name: rows_at(table, np.asarray(places[name])) for name in first.values()}


def rows_at(table: FileTable, places: np.ndarray) -> RowsOfSite:
    return RowsOfSite(table, pd.Index(table.rows[places], name="row"), places)


def tables_of(sites: Mapping[str, RowsOfSite]) -> list[FileTable]:
    return list(dict.fromkeys(site.table for site in sites.values()))


def values_by_site(
    sites: Mapping[str, RowsOfSite],
    name: str,
    read: Callable[[FileTable, str], pd.Series] = cells_of,
    find: Callable[[FileTable, str], str | None] = header_of,
) -> dict[str, np.ndarray]:
    """Return a column's values by site, as arrays: a Series for each would take longer than reading the file."""
    whole = {table: read(table, header).to_numpy() for table in tables_of(sites) if (header := find(table, name))}
    return {site: whole[table][places] for site, (table, _, places) in sites.items() if table in whole}


def is_numeric(values: np.ndarray) -> bool:
    return values.dtype.kind == "f"


def without_gaps(values: np.ndarray) -> np.ndarray:
    return values[~pd.isna(values)]


def distinct_words(parts: Iterable[np.ndarray]) -> list[str]:
    return [word for word in dict.fromkeys(chain.from_iterable(parts)) if isinstance(word, str)]


def counted(cells: Iterable[object], key: Callable[[str], str]) -> Counter[str]:
    """How many text cells have each key."""
    counts = Counter[str]()
    for word, count in Counter(cells).items():
        if isinstance(word, str):
            counts[key(word)] += count
    return counts


def spellings(words: Iterable[str]) -> dict[str, str]:
    """The first spelling of each word, by its tidy form."""
    first: dict[str, str] = {}
    for word in words:
        first.setdefault(tidy(word), word)
    return first


def unpunctuated(word: str) -> str:
    """One key for `dead` and `dead.`, or `ex smoker` and `ex-smoker`, and not for `A+` and `A-`, or `1.5` and `15`."""
    return re.sub(r"(?<=[^\W\d])[-_. ]+(?=[^\W\d])", "", tidy(word)).rstrip(" .,;:*")


def words_in(parts: Iterable[np.ndarray]) -> list[str]:
    """The values that text cells hold, each in its first spelling."""
    first = spellings(distinct_words(parts))
    # Beside a plus, a dash is a test's result, and not a gap.
    gaps = MISSING - {"-", "–"} if any(re.fullmatch(r"\++", key) for key in first) else MISSING
    return [word for key, word in first.items() if key not in gaps]


def id_keys(cells: pd.Series) -> pd.Series:
    """IDs in one spelling, since a spreadsheet turns `007` into `7` and pandas into `7.0`."""
    words = known(cells).dropna().unique()
    keys = {word: re.sub(r"^0*(\d+?)(?:[.,]0+)?$", r"\1", tidy(word)) for word in words}
    return cells.map(keys).astype(object)


def known(cells: pd.Series) -> pd.Series:
    """Text cells, with `NA`, `?` and the like as missing."""
    return cells.where(~cells.isin([word for word in cells.dropna().unique() if tidy(word) in MISSING]))

"""Finding a user's tables, and their columns whatever the letter case."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from fedbench.datasets.harmonize import SUFFIXES, Table, read_table
from fedbench.datasets.harmonize.cells import MISSING, tidy
from fedbench.datasets.harmonize.layout import with_one_unit, without_unit
from fedbench.errors import DataUnavailable, FedbenchError, unknown_name
from fedbench.progress import log

MAX_SITES = 100


class SiteRows(NamedTuple):
    table: Table
    rows: pd.Index
    """The numbers of the table's rows that are this site's."""


def read_tables(data: Path, site: str | None, **reading: str | None) -> dict[str, Table]:
    """A folder's tables by their files' names, or the one table under an empty name."""
    if not data.exists():
        raise DataUnavailable(f"There is no file or folder {data}.")
    if data.is_dir() == (site is not None):
        raise FedbenchError("Give a folder with a file for each site, or one table and, with --site, its site column.")
    if site is not None:
        return {"": read_table(data, **reading)}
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


def check_site_count(count: int, data: Path | str) -> None:
    if not 2 <= count <= MAX_SITES:
        raise FedbenchError(f"A federation needs from 2 to {MAX_SITES} sites, and {data} has {count}.")


def header_of(table: Table, name: str) -> str | None:
    """The table's spelling of a column's name."""
    wanted = tidy(with_one_unit(name))
    matches = [header for header in table.headers if tidy(with_one_unit(header)) == wanted]
    if len(matches) > 1:
        raise FedbenchError(f"{table.source} has two columns named {name!r}. Rename or delete one.")
    return matches[0] if matches else None


def required_header(table: Table, name: str) -> str:
    """As `header_of`, but the name may lack what a row of units has added, such as `(0/1)`."""
    if (header := header_of(table, name)) is not None:
        return header
    longer = [header for header in table.headers if header and tidy(without_unit(header)) == tidy(name)]
    if len(longer) != 1:
        raise unknown_name(f"column of {table.source}", name, filter(None, table.headers))
    return longer[0]


def cells_of(table: Table, header: str, numbers: bool = False) -> pd.Series:
    """One column by row number, as text. With `numbers`, as floats if it holds numbers."""
    return table.column(table.headers.index(header), as_text=not numbers)


def site_rows(tables: Mapping[str, Table], site: str | None, label: str) -> dict[str, SiteRows]:
    """Each site's rows, under the first spelling of its name. Rows without a site are in none."""
    if site is None:
        return {name: SiteRows(table, pd.Index(table.rows, name="row")) for name, table in tables.items()}
    (table,) = tables.values()
    cells = cells_of(table, required_header(table, site)).dropna()
    # Rows without a label are dropped later, and must decide neither a site's spelling nor its place.
    unlabelled = known(cells_of(table, required_header(table, label))).isna()
    first = spellings(cells[unlabelled[cells.index].sort_values(kind="stable").index].unique())
    check_site_count(len(first), table.source)
    names = cells.map({word: first[tidy(word)] for word in cells.unique()})
    return {name: SiteRows(table, names.index[names == name]) for name in first.values()}


def column_by_site(
    sites: Mapping[str, SiteRows], name: str, numbers: bool = False, required: bool = False
) -> dict[str, pd.Series]:
    """A column's cells at each site that has it."""
    find = required_header if required else header_of
    tables = dict.fromkeys(table for table, _ in sites.values())
    whole = {table: cells_of(table, header, numbers) for table in tables if (header := find(table, name))}
    return {site: whole[table].loc[rows] for site, (table, rows) in sites.items() if table in whole}


def spellings(words: Iterable[str]) -> dict[str, str]:
    """The first spelling of each word, by its tidy form."""
    first: dict[str, str] = {}
    for word in words:
        first.setdefault(tidy(word), word)
    return first


def unpunctuated(word: str) -> str:
    """One key for `dead` and `dead.`, or `ex smoker` and `ex-smoker`, and not for `A+` and `A-`, or `1.5` and `15`."""
    return re.sub(r"(?<=[^\W\d])[-_. ]+(?=[^\W\d])", "", tidy(word)).rstrip(" .,;:*")


def words_in(parts: Iterable[pd.Series]) -> list[str]:
    """The values that text cells hold, each in its first spelling."""
    first = spellings(word for part in parts for word in part.dropna().unique())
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

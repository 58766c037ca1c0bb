"""Finding a user's tables, and their columns whatever the letter case."""

from collections.abc import Collection, Iterable
from pathlib import Path

import pandas as pd

from fedbench.datasets.harmonize import SUFFIXES, Table, read_table
from fedbench.datasets.harmonize.cells import MISSING, tidy
from fedbench.errors import DataUnavailable, FedbenchError, unknown_name
from fedbench.progress import log

MAX_SITES = 100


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


def check_site_count(count: int, data: Path) -> None:
    if not 2 <= count <= MAX_SITES:
        raise FedbenchError(f"A federation needs from 2 to {MAX_SITES} sites, and {data} has {count}.")


def header_of(table: Table, name: str) -> str | None:
    """The table's spelling of a column's name."""
    matches = [header for header in table.headers if tidy(header) == tidy(name)]
    if len(matches) > 1:
        raise FedbenchError(f"{table.source} has two columns named {name!r}. Rename or delete one.")
    return matches[0] if matches else None


def required_header(table: Table, name: str) -> str:
    if (header := header_of(table, name)) is None:
        raise unknown_name(f"column of {table.source}", name, filter(None, table.headers))
    return header


def frame_of(table: Table, numbers: Collection[str]) -> pd.DataFrame:
    """The table as text, except for the columns among `numbers` that hold numbers."""
    wanted = set(map(tidy, numbers))
    return table.frame(text=[header for header in table.headers if tidy(header) not in wanted])


def spellings(words: Iterable[str]) -> dict[str, str]:
    """The first spelling of each word, by its tidy form."""
    first: dict[str, str] = {}
    for word in words:
        first.setdefault(tidy(word), word)
    return first


def known(cells: pd.Series) -> pd.Series:
    """Text cells, with `NA`, `?` and the like as missing."""
    return cells.where(~cells.isin([word for word in cells.dropna().unique() if tidy(word) in MISSING]))

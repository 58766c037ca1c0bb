"""Finding one patient's rows: by the column of IDs, or by the signs that such a column should have been named."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pandas as pd

from fedbench.importing.tables import files
from fedbench.importing.tables.definition import NO_IDS, Definition
from fedbench.importing.tables.identifiers import names_patients
from fedbench.reading.cells import tidy
from fedbench.reading.file_table import FileTable
from fedbench.reading.remedies import Remedy
from fedbench.reading.report import quoted
from fedbench.utils.errors import listed

_BEYOND_CHANCE = 10
_FEWEST_REPEATS = 3
_MOST_REPEATED = 0.04
"""Columns go together, so real tables have more equal rows than chance gives: 2% in the built-in ones."""

Sites = Mapping[str, files.RowsOfSite]


def ids_of(
    name: str, sites: Sites, frames: files.Frames, find: Callable[[FileTable, str], str | None] = files.role_header
) -> dict[str, pd.Series]:
    """Each site's IDs in one spelling, for the rows of its frame."""
    cells = files.values_by_site(sites, name, lambda table, header: files.id_keys(files.cells_of(table, header)), find)
    return {site: pd.Series(cells[site], sites[site].rows).loc[frames[site].index] for site in frames if site in cells}


def numbered(ids: pd.Series) -> np.ndarray:
    """Running numbers in place of IDs, so that the dataset holds no real one. A row without an ID is a patient."""
    # A row's number cannot equal an ID, which is text.
    return pd.factorize(ids.where(ids.notna(), ids.index.to_series()))[0].astype(np.int64)


def doubtful_patients(definition: Definition, sites: Sites, frames: files.Frames, remedy: Remedy) -> Iterator[str]:
    if definition.patient is None:
        yield from list(_repeated_ids(definition, sites, frames, remedy)) or _repeated_rows(frames, remedy)
    elif (name := definition.id_column) and not files.is_among(name, definition.keep):
        ids = {site: own.dropna() for site, own in ids_of(name, sites, frames).items()}
        if definition.target.kind == "survival" and (where := _repeats(ids)):
            yield (
                f"Patients have several rows by {name!r} ({where}), and each row would count as a whole follow-up. "
                "Keep one row for each, with the values at the start and the time to the end. If the rows are "
                f"separate cases, as two eyes are, {remedy('keep', name)}."
            )
        yield from _at_two_sites(name, ids, remedy)


def _repeats(ids: Mapping[str, pd.Series]) -> str:
    counts = {site: own.dropna().duplicated().sum() for site, own in ids.items()}
    return listed([f"{count:,} at {site!r}" for site, count in counts.items() if count])


def _at_two_sites(name: str, ids: Mapping[str, pd.Series], remedy: Remedy) -> Iterator[str]:
    """Sites that number their own patients share most IDs. A few in common are more likely transfers."""
    everyone = pd.concat({site: own.drop_duplicates() for site, own in ids.items()})
    is_shared = everyone.duplicated(keep=False)
    if 0 < is_shared.groupby(level=0).mean().max() < 0.5:
        shared = everyone[is_shared]
        yield (
            f"{shared.nunique():,} of the values of {name!r} occur at more than one of the sites "
            f"{quoted(list(shared.index.unique(0)), 10)}. If they are the same patients, one site would train on "
            f"another's test patients: keep each at one site. If they are not, {remedy('keep', name)}."
        )


def _repeated_ids(definition: Definition, sites: Sites, frames: files.Frames, remedy: Remedy) -> Iterator[str]:
    """The columns that are left out, and show several rows to be one patient's."""
    tables = files.tables_of(sites)
    used = {tidy(header) for table in tables for name in definition.used if (header := files.role_header(table, name))}
    for key, name in files.headers_of(tables).items():
        if key not in used and all(len(table.headers_like(name)) < 2 for table in tables):
            ids = ids_of(name, sites, frames)
            if ids and names_patients(name, [own.to_numpy() for own in ids.values()]) and (where := _repeats(ids)):
                yield (
                    f"{name!r} looks like an ID, and rows repeat an earlier row's ({where}). To keep a patient's rows "
                    f"on one side of every split, {remedy('patient', name)}. If each row is another patient, "
                    f"{remedy('patient', NO_IDS)}."
                )


def _repeated_rows(frames: files.Frames, remedy: Remedy) -> Iterator[str]:
    """Rows that equal earlier ones in every column. Common patients have look-alikes, so the rarest rows decide."""
    pooled = pd.concat(frames)
    if (again := pooled.duplicated().to_numpy()).sum() < _FEWEST_REPEATS:
        return
    codes = [pd.factorize(pooled[name], use_na_sentinel=False)[0] for name in pooled]
    by_chance = len(pooled) * np.prod([(np.bincount(own)[own] - 1) / (len(pooled) - 1) for own in codes], 0) / 2
    # Rarity is judged among the distinct rows, since its copy makes each of a row's values commoner.
    rarity = sum(np.log(np.bincount(own[~again])[own]) for own in codes)
    rare = rarity <= np.quantile(rarity, np.clip(100 / len(pooled), 0.1, 1))
    if again[rare].sum() > max(_BEYOND_CHANCE * by_chance[rare].sum(), _MOST_REPEATED * rare.sum()):
        rows = listed([f"row {row} of {site!r}" for site, row in pooled.index[again]], 5)
        yield (
            f"{again.sum():,} of {len(pooled):,} rows repeat an earlier row in every column: {rows}. A patient who is "
            "in both training and test rows makes scores too good. Delete the repeats. If each row is another "
            f"patient, {remedy('patient', NO_IDS)}."
        )

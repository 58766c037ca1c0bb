"""Reading a user's tables as their definition declares them. What does not fit it is refused, by row."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedbench.columns import LABEL, Column
from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.harmonize import Table
from fedbench.datasets.harmonize.cells import tidy
from fedbench.datasets.harmonize.report import quoted
from fedbench.datasets.own import files, review
from fedbench.datasets.own.definition import Definition
from fedbench.datasets.tabular import TabularDataset
from fedbench.errors import FedbenchError
from fedbench.progress import log

_ROWS_LISTED = 20


def load(definition: Definition) -> TabularDataset:
    reading = {key: getattr(definition, key) for key in ("sheet", "encoding", "decimal")}
    tables = files.read_tables(definition.data, definition.site, **reading)
    sites = files.site_rows(tables, definition.site, definition.label)
    return dataset_of(definition, sites, frames_of(definition, sites))


def frames_of(definition: Definition, sites: Mapping[str, files.SiteRows]) -> dict[str, pd.DataFrame]:
    """Each site's rows that have a label, by row number, in the columns in which it recorded some value."""
    patients = {table: _patients(definition, table) for table in dict.fromkeys(table for table, _ in sites.values())}
    frames = {}
    for site, (table, rows) in sites.items():
        frame = patients[table][patients[table].index.isin(rows)]
        if definition.site is None or len(frame):
            frames[site] = frame[[name for name in frame if name == LABEL or frame[name].notna().any()]]
    files.check_site_count(len(frames), definition.data)
    return frames


def dataset_of(
    definition: Definition, sites: Mapping[str, files.SiteRows], frames: Mapping[str, pd.DataFrame]
) -> TabularDataset:
    columns = {site: tuple(one for one in definition.columns if one.name in frame) for site, frame in frames.items()}
    for site, frame in frames.items():
        for column in columns[site]:
            if not column.may_be_unknown and frame[column.name].isna().any():
                raise FedbenchError(
                    f"Row {frame[column.name].isna().idxmax()} of site {site!r} has no {column.name!r}. Fill it in, or "
                    f"set may_be_unknown = true for it in {definition.name}.toml."
                )
    patient_ids = None if definition.patient is None else _patient_ids(definition.patient, sites, frames)
    first_rows = frames
    if patient_ids is not None:
        first_rows = {site: frame[~pd.Index(patient_ids[site]).duplicated()] for site, frame in frames.items()}
    for warning in review.repeated_rows(first_rows):
        log.warning("%s", warning)
    renumbered = {site: frame.reset_index(drop=True) for site, frame in frames.items()}
    return TabularDataset(_card(definition, list(frames)), renumbered, columns, patient_ids=patient_ids)


def _patient_ids(
    name: str, sites: Mapping[str, files.SiteRows], frames: Mapping[str, pd.DataFrame]
) -> dict[str, np.ndarray]:
    """Patients are numbered within each site as they first appear, so the dataset holds no real ID."""
    cells = files.column_by_site(sites, name, required=True)
    ids = {site: files.id_keys(cells[site].loc[frame.index]) for site, frame in frames.items()}
    codes = {}
    for site, keys in ids.items():
        _report(sites[site].table, "kept", keys.index[keys.isna()], f"no {name}, so each is a patient of its own")
        # A row's number cannot equal an ID, which is text.
        codes[site] = pd.factorize(keys.where(keys.notna(), keys.index.to_series()))[0].astype(np.int64)
    everyone = pd.concat({site: keys.dropna().drop_duplicates() for site, keys in ids.items()})
    if len(shared := everyone[everyone.duplicated(keep=False)]):
        log.warning(
            "%d of the values of %r occur at more than one of the sites %s. They are taken as different patients. If "
            "they are the same, one site trains on another's test patients: keep each patient at one site.",
            shared.nunique(),
            name,
            quoted(list(shared.index.unique(0)), 10),
        )
    return codes


def _patients(definition: Definition, table: Table) -> pd.DataFrame:
    for note in table.notes:
        log.info("%s: %s", table.source, note)
    for finding in table.findings:
        _report(table, finding.action, pd.Index(finding.rows), finding.title)
    values = {
        column.name: _values(column, table, files.cells_of(table, header, numbers=column.kind == "numeric"))
        for column in definition.columns
        if (header := files.header_of(table, column.name))
    }
    meanings = dict.fromkeys(definition.negative, 0) | dict.fromkeys(definition.positive, 1)
    written = files.cells_of(table, files.required_header(table, definition.label))
    labels = _decode(written, meanings, table, "positive or negative")
    _report(table, "dropped", labels.index[labels.isna()], f"no {definition.label}")
    if definition.site is not None:
        _report_sites(definition.site, table, labels.notna())
    return pd.DataFrame(values | {LABEL: labels})[labels.notna()].astype({LABEL: "int64"})


def _values(column: Column, table: Table, cells: pd.Series) -> pd.Series:
    if column.kind != "numeric":
        levels = _decode(cells, {level: level for level in column.levels}, table, "its levels")
        return levels.astype(pd.CategoricalDtype(column.levels, ordered=column.kind == "ordinal"))
    if not pd.api.types.is_float_dtype(cells):
        raise FedbenchError(f"{table.source}: {cells.name!r} is declared numeric, and holds text.")
    return cells


def _decode(cells: pd.Series, meanings: Mapping[str, object], table: Table, listed_in: str) -> pd.Series:
    by_tidy_form = {tidy(word): meaning for word, meaning in meanings.items()}
    decoded = cells.map({word: by_tidy_form.get(tidy(word)) for word in cells.dropna().unique()})
    if (strange := decoded.isna() & files.known(cells).notna()).any():
        row = strange.idxmax()
        raise FedbenchError(
            f"{table.source}, row {row}, column {cells.name!r}: {cells[row]!r} is not among {list(meanings)}. "
            f"Correct the cell, or add it to {listed_in} in the definition."
        )
    return decoded


def _report_sites(site: str, table: Table, labelled: pd.Series) -> None:
    cells = files.cells_of(table, files.required_header(table, site))
    respelled = cells.notna() & ~cells.isin(list(files.spellings(cells[labelled].dropna().unique()).values()))
    _report(table, "dropped", cells.index[cells.isna() & labelled], f"no {site}")
    _report(table, "changed", cells.index[respelled & labelled], f"{site} respelled, in case or spaces")


def _report(table: Table, action: str, rows: pd.Index, reason: str) -> None:
    if len(rows):
        listing = ", ".join(map(str, rows[:_ROWS_LISTED])) + (", …" if len(rows) > _ROWS_LISTED else "")
        log.warning("%s: %s %d of the rows (%s): %s", table.source, action, len(rows), reason, listing)


def _card(definition: Definition, sites: list[str]) -> Card:
    return Card(
        name=definition.name,
        title=f"{definition.name} (synthetic)" if definition.synthetic else definition.name,
        summary=f"Your own tables. The label is 1 where {definition.label} is {' or '.join(definition.positive)}.",
        source=definition.data.name,
        terms="Those that apply to your data.",
        silos={site: SiloCard(site) for site in sites},
        synthetic=definition.synthetic,
    )

"""Reading a user's tables as their definition declares them. What does not fit it is refused, by row."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from fedbench.columns import Column
from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.harmonize import Table
from fedbench.datasets.harmonize.cells import tidy
from fedbench.datasets.harmonize.report import quoted
from fedbench.datasets.own import files, quantities, review
from fedbench.datasets.own.definition import Definition
from fedbench.datasets.own.target import Target, code_of
from fedbench.datasets.tabular import TabularDataset
from fedbench.errors import FedbenchError
from fedbench.progress import log

_ROWS_LISTED = 20


def load(definition: Definition) -> TabularDataset:
    reading = {key: getattr(definition, key) for key in ("sheet", "encoding", "decimal")}
    tables = files.read_tables(definition.data, definition.site, **reading)
    sites = files.site_rows(tables, definition.site, definition.target.headers, definition.target.kind)
    return dataset_of(definition, sites, frames_of(definition, sites))


def frames_of(definition: Definition, sites: Mapping[str, files.SiteRows]) -> dict[str, pd.DataFrame]:
    """Each site's rows that have an outcome, by row number, in the columns in which it recorded some value."""
    tables = dict.fromkeys(site.table for site in sites.values())
    patients = {table: _patients(definition, table) for table in tables}
    recorded = {
        table: frame.notna().to_numpy() | frame.columns.isin(definition.target.names)
        for table, frame in patients.items()
    }
    frames = {}
    for site, (table, rows, _) in sites.items():
        places = patients[table].index.get_indexer(rows)
        places = places[places >= 0]
        if len(places):
            frame, kept = patients[table].take(places), recorded[table][places].any(0)
            frames[site] = frame if kept.all() else frame.loc[:, kept]
        elif definition.site is None:
            frames[site] = patients[table][list(definition.target.names)]
    files.check_site_count(len(frames), definition.data)
    return frames


def dataset_of(
    definition: Definition, sites: Mapping[str, files.SiteRows], frames: Mapping[str, pd.DataFrame]
) -> TabularDataset:
    columns, always_known = {}, {column.name for column in definition.columns if not column.may_be_unknown}
    for site, frame in frames.items():
        names = frame.columns.tolist()
        has_gaps = dict(zip(names, frame.isna().to_numpy().any(0), strict=True))
        columns[site] = tuple(column for column in definition.columns if column.name in has_gaps)
        if name := next((name for name in names if has_gaps[name] and name in always_known), None):
            raise FedbenchError(
                f"Row {frame[name].isna().idxmax()} of site {site!r} has no {name!r}. Fill it in, or "
                f"set may_be_unknown = true for it in {definition.name}.toml."
            )
    patient_ids = None if definition.patient is None else _patient_ids(definition.patient, sites, frames)
    first_rows = frames
    if patient_ids is not None:
        first_rows = {site: frame[~pd.Index(patient_ids[site]).duplicated()] for site, frame in frames.items()}
    for warning in review.repeated_rows(first_rows):
        log.warning("%s", warning)
    renumbered = {site: frame.reset_index(drop=True) for site, frame in frames.items()}
    card = _card(definition, list(frames))
    return TabularDataset(card, renumbered, columns, patient_ids=patient_ids, outcome=definition.outcome)


def _patient_ids(
    name: str, sites: Mapping[str, files.SiteRows], frames: Mapping[str, pd.DataFrame]
) -> dict[str, np.ndarray]:
    """Patients are numbered within each site as they first appear, so the dataset holds no real ID."""
    cells = files.values_by_site(sites, name, find=files.required_header)
    ids = {
        site: files.id_keys(pd.Series(cells[site], sites[site].rows).loc[frame.index]) for site, frame in frames.items()
    }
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
    target = definition.target
    outcome = pd.DataFrame(
        {name: _outcome(target, header, table) for name, header in zip(target.names, target.headers, strict=True)}
    )
    partly = target.kind == "labels"
    known = outcome.notna().any(axis=1) if partly else outcome.notna().all(axis=1)
    _report(table, "dropped", outcome.index[~known], "no label" if partly else f"no {' or no '.join(target.headers)}")
    if definition.site is not None:
        _report_sites(definition.site, table, known)
    frame = pd.DataFrame(values | {name: outcome[name] for name in target.names})[known]
    if target.codings and not partly:
        frame[target.names[-1]] = frame[target.names[-1]].astype("int64")
    return frame


def _outcome(target: Target, name: str, table: Table) -> pd.Series:
    if (header := files.role_header(table, name)) is None:
        return pd.Series(np.nan, pd.Index(table.rows, name="row"))
    if coding := target.codings.get(name):
        meanings = dict.fromkeys(coding.negative, 0) | dict.fromkeys(coding.positive, 1)
        return _decode(files.cells_of(table, header), meanings, table, "positive or negative").astype(float)
    if target.classes:
        found = _decode(files.cells_of(table, header), {one: one for one in target.classes}, table, "classes", code_of)
        return found.astype(pd.CategoricalDtype(target.classes))
    return quantities.numbers_of(table, header, is_time=target.kind == "survival")


def _values(column: Column, table: Table, cells: pd.Series) -> pd.Series:
    if column.kind != "numeric":
        levels = _decode(cells, {level: level for level in column.levels}, table, "its levels")
        return levels.astype(pd.CategoricalDtype(column.levels, ordered=column.kind == "ordinal"))
    if not pd.api.types.is_float_dtype(cells):
        raise FedbenchError(f"{table.source}: {cells.name!r} is declared numeric, and holds text.")
    return cells


def _decode(
    cells: pd.Series, meanings: Mapping[str, object], table: Table, listed_in: str, key: Callable[[str], str] = tidy
) -> pd.Series:
    by_key = {key(word): meaning for word, meaning in meanings.items()}
    decoded = cells.map({word: by_key.get(key(word)) for word in cells.dropna().unique()})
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
        summary=f"Your own tables. {definition.target.sentence()}",
        source=definition.data.name,
        terms="Those that apply to your data.",
        silos={site: SiloCard(site) for site in sites},
        synthetic=definition.synthetic,
    )

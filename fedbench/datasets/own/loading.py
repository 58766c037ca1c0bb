"""Reading a user's tables as their definition declares them. What does not fit it is refused, by row."""

from collections.abc import Mapping

import pandas as pd

from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.harmonize import Table
from fedbench.datasets.harmonize.cells import tidy
from fedbench.datasets.own import files
from fedbench.datasets.own.definition import Definition
from fedbench.datasets.tabular import LABEL, Column, TabularDataset
from fedbench.errors import FedbenchError
from fedbench.progress import log

_ROWS_LISTED = 20


def load(definition: Definition) -> TabularDataset:
    reading = {key: getattr(definition, key) for key in ("sheet", "encoding", "decimal")}
    return dataset_of(definition, files.read_tables(definition.data, definition.site, **reading))


def dataset_of(definition: Definition, tables: Mapping[str, Table]) -> TabularDataset:
    frames: dict[str, pd.DataFrame] = {}
    for name, table in tables.items():
        cells = files.frame_of(table, [column.name for column in definition.columns if column.kind == "numeric"])
        for note in table.notes:
            log.info("%s: %s", table.source, note)
        for finding in table.findings:
            _report(table, finding.action, pd.Index(finding.rows), finding.title)
        patients = _patients(definition, table, cells)
        frames |= {name: patients} if definition.site is None else _by_site(definition.site, table, cells, patients)
    files.check_site_count(len(frames), definition.data)
    columns = {}
    for site, frame in frames.items():
        # A site has a column if it recorded some value in it.
        columns[site] = tuple(one for one in definition.columns if one.name in frame and frame[one.name].notna().any())
        frames[site] = frame[[*(one.name for one in columns[site]), LABEL]].reset_index(drop=True)
        for column in columns[site]:
            if not column.may_be_unknown and frame[column.name].isna().any():
                raise FedbenchError(
                    f"Row {frame[column.name].isna().idxmax()} of site {site!r} has no {column.name!r}. Fill it in, or "
                    f"set may_be_unknown = true for it in {definition.name}.toml."
                )
    return TabularDataset(_card(definition, list(frames)), frames, columns)


def _patients(definition: Definition, table: Table, cells: pd.DataFrame) -> pd.DataFrame:
    values = {
        column.name: _values(column, table, cells[header])
        for column in definition.columns
        if (header := files.header_of(table, column.name))
    }
    meanings = dict.fromkeys(definition.negative, 0) | dict.fromkeys(definition.positive, 1)
    labels = _decode(cells[files.required_header(table, definition.label)], meanings, table, "positive or negative")
    _report(table, "dropped", labels.index[labels.isna()], f"no {definition.label}")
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


def _by_site(site: str, table: Table, cells: pd.DataFrame, patients: pd.DataFrame) -> dict[str, pd.DataFrame]:
    sites = cells.loc[patients.index, files.required_header(table, site)]
    _report(table, "dropped", sites.index[sites.isna()], f"no {site}")
    first = files.spellings(sites.dropna().unique())
    names = sites.map({word: first[tidy(word)] for word in sites.dropna().unique()})
    _report(table, "changed", sites.index[sites.notna() & (names != sites)], f"{site} respelled, in case or spaces")
    return {str(name): rows for name, rows in patients.groupby(names, sort=False)}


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

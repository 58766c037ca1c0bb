"""Reading a user's tables as their definition declares them. What does not fit it is refused, by row."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedbench.columns import Column
from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.tabular import TabularDataset
from fedbench.importing.tables import files, patients, quantities, review, unknowns
from fedbench.importing.tables.definition import PROTOCOL, Definition, Settings
from fedbench.importing.tables.doubts import Doubts, in_file
from fedbench.importing.tables.target import OutcomeColumns, code_of
from fedbench.reading.cells import tidy
from fedbench.reading.file_table import FileTable
from fedbench.reading.remedies import Remedy
from fedbench.reading.report import Action, RowFinding, quoted
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log

_ROWS_LISTED = 20
_WORDS_LISTED = 5
NO_SITE = ""
"""The key in `TabularDataset.left_out` of the rows that name no site."""


class Rows(NamedTuple):
    """What was read from the sites' tables."""

    frames: dict[str, pd.DataFrame]
    """Each site's rows that have an outcome, by row number, in the columns in which it recorded some value."""
    patient_ids: dict[str, np.ndarray] | None
    times: dict[str, np.ndarray] | None
    findings: dict[FileTable, list[RowFinding]]
    left_out: dict[str, dict[str, int]]


def load(definition: Definition) -> TabularDataset:
    """Return a definition's dataset. The checks run again, since the tables may have changed.

    They only warn under a lower protocol than `PROTOCOL`, so that a stored definition always opens.
    """
    doubts = Doubts(partial(in_file, f"{definition.name}.toml"))
    with doubts.gathered():
        sites = sites_of(
            definition.data, definition, definition.target.headers, definition.target.kind, definition.used
        )
        rows = read_rows(definition, sites, doubts)
        files.check_site_count(len(rows.frames), definition.data)
        doubts.extend(_unexpected_gaps(definition, rows.frames))
        for doubt in doubts_about(definition, sites, rows, doubts.remedy):
            if definition.protocol == PROTOCOL:
                doubts.add(doubt)
            else:
                log.warning("%s", doubt)
    return dataset_of(definition, rows)


def sites_of(
    data: Path, settings: Settings, outcome: Sequence[str], kind: str, known: Sequence[str] = (), **checks: Any
) -> patients.Sites:
    """Return each site's rows, with the declared codes emptied. A code may be for a `known` column that none has."""
    reading = {key: getattr(settings, key) for key in ("sheet", "encoding", "decimal")}
    tables = files.read_tables(data, settings.site, outcome, **reading, **checks)
    codes = unknowns.declared(settings.missing, [*files.headers_of(tables.values()).values(), *known])
    emptied = {site: unknowns.emptied(table, codes) for site, table in tables.items()}
    return files.site_rows(emptied, settings.site, outcome, kind)


def read_rows(definition: Definition, sites: patients.Sites, doubts: Doubts) -> Rows:
    """A column that does not fit the definition is left out, and a cell is taken as unknown, each with a doubt."""
    target, name = definition.target, definition.id_column
    read = {table: _patients(definition, table, doubts) for table in files.tables_of(sites)}
    findings = {table: [*table.findings, *found] for table, (_, found) in read.items()}
    recorded = {table: frame.notna().to_numpy() for table, (frame, _) in read.items()}
    frames, left_out = {}, {}
    for site, (table, rows, _) in sites.items():
        everyone = read[table][0]
        places = everyone.index.get_indexer(rows)
        if (places < 0).any():
            left_out[site] = {_no_outcome(definition): int((places < 0).sum())}
        if len(places := places[places >= 0]) or definition.site is None:
            frame, kept = everyone.take(places), recorded[table][places].any(0)
            frames[site] = (
                frame if kept.all() else frame.loc[:, kept | frame.columns.isin([*target.names, review.MOMENT])]
            )
    if nowhere := sum(len(table.rows) for table in read) - sum(len(site.rows) for site in sites.values()):
        left_out[NO_SITE] = {f"no {definition.site}": nowhere}
    times = {site: own[review.MOMENT].to_numpy() for site, own in frames.items()} if definition.split_at else None
    ids = patients.ids_of(name, sites, frames, files.required_header) if name else {}
    for site, own in ids.items():
        findings[sites[site].table] += _finding("kept", own.isna(), f"no {name}, so each is a patient of its own")
    return Rows(frames, {site: patients.numbered(own) for site, own in ids.items()} or None, times, findings, left_out)


def doubts_about(definition: Definition, sites: patients.Sites, rows: Rows, remedy: Remedy) -> Iterator[str]:
    if any(map(len, rows.frames.values())):
        yield from review.doubtful_columns(definition, rows.frames, remedy)
        yield from patients.doubtful_patients(definition, sites, rows.frames, remedy)


def dataset_of(definition: Definition, rows: Rows) -> TabularDataset:
    """The dataset. This also tells the user what was done to the rows."""
    for table, findings in rows.findings.items():
        for note in table.notes:
            log.info("%s: %s", table.source, note)
        for one in findings:
            listing = ", ".join(map(str, one.rows[:_ROWS_LISTED])) + (", …" if len(one.rows) > _ROWS_LISTED else "")
            log.warning("%s: %s %d of the rows (%s): %s", table.source, one.action, len(one.rows), one.title, listing)
    held = {site: set(frame.columns) for site, frame in rows.frames.items()}
    return TabularDataset(
        _card(definition, list(rows.frames)),
        {
            site: frame.drop(columns=review.MOMENT, errors="ignore").reset_index(drop=True)
            for site, frame in rows.frames.items()
        },
        {site: tuple(column for column in definition.columns if column.name in held[site]) for site in held},
        patient_ids=rows.patient_ids,
        outcome=definition.outcome,
        left_out=rows.left_out,
        times=rows.times,
    )


def _unexpected_gaps(definition: Definition, frames: files.Frames) -> Iterator[str]:
    always_known = {column.name for column in definition.columns if not column.may_be_unknown}
    for site, frame in frames.items():
        for name in sorted(always_known.intersection(frame.columns[frame.isna().to_numpy().any(0)])):
            always_known.remove(name)
            yield (
                f"Row {frame[name].isna().idxmax()} of site {site!r} has no {name!r}. Fill it in, or "
                f"set may_be_unknown = true for it in {definition.name}.toml."
            )


def _patients(definition: Definition, table: FileTable, doubts: Doubts) -> tuple[pd.DataFrame, list[RowFinding]]:
    target, index, values = definition.target, pd.Index(table.rows, name="row"), {}
    for column in definition.columns:
        with doubts.noting():
            if header := files.header_of(table, column.name):
                values[column.name] = _values(column, table, header, doubts)
    outcome = pd.DataFrame(np.nan, index, list(target.names))
    readable = []
    for name, header in zip(target.names, target.headers, strict=True):
        with doubts.noting():
            outcome[name] = _outcome(target, header, table, doubts)
            readable.append(name)
    partly = target.kind == "labels"
    known = outcome[readable].notna().any(axis=1) if partly else outcome[readable].notna().all(axis=1)
    if definition.split_at and (column_name := definition.split_column):
        values[review.MOMENT] = pd.Series(np.nan, index)
        with doubts.noting():
            header = files.required_header(table, column_name)
            values[review.MOMENT] = quantities.moments_of(table, header, definition.split_at)
            known &= values[review.MOMENT].notna()
    findings = _finding("dropped", ~known, _no_outcome(definition))
    if definition.site is not None:
        findings += _site_findings(definition.site, table, known)
    frame = pd.DataFrame(values | {name: outcome[name] for name in target.names}, index)[known]
    if target.codings and not partly and target.names[-1] in readable:
        frame[target.names[-1]] = frame[target.names[-1]].astype("int64")
    return frame, findings


def _no_outcome(definition: Definition) -> str:
    target = definition.target
    needed = ("label",) if target.kind == "labels" else (target.start, *target.headers)
    return f"no {' or no '.join(dict.fromkeys(filter(None, (*needed, definition.split_column))))}"


def _outcome(target: OutcomeColumns, name: str, table: FileTable, doubts: Doubts) -> pd.Series:
    if (header := files.role_header(table, name)) is None:
        return pd.Series(np.nan, pd.Index(table.rows, name="row"))
    if coding := target.codings.get(name):

        def advice(word: str) -> str:
            one, zero = ("the event", "censoring") if target.kind == "survival" else ("positive", "negative")
            ways = ((one, "positive"), (zero, "negative"))
            return " ".join(f"If it means {meaning}, {doubts.remedy(side, word)}." for meaning, side in ways)

        meanings = dict.fromkeys(coding.negative, 0) | dict.fromkeys(coding.positive, 1)
        return _decode(table, header, meanings, doubts, advice).astype(float)
    if target.classes:
        found = _decode(table, header, {one: one for one in target.classes}, doubts)
        return found.astype(pd.CategoricalDtype(target.classes))
    if target.kind == "survival":
        return quantities.times_of(table, header, target.start)
    numbers = quantities.numbers_of(table, header)
    if target.kind == "counts" and len(odd := numbers[(numbers < 0) | (numbers % 1 > 0)]):
        code = doubts.remedy("missing", f"{header}={odd.iloc[0]:g}")
        raise FedbenchError(
            f"{table.source}, row {odd.index[0]}: {header!r} is {odd.iloc[0]:g}, and a count is a whole number of 0 or "
            f"more. Correct it, or if it stands for unknown, {code}."
        )
    return numbers


def _values(column: Column, table: FileTable, header: str, doubts: Doubts) -> pd.Series:
    if column.kind != "numeric":
        levels = _decode(table, header, {level: level for level in column.levels}, doubts)
        return levels.astype(pd.CategoricalDtype(column.levels, ordered=column.kind == "ordinal"))
    if not pd.api.types.is_float_dtype(cells := files.cells_of(table, header, numbers=True)):
        example = quoted([cells.dropna().iloc[0]])
        raise FedbenchError(f"{table.source}: {header!r} is declared numeric, and holds text, such as {example}.")
    return cells


def _decode(
    table: FileTable,
    header: str,
    meanings: Mapping[str, object],
    doubts: Doubts,
    advice: Callable[[str], str] | None = None,
) -> pd.Series:
    """Each cell's meaning. A word that has none is a doubt, for which `advice` gives the remedy."""
    cells = files.cells_of(table, header)
    by_key = {key(word): meaning for key in (code_of, tidy) for word, meaning in meanings.items()}
    decoded = cells.map({word: by_key.get(tidy(word), by_key.get(code_of(word))) for word in cells.dropna().unique()})
    plain = f"Correct the cell, or {doubts.remedy('levels', header)}."
    strange = cells[decoded.isna() & files.known(cells).notna()]
    for word, count in Counter(strange).most_common(_WORDS_LISTED):
        others = f" (and {count - 1:,} more)" if count > 1 else ""
        doubts.add(
            f"{table.source}, row {(strange == word).idxmax()}{others}, column {header!r}: {quoted([word])} is not "
            f"among {quoted(list(meanings))}. {advice(word) if advice else plain} If it stands for unknown, "
            f"{doubts.remedy('missing', f'{header}={word}')}."
        )
    return decoded


def _site_findings(site: str, table: FileTable, labelled: pd.Series) -> list[RowFinding]:
    cells = files.cells_of(table, files.required_header(table, site))
    respelled = cells.notna() & ~cells.isin(list(files.spellings(cells[labelled].dropna().unique()).values()))
    return [
        *_finding("dropped", cells.isna() & labelled, f"no {site}"),
        *_finding("changed", respelled & labelled, f"{site} respelled, in case or spaces"),
    ]


def _finding(action: Action, where: pd.Series, reason: str) -> list[RowFinding]:
    return [RowFinding(action, reason, where.index[where].to_numpy())] if where.any() else []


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

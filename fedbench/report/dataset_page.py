"""A dataset as a web page: its card, and examples that are drawn from the cache when the site is built."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from fedbench import datasets
from fedbench.columns import Column
from fedbench.datasets.base import Card
from fedbench.datasets.deep.collection import Collection
from fedbench.datasets.tabular import TabularDataset
from fedbench.leaderboard.board import Board
from fedbench.report.addresses import Addresses
from fedbench.report.example_plot import draw_examples
from fedbench.report.numbers import digits
from fedbench.report.page import Block, Code, Heading, Links, Picture, Table, write_page
from fedbench.utils.errors import DataUnavailable

MAY_BE_SHOWN = (
    *("heart", "heart-mixed", "stroke", "stroke-outcome", "stroke-hospitals"),
    *("warfarin", "metabric", "lymph-nodes", "skin"),
)
"""The real datasets whose cards name a licence of the data itself, under which it may be passed on with credit."""
_EXAMPLES, _LEVELS = 3, 4
_WITHHELD = "No {} is shown, as no licence was seen that allows passing all of this data on. This draws your own copy:"


def write_dataset_page(folder: Path, board: Board, card: Card, site: Addresses) -> None:
    page = site.dataset(card.name)
    site = site.seen_from(page)
    about = card.summary if card.synthetic or " real " in card.summary else f"{card.summary} This is real data."
    blocks: list[Block] = [Links({"Its board": site.board(card.name)}), about]
    with tempfile.TemporaryDirectory() as scratch:
        if board.benchmark.data.kind == "tables" or card.name in datasets.COLLECTIONS:
            blocks += [Heading("Examples"), *_examples(Path(scratch), card)]
        blocks += [Heading("Its sites"), _sites(board, card)]
        blocks += [Heading("Source and terms"), card.source, card.terms, Code(f"fedbench download {card.name}")]
        blocks += [Heading("Notes"), *card.notes] if card.notes else []
        write_page(folder / page, card.title, blocks, synthetic=card.synthetic, menu=site.menu)


def _sites(board: Board, card: Card) -> Table:
    sizes = board.rows[0].entry.run.manifest.patients if board.rows else {}
    unit = "examples" if board.benchmark.data.kind == "datasets" else "patients"
    rows = [
        {"silo": silo, "is": own.title, unit: f"{sizes[silo]:,}" if silo in sizes else ""}
        | dict(own.facts)
        | {"notes": " ".join(own.notes)}
        for silo, own in {**card.silos, **card.joined}.items()
    ]
    sites = pd.DataFrame(rows).fillna("")
    return Table(sites.loc[:, (sites != "").any()], f"The {unit} are those of the benchmark." if sizes else "")


def _cached(card: Card) -> TabularDataset | Collection | None:
    """Return the dataset if it is generated or in the cache, and otherwise None. Building a site downloads nothing."""
    remotes = datasets.remotes(card.name)
    try:
        present = card.synthetic or (remotes and all(remote.cached.is_file() for remote in remotes))
        return datasets.load(card.name) if present else None
    except DataUnavailable:
        return None


def _examples(folder: Path, card: Card) -> Iterator[Block]:
    dataset, shown = _cached(card), card.synthetic or card.name in MAY_BE_SHOWN
    credit, command = f"{card.source} {card.terms}", Code(f"fedbench info {card.name} --plot examples.png")
    if isinstance(dataset, TabularDataset):
        patients = f" The last columns are the first patients of some sites. {credit}" * shown
        yield Table(_columns(dataset, shown), f"A number has its median and middle half.{patients}", explained=False)
        yield from () if shown else (_WITHHELD.format("patient's row"), command)
    elif isinstance(dataset, Collection):
        if shown:
            draw_examples(folder / "examples.png", dataset, list(card.silos))
            yield Picture(folder / "examples.png", credit)
        else:
            yield from (_WITHHELD.format("example"), command)
        yield from [] if dataset.pooled.content.mask else [_classes(dataset)]
    else:
        yield from ("The data was not at hand when this page was built. This fetches it, and draws it:", command)


def _columns(dataset: TabularDataset, with_patients: bool) -> pd.DataFrame:
    """A row for each column, the outcome's first."""
    rows = []
    for column in (*dataset.outcome_columns, *dataset.all_columns):
        parts = [frame[column.name] for frame in dataset.values() if column.name in frame]
        if not parts or (values := pd.concat(parts)).isna().all():
            continue
        role = " (outcome)" * (column in dataset.outcome_columns)
        row = {"column": column.name + role, "unit": column.unit, "typical": _typical(column, values.dropna())}
        row |= {"unknown": f"{values.isna().mean():.0%}", "sites": f"{len(parts)} of {len(dataset)}"}
        for silo, frame in list(dataset.items())[: _EXAMPLES * with_patients]:
            row[f"a patient at {silo}"] = _value(frame[column.name].iloc[0]) if column.name in frame else ""
        rows.append(row)
    table = pd.DataFrame(rows)
    return table.loc[:, (table != "").any()]


def _typical(column: Column, values: pd.Series) -> str:
    if not column.levels and values.nunique() > _LEVELS:
        low, median, high = (digits(value, 3) for value in values.quantile([0.25, 0.5, 0.75]))
        return f"{median} ({low} to {high})"
    shares = values.value_counts(normalize=True).loc[lambda shares: shares > 0]
    more = [f"and {len(shares) - _LEVELS} more"] if len(shares) > _LEVELS else []
    return ", ".join([*(f"{_value(level)} ({share:.0%})" for level, share in shares.head(_LEVELS).items()), *more])


def _value(value: Any) -> str:
    return value if isinstance(value, str) else "" if pd.isna(value) else digits(float(value))


def _classes(dataset: Collection) -> Table:
    items = dataset.pooled.table
    counts = pd.crosstab(items["label"], items["silo"])[list(dataset)].map("{:,}".format)
    counts.insert(0, "class", [dataset.classes[label] for label in counts.index])
    return Table(counts, f"The {dataset.pooled.content.nouns[0]} of each class, at each site.", explained=False)

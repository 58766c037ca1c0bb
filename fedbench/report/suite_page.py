"""A suite's board as a web page."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from fedbench.leaderboard.suite import SuiteBoard
from fedbench.report.addresses import Addresses
from fedbench.report.answer import headline
from fedbench.report.names import meaning_of
from fedbench.report.page import Block, Heading, Link, Table, Text, write_page
from fedbench.report.suite_plots import draw_gains, draw_ranks
from fedbench.report.suite_tables import BEST, STANDINGS, explanation, text_tables

_MEANINGS = {
    "filed as": "The row's name on that board. It ends in the model where that is not the benchmark's own.",
    "suite rank": "The rank on that benchmark, among the suite's ranked rows.",
}


def write_suite_page(
    path: Path, board: SuiteBoard, opening: Sequence[Block] = (), *, site: Addresses | None = None
) -> None:
    """Write a suite's page. As a page of the `site`, it has the menu, and its names are links."""
    links = links_of(board, site) if site else {}
    said = [Text(text, links, lead=question == "which") for question, text in headline(board).items()]
    blocks: list[Block] = [*opening, *said, explanation(board)]
    with tempfile.TemporaryDirectory() as scratch:
        for title, (table, caption) in text_tables(board).items():
            linked = _linked(board, table, site, title == BEST) if site else table
            leaders = table.index[table["method"] == board.leading_method] if said and title == STANDINGS else ()
            blocks += [Heading(title), table_of(board, linked, caption, list(leaders))]
            if title == STANDINGS and len(board.whole) > 1:
                blocks.append(draw_ranks(Path(scratch, "ranks.svg"), board))
        if "local" in board.placings:
            blocks += [Heading("Gains on each benchmark"), draw_gains(Path(scratch, "gains.svg"), board)]
        title = f"{board.suite.title}: {board.suite.data.lower()}"
        write_page(path, title, blocks, synthetic=False, menu=site.menu if site else None)


def links_of(board: SuiteBoard, site: Addresses) -> dict[str, str]:
    """Return the page of each of the suite's rows and benchmarks."""
    methods = {name: site.method(board.suite, name) for name in board.placings}
    return methods | {name: site.board(name) for name in board.boards}


def _linked(board: SuiteBoard, table: pd.DataFrame, site: Addresses, of_leaders: bool) -> pd.DataFrame:
    """A board's best method leads to its entry there, and any other name to its own page."""
    links = links_of(board, site)
    cells: dict[str, list[object]] = {
        column: [Link(name, links[name]) if name in links else name for name in table[column]]
        for column in ("benchmark", "method")
        if column in table
    }
    if of_leaders:
        cells["method"] = [
            Link(row.name, site.row(own, row)) if (row := own.leading_method) else "" for own in board.boards.values()
        ]
    return table.assign(**{column: pd.Series(own, table.index, object) for column, own in cells.items()})


def table_of(board: SuiteBoard, frame: pd.DataFrame, caption: str, marked: Sequence[int] = ()) -> Table:
    names = board.placings.keys() & map(str, frame.get("method", ()))
    meanings = {name: meaning_of(board.any_row(name)) for name in names if board.is_method(name)}
    meanings |= {name: own.benchmark.title for name, own in board.boards.items()} | _MEANINGS
    compared = [name for name in frame if name.startswith("vs ") or name.endswith(" gains")]
    meanings |= {name: f"Against {name[3:]}, as the caption says." for name in compared if name.startswith("vs ")}
    return Table(frame, caption, compared, meanings, marked=marked)

"""A board as a web page."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fedbench.engine.scores import LOCAL
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.rows import Row
from fedbench.outcomes.binary import thresholds_in
from fedbench.report import board_plots, standings
from fedbench.report.addresses import Addresses
from fedbench.report.answer import divisions_text, verdict
from fedbench.report.explanation import explanation, scaled
from fedbench.report.glossary import DIVISIONS, TERMS
from fedbench.report.names import DIVISION_TITLES, card_of, meaning_of, silo_names, silo_titles
from fedbench.report.page import Block, Heading, Link, Links, Picture, Table, Text, write_page
from fedbench.utils.errors import listed

# So far below the rest that they would flatten every plot. The tables have them.
_TRIVIAL = ("base-rate", "threshold")
_SIGNED = ("mean", "free-riding", "worst silo", "vs ", "weighted ", "LSO gap")
_OTHER_METRICS, _MOST_FIGURES = "Other metrics", 12


def write_board_page(
    path: Path,
    board: Board,
    opening: Sequence[Block] = (),
    *,
    status: bool = True,
    closing: Sequence[Block] = (),
    title: str | None = None,
    site: Addresses | None = None,
) -> None:
    """Write a board's page. As a page of the `site`, it has the menu, and each row leads to its entry."""
    ranking = [column for column in standings.RANKING if status or column != "status"]
    views = {"": ranking, "Each silo weighted by its patients": standings.WEIGHTED}
    views |= {"Spread and cost": standings.SPREAD, _OTHER_METRICS: standings.other_metrics(board)}
    tables = {name: standings.text_tables(board, columns) for name, columns in views.items()}
    blocks: list[Block] = [*opening, *_opening(board, site)]
    with tempfile.TemporaryDirectory() as scratch:
        for division, heading in DIVISION_TITLES.items():
            if heading not in tables[""]:
                continue
            rows = board.divisions.get(division, [])
            blocks += (
                [Heading(heading, division), DIVISIONS[division]] if len(tables[""]) > 1 else [Heading("Standings")]
            )
            shown = {name: linked(board, own[heading], rows, site) for name, own in tables.items()}
            leaders = [place for place, row in enumerate(rows) if row is board.leading_method and verdict(board)]
            blocks.append(
                table_of(board, shown.pop(""), "The best federated method is shaded." * len(leaders), leaders)
            )
            blocks += _pictures(Path(scratch, division), board, [row for row in rows if row.name not in _TRIVIAL])
            for name, frame in shown.items():
                if len(frame.columns) > 1:
                    caption = f"Means over silos.{_scales(board)}" * (name == _OTHER_METRICS)
                    blocks += [Heading(name, level=3), *_in_parts(board, frame, 1, caption)]
        blocks += closing
        if board.rows:
            caption = "A blank cell is undefined in every repeat."
            blocks += [Heading("Every silo", "silos"), *_in_parts(board, _by_silo(board, site), 2, caption)]
        title, menu = title or board.benchmark.title, site.menu if site else None
        write_page(path, title, blocks, synthetic=board.benchmark.synthetic, menu=menu)


def _opening(board: Board, site: Addresses | None) -> Iterator[Block]:
    name = board.benchmark.name
    if site:
        links = {"Its dataset": site.dataset(name)} if card_of(board) else {}
        links |= {f"Part of {one.title.lower()}": site.suite(one) for one in site.suites if name in one.boards}
        yield from [Links(links)] * bool(links)
    if said := verdict(board):
        yield Text(said, {row.name: site.row(board, row) for row in board.contenders} if site else {}, lead=True)
    if len(board.divisions) > 1:
        yield divisions_text(board)
        yield Links({f"{DIVISION_TITLES[one]} ({len(own)} rows)": f"#{one}" for one, own in board.divisions.items()})
    yield explanation(board)


def linked(board: Board, frame: pd.DataFrame, rows: Sequence[Row], site: Addresses | None) -> pd.DataFrame:
    """Return a table whose first lines are `rows`, with their names as links. Names alone do not tell rows apart."""
    if site is None:
        return frame
    links = {row: Link(row.name, site.row(board, row)) for row in dict.fromkeys(rows)}
    return frame.assign(method=pd.Series([*map(links.get, rows), *frame["method"][len(rows) :]], frame.index, object))


def table_of(board: Board, frame: pd.DataFrame, caption: str = "", marked: Sequence[int] = ()) -> Table:
    """Return a board's table, which knows the better direction of each column.

    The table with the means also explains the methods.
    """
    metrics = [board.benchmark.outcome.metric(name) for name in board.benchmark.metrics]
    higher = {"better than alone", *(metric.title for metric in metrics if metric.better == "higher")}
    higher |= {name for name in frame if name.startswith(_SIGNED) and board.ranking.sign > 0}
    mean = {"mean": f"The {board.ranking.title}{scaled(board.ranking)}. {TERMS.get(board.ranking.title, '')}"}
    names = set(map(str, frame["method"])) if "mean" in frame else set()
    methods = {row.name: meaning_of(row) for row in board.rows if row.method and row.name in names}
    return Table(frame, caption, higher, methods | mean, marked=marked)


def _in_parts(board: Board, frame: pd.DataFrame, labels: int, caption: str) -> Iterator[Table]:
    """Yield tables that fit on paper, each with the first `labels` columns and some of the others."""
    figures = np.arange(labels, len(frame.columns))
    for part in np.array_split(figures, math.ceil(len(figures) / _MOST_FIGURES)):
        yield table_of(board, frame.iloc[:, [*range(labels), *part]], caption)


def _scales(board: Board) -> str:
    metrics = [board.benchmark.outcome.metric(name) for name in board.benchmark.metrics[1:]]
    plain = [metric.title for metric in metrics if metric.scale != "percent"]
    if len(plain) == len(metrics):
        return ""
    return f" All are × 100, except {listed(plain)}." if plain else " All are × 100."


def _pictures(folder: Path, board: Board, rows: Sequence[Row]) -> Iterator[Picture]:
    if len(rows) > 1 and LOCAL in rows[0].scores.values:
        if rows[0].scores.repeats >= board.benchmark.uncertainty.fewest_repeats:
            board_plots.draw_forest(folder / "forest.svg", board, rows)
            yield Picture(folder / "forest.svg", "Paired 95% intervals: blue is better, orange worse, and grey a tie.")
        titles = silo_titles(board)
        for path, silos in board_plots.draw_hospitals(folder, board, rows) if board.several_silos else ():
            codes = "".join(f" {silo} is {titles[silo]}." for silo in silos if silo in titles)
            yield Picture(path, f"What each hospital gains, or loses, against its own model.{codes}")
    if rows and thresholds_in(board.benchmark.metrics, "net_benefit") and "prevalence" in board.benchmark.metrics:
        board_plots.draw_decision_curves(folder / "decisions.svg", board, rows)
        yield Picture(folder / "decisions.svg", "Net benefit of acting on every patient at or above a risk threshold.")
    if (
        rows
        and (profile := board.benchmark.outcome.profile)
        and {*profile.metrics.values()} <= {*board.benchmark.metrics}
    ):
        board_plots.draw_profile(folder / "profile.svg", board, rows, profile)
        yield Picture(folder / "profile.svg", "Means over silos and repeats, for the best methods and the references.")


def _by_silo(board: Board, site: Addresses | None) -> pd.DataFrame:
    """Return the scores by silo, as text.

    A reference that stands in several divisions with the same scores stands here once.
    """
    figures = board.by_silo()
    rows = [row for row in board.rows for _ in row.scores.silos]
    table = linked(board, figures[["method"]], rows, site).assign(silo=silo_names(board, figures["silo"]))
    for metric in board.benchmark.metrics:
        table[board.benchmark.outcome.metric(metric).title] = standings.metric_texts(board, metric, figures[metric])
    first = {row: board.filed_row(row) is row for row in board.rows}
    return table[[first[row] for row in rows]]

"""A board as a web page."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from fedbench.engine.scores import LOCAL
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.rows import Row
from fedbench.outcomes.binary import thresholds_in
from fedbench.report import board_plots, standings
from fedbench.report.explanation import explanation, scaled
from fedbench.report.glossary import DIVISIONS, TERMS
from fedbench.report.names import method_meanings, silo_titles
from fedbench.report.page import Block, Heading, Picture, Table, write_page
from fedbench.utils.errors import listed

# So far below the rest that they would flatten every plot. The tables have them.
_TRIVIAL = ("base-rate", "threshold")
_SIGNED = ("mean", "free-riding", "worst silo", "vs ", "weighted ", "LSO gap")


def write_board_page(
    path: Path,
    board: Board,
    opening: Sequence[Block] = (),
    *,
    status: bool = True,
    closing: Sequence[Block] = (),
    title: str | None = None,
    links: Mapping[str, str] | None = None,
) -> None:
    """`links` lead from rows' names to their pages."""
    ranking = [column for column in standings.RANKING if status or column != "status"]
    views = [(columns, "") for columns in (ranking, standings.WEIGHTED, standings.SPREAD)]
    views.append((standings.other_metrics(board), f"Means over silos.{_scales(board)}"))
    tables = [(standings.text_tables(board, columns), lead) for columns, lead in views]
    blocks: list[Block] = [*opening, explanation(board)]
    with tempfile.TemporaryDirectory() as scratch:
        for division, heading in standings.DIVISION_TITLES.items():
            if heading not in tables[0][0]:
                continue
            rows = board.divisions.get(division, [])
            blocks += [Heading(heading), DIVISIONS[division]] if len(tables[0][0]) > 1 else [Heading("Standings")]
            blocks += [
                table_of(board, view[heading], lead, links) for view, lead in tables if len(view[heading].columns) > 1
            ]
            blocks += _pictures(Path(scratch, division), board, [row for row in rows if row.name not in _TRIVIAL])
        blocks += closing
        if board.rows:
            blocks += [
                Heading("Every silo"),
                table_of(board, by_silo(board), "A blank cell is undefined in every repeat.", links),
            ]
        write_page(path, title or board.benchmark.title, blocks, synthetic=board.benchmark.synthetic)


def table_of(board: Board, frame: pd.DataFrame, caption: str = "", links: Mapping[str, str] | None = None) -> Table:
    """It knows which way each of its columns is better, and what its names mean."""
    metrics = [board.benchmark.outcome.metric(name) for name in board.benchmark.metrics]
    higher = {"better than alone", *(metric.title for metric in metrics if metric.better == "higher")}
    higher |= {name for name in frame if name.startswith(_SIGNED) and board.ranking.sign > 0}
    mean = {"mean": f"The {board.ranking.title}{scaled(board.ranking)}. {TERMS.get(board.ranking.title, '')}"}
    return Table(frame, caption, links or {}, higher, method_meanings(board) | mean)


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
        if board.several_silos:
            board_plots.draw_hospitals(folder / "hospitals.svg", board, rows)
            codes = "".join(
                f" {silo} is {title}." for silo, title in silo_titles(board).items() if silo in rows[0].scores.silos
            )
            yield Picture(
                folder / "hospitals.svg", f"What each hospital gains, or loses, against its own model.{codes}"
            )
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


def by_silo(board: Board) -> pd.DataFrame:
    """As text. A fixed formula stands in both divisions, and here once."""
    figures, titles = board.by_silo().drop_duplicates(["method", "silo"]), silo_titles(board)
    table = figures[["method"]].assign(
        silo=[f"{silo} ({titles[silo]})" if silo in titles else silo for silo in figures["silo"]]
    )
    for metric in board.benchmark.metrics:
        table[board.benchmark.outcome.metric(metric).title] = standings.metric_texts(board, metric, figures[metric])
    return table

"""A board as a web page."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from fedbench.engine.scores import LOCAL
from fedbench.errors import listed
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.rows import Row
from fedbench.outcomes.binary import thresholds_in
from fedbench.report import board_plots, standings
from fedbench.report.explanation import explanation
from fedbench.report.page import Block, Heading, Picture, Table, write_page

# So far below the rest that they would flatten every plot. The tables have them.
_TRIVIAL = ("base-rate", "threshold")
# A table's caption has the note of each column whose title begins so.
_NOTES = {
    "vs mixed": "Mixed is centralized-mixed: all rows pooled, with an intercept and shrunken slopes for each silo.",
    "weighted mean": "The weighted mean weights silos by patients, and so do the differences beside it.",
    "LSO gap": "The LSO gap is federated minus free-riding, on the same test patients.",
    "bytes": "Bytes count every tensor sent either way in one federation.",
    "calibration": "Calibration takes each silo's median over repeats.",
    "avoided": "Avoided is the share of all patients whose risk is below the threshold.",
    "missed": "Missed is the share of positive patients whose risk is below the threshold.",
}


def write_board_page(
    path: Path, board: Board, opening: Sequence[Block] = (), *, status: bool = True, closing: Sequence[Block] = ()
) -> None:
    ranking = [column for column in standings.RANKING if status or column != "status"]
    views = [(columns, "") for columns in (ranking, standings.WEIGHTED, standings.SPREAD)]
    views.append((standings.other_metrics(board), f"Means over silos.{_scales(board)}"))
    tables = [(standings.text_tables(board, columns), lead) for columns, lead in views]
    blocks: list[Block] = [*opening, explanation(board)]
    with tempfile.TemporaryDirectory() as scratch:
        for division, title in standings.DIVISION_TITLES.items():
            if title not in tables[0][0]:
                continue
            rows = board.divisions.get(division, [])
            blocks.append(Heading(title if len(tables[0][0]) > 1 else "Standings"))
            blocks += [_captioned(view[title], lead) for view, lead in tables if len(view[title].columns) > 1]
            blocks += _pictures(Path(scratch, division), board, [row for row in rows if row.name not in _TRIVIAL])
        blocks += closing
        if board.rows:
            blocks += [Heading("Every silo"), _silo_table(board)]
        write_page(path, board.benchmark.title, blocks, synthetic=board.benchmark.synthetic)


def _scales(board: Board) -> str:
    metrics = [board.benchmark.outcome.metric(name) for name in board.benchmark.metrics[1:]]
    plain = [metric.title for metric in metrics if metric.scale != "percent"]
    if len(plain) == len(metrics):
        return ""
    return f" All are × 100, except {listed(plain)}." if plain else " All are × 100."


def _captioned(table: pd.DataFrame, lead: str) -> Table:
    notes = [note for start, note in _NOTES.items() if any(title.startswith(start) for title in table.columns)]
    return Table(table, " ".join([lead, *notes]).strip())


def _pictures(folder: Path, board: Board, rows: Sequence[Row]) -> Iterator[Picture]:
    if len(rows) > 1 and LOCAL in rows[0].scores.values:
        board_plots.draw_forest(folder / "forest.png", board, rows)
        yield Picture(folder / "forest.png", "Paired 95% intervals: blue is better, orange worse, and grey a tie.")
        if board.several_silos:
            board_plots.draw_hospitals(folder / "hospitals.png", board, rows)
            yield Picture(folder / "hospitals.png", "What each hospital gains, or loses, against its own model.")
    if rows and thresholds_in(board.benchmark.metrics, "net_benefit") and "prevalence" in board.benchmark.metrics:
        board_plots.draw_decision_curves(folder / "decisions.png", board, rows)
        yield Picture(folder / "decisions.png", "Net benefit of acting on every patient at or above a risk threshold.")
    if (
        rows
        and (profile := board.benchmark.outcome.profile)
        and {*profile.metrics.values()} <= {*board.benchmark.metrics}
    ):
        board_plots.draw_profile(folder / "profile.png", board, rows, profile)
        yield Picture(folder / "profile.png", "Means over silos and repeats, for the best methods and the references.")


def _silo_table(board: Board) -> Table:
    figures = board.by_silo()
    table = figures[["method", "silo"]].copy()
    for metric in board.benchmark.metrics:
        table[board.benchmark.outcome.metric(metric).title] = standings.metric_texts(board, metric, figures[metric])
    return Table(table, "A blank cell is undefined in every repeat.")

"""A run's rank on the boards that came with fedbench, from their stored tables."""

import pandas as pd

from fedbench.engine.scores import LOCAL
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.protocol import departures
from fedbench.leaderboard.rows import Row
from fedbench.leaderboard.stored import StoredTables
from fedbench.leaderboard.suite import SuiteBoard
from fedbench.running.manifest import REFERENCES, Manifest
from fedbench.running.run import MANIFEST
from fedbench.running.stated import benchmark_of

_DECIMALS = 6
"""The decimals of a stored score."""


def on_its_board(own: Board) -> list[str]:
    """A sentence on the one method of `own`, or none if its run could not be filed there."""
    if not (row := _comparable_row(own)):
        return []
    name = own.benchmark.name
    filed = StoredTables.shipped(name).standings().dropna(subset="rank")
    filed = filed[(filed["division"] == row.division) & (filed["method"] != row.name)]
    if filed.empty:
        return []
    ahead = own.merit(filed["mean"].to_numpy() - own.interval(own.counted(row)).estimate) * own.unit > 10**-_DECIMALS
    return [
        f"By its mean, {row.name} would rank {1 + ahead.sum()} of {1 + len(filed)} in the {row.division} division of "
        f"the board. `fedbench leaderboard {name}` shows the others."
    ]


def on_the_suite(own: SuiteBoard) -> list[str]:
    """A sentence on the one method of `own`, or none unless it could be filed on every board of the suite."""
    name = next(filter(own.is_method, own.whole), None)
    if name is None or not all(map(_comparable_row, own.boards.values())):
        return []
    filed = StoredTables.shipped(own.suite.name).by_board().dropna(subset="rank")
    scores = filed.pivot(index="method", columns="benchmark", values="score")
    scores.loc[name] = pd.Series({board: round(one.score, _DECIMALS) for board, one in own.placings[name].items()})
    signs = pd.Series({board: one.ranking.sign for board, one in own.boards.items()})
    means = (scores * signs).rank(ascending=False, na_option="bottom").mean(axis=1)
    return [
        f"With a mean rank of {means[name]:.1f} among the filed rows, {name} would rank "
        f"{1 + (means < means[name]).sum()} of {len(means)}. `fedbench leaderboard {own.suite.name}` shows the others."
    ]


def _comparable_row(own: Board) -> Row | None:
    """The method's row, if it ran with the references, on the data, splits and protocol of the shipped board."""
    row = next((row for row in own.rows if row.method and row.ranked and LOCAL in row.scores.values), None)
    references = StoredTables.shipped(own.benchmark.name).folder / REFERENCES / MANIFEST
    if row is None or not references.is_file():
        return None
    run, filed = row.entry.run, Manifest.read(references)
    same = all(run.manifest.hashes.get(key) == filed.hashes.get(key) for key in ("data", "splits", "benchmark"))
    return row if same and not any(departures(run, benchmark_of(run))) else None

"""Rewrites the README's excerpt of the prostate board, and its picture.

python leaderboards/update_readme.py
"""

import re
from pathlib import Path

from fedbench.api.leaderboard import read_boards
from fedbench.files import write_text
from fedbench.leaderboard.rows import STANDARD
from fedbench.report.board_plots import draw_forest
from fedbench.report.standings import text_tables
from fedbench.report.tables import render

ROOT = Path(__file__).parents[1]
EXCERPT = re.compile(r"<!-- board -->\n.*?<!-- end of board -->", re.DOTALL)
# No ranks, so that a new entry does not make these rows untrue.
COLUMNS = ("method", "mean", "vs local", "weighted vs local", "vs mixed", "better than alone", "log loss")


def excerpt() -> str:
    (board,) = read_boards("prostate", ROOT / "leaderboards")
    standard, opened = text_tables(board, COLUMNS).values()
    opened = opened[~opened["method"].isin(standard["method"])]
    return "\n".join(
        f"{title}\n\n{render(table, 'markdown')}"
        for title, table in {"The paper's columns:": standard, "Open features:": opened}.items()
    )


if __name__ == "__main__":
    readme = (ROOT / "README.md").read_text("utf-8")
    write_text(ROOT / "README.md", EXCERPT.sub(lambda _: f"<!-- board -->\n{excerpt()}<!-- end of board -->", readme))
    (board,) = read_boards("prostate", ROOT / "leaderboards")
    draw_forest(ROOT / "docs" / "prostate-board.png", board, board.divisions[STANDARD])

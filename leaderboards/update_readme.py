"""Rewrites the README's excerpt of the suite's board, and its picture.

python leaderboards/update_readme.py
"""

import re
from pathlib import Path

import pandas as pd

from fedbench.api.leaderboard import read_boards, suite_of
from fedbench.leaderboard.suite import SuiteBoard
from fedbench.report.suite_page import draw_ranks
from fedbench.report.suite_tables import text_tables
from fedbench.report.tables import render
from fedbench.utils.files import write_text

ROOT = Path(__file__).parents[1]
EXCERPT = re.compile(r"<!-- board -->\n.*?<!-- end of board -->", re.DOTALL)
# No ranks, so that a new entry does not make these rows untrue.
COLUMNS = ["method", "vs local", "vs centralized", "vs mixed", "vs fedavg", "median bytes"]
BEST, ALWAYS = 6, ("centralized", "fedavg", "local")


def read_suite() -> SuiteBoard:
    return suite_of(read_boards("suite", ROOT / "leaderboards"))


def rows(board: SuiteBoard) -> pd.DataFrame:
    return text_tables(board)["Standings"][0][COLUMNS]


if __name__ == "__main__":
    table, readme = rows(board := read_suite()), (ROOT / "README.md").read_text("utf-8")
    excerpt = render(table[(table.index < BEST) | table["method"].isin(ALWAYS)], "markdown")
    write_text(ROOT / "README.md", EXCERPT.sub(lambda _: f"<!-- board -->\n{excerpt}<!-- end of board -->", readme))
    draw_ranks(ROOT / "docs" / "suite-ranks.png", board, best=int(table.index[table["method"].isin(ALWAYS)][-1]) + 1)

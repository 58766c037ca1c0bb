"""HTML for a notebook's output cell. It has no script or style sheet, and all text is escaped."""

from html import escape

import pandas as pd

from fedbench.leaderboard.board import Board
from fedbench.report import standings
from fedbench.report.explanation import explanation
from fedbench.report.page import Heading


def fragment(*parts: str | Heading | pd.DataFrame) -> str:
    """Paragraphs, headings, and tables of text."""
    # The classes stop MathJax from reading a name with dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_html, parts))}</div>'


def board_html(board: Board) -> str:
    """The standings, as `board_text` prints them without the status."""
    tables = standings.text_tables(board, [column for column in standings.BRIEF if column != "status"])
    parts: list[str | Heading | pd.DataFrame] = [Heading(board.benchmark.title)]
    for division, table in tables.items():
        parts += [division, table] if len(tables) > 1 else [table]
    return fragment(*parts, explanation(board))


def _html(part: str | Heading | pd.DataFrame) -> str:
    if isinstance(part, Heading):
        return f"<h4>{escape(part.text)}</h4>"
    return f"<p>{escape(part)}</p>" if isinstance(part, str) else part.to_html(index=False, border=0, na_rep="")

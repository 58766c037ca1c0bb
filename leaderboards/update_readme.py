"""Rewrites the README's headline of both suites, and its picture.

python leaderboards/update_readme.py
"""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from fedbench.api.leaderboard import read_suite
from fedbench.benchmarks import suites
from fedbench.leaderboard.suite import SuiteBoard
from fedbench.report.answer import headline, is_own, results_text, self_reported
from fedbench.report.suite_plots import draw_leaders
from fedbench.utils.files import write_text

ROOT = Path(__file__).parents[1]
EXCERPT = re.compile(r"<!-- board -->\n.*?<!-- end of board -->", re.DOTALL)
PICTURE = "docs/suites.png"


def read_suites() -> list[SuiteBoard]:
    """The suites on which methods can be compared."""
    found = (read_suite(suite, ROOT / "leaderboards") for suite in suites.SUITES.values())
    return [board for board in found if headline(board)]


def excerpt(boards: Sequence[SuiteBoard]) -> str:
    """It counts no rivals or entries, so that a new entry seldom makes it untrue."""
    bullets = (
        textwrap.fill(_sentences(board), 120, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
        for board in boards
    )
    picture = f"![Mean ranks of the best methods on each suite, with the bytes that they send]({PICTURE})"
    return "<!-- board -->\n{}\n\n{}\n<!-- end of board -->".format("\n".join(bullets), picture)


def _sentences(board: SuiteBoard) -> str:
    best = board.ranked_methods().iloc[0]
    name, count = best["method"], len(board.boards)
    link = f"**[{board.suite.data}](leaderboards/{board.suite.name}/README.md)**"
    own = ", fedbench's own," * is_own(board.any_row(name))
    sure = "a lead within the noise" if board.close_rivals(name) else "a clear lead"
    unchecked = self_reported(board, name)
    return (
        f"{link}, {count} benchmarks of real data: `{name}`{own} ranks first of the federated methods, with {sure}, at "
        f"{best['median_bytes_ratio']:.1f}× FedAvg's bytes. By paired 95% intervals, it "
        f"{results_text(board, name, 'local')}; it {results_text(board, name, 'pooled')}."
    ) + (f" Of its {count} entries, {unchecked} {'is' if unchecked == 1 else 'are'} self-reported." * bool(unchecked))


if __name__ == "__main__":
    boards, readme = read_suites(), (ROOT / "README.md").read_text("utf-8")
    write_text(ROOT / "README.md", EXCERPT.sub(lambda _: excerpt(boards), readme))
    draw_leaders(ROOT / PICTURE, boards)

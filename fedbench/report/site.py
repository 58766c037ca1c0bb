"""The boards as static pages that work from `file://`: the front page, and each suite, method, board and entry."""

from collections.abc import Sequence
from pathlib import Path

from fedbench.leaderboard.board import Board
from fedbench.leaderboard.suite import SuiteBoard
from fedbench.report.addresses import INDEX, Addresses
from fedbench.report.board_page import write_board_page
from fedbench.report.dataset_page import write_dataset_page
from fedbench.report.entry_page import write_entry_pages
from fedbench.report.index_page import write_index_page
from fedbench.report.method_page import write_method_page
from fedbench.report.names import card_of
from fedbench.report.suite_page import write_suite_page
from fedbench.utils.progress import progress_bar

__all__ = ["INDEX", "write_pages"]


def write_pages(
    folder: Path,
    boards: Sequence[Board],
    suites: Sequence[SuiteBoard],
    *,
    manual: str | None = None,
    repository: str | None = None,
) -> None:
    """Write every page. The menu also leads to the `manual`, a folder beside them, and to the `repository`."""
    site = Addresses([one.suite for one in suites], manual, repository)
    write_index_page(folder, boards, suites, site)
    for together in suites:
        write_suite_page(folder / site.suite(together.suite), together, site=site)
        for name in together.placings:
            write_method_page(folder, together, name, site)
    for board in progress_bar("writing", len(boards), "board", iterable=boards):
        write_board_page(folder / site.board(board.benchmark.name), board, site=site)
        write_entry_pages(folder, board, site)
        if card := card_of(board):
            write_dataset_page(folder, board, card, site)

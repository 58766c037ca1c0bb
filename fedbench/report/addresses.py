"""The address of each page of the site, and the menu that all of them have."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from urllib.parse import quote

from fedbench.benchmarks.suites import Suite
from fedbench.engine.scores import Series
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.rows import Row

INDEX, EVERY_BOARD = "index.html", "boards"
REFERENCES_ANCHOR = "references"


@dataclass(frozen=True)
class Addresses:
    """The addresses as one page links to them. By default they are paths from the site's folder."""

    suites: Sequence[Suite]
    manual: str | None = None
    """The site's folder that holds the manual, if that is built too."""
    repository: str | None = None
    root: str = ""

    def seen_from(self, page: str) -> "Addresses":
        return replace(self, root="../" * page.count("/"))

    @property
    def menu(self) -> dict[str, str]:
        pages = {"fedbench": INDEX, **{suite.title: f"{suite.name}.html" for suite in self.suites}}
        pages["Every board"] = f"{INDEX}#{EVERY_BOARD}"
        if self.manual:
            pages |= {"Manual": f"{self.manual}/README.html", "Glossary": f"{self.manual}/docs/glossary.html"}
        menu = {text: self.root + page for text, page in pages.items()}
        return menu | ({"Source": self.repository} if self.repository else {})

    def suite(self, suite: Suite) -> str:
        return f"{self.root}{suite.name}.html"

    def method(self, suite: Suite, name: str) -> str:
        return f"{self.root}methods/{suite.name}/{quote(name, safe='')}.html"

    def board(self, name: str) -> str:
        # A user's benchmark may have the name of one of the site's own pages.
        taken = name in ("index", *(suite.name for suite in self.suites))
        return f"{self.root}{'board-' * taken}{name}.html"

    def dataset(self, name: str) -> str:
        return f"{self.root}datasets/{name}.html"

    def entry(self, board: str, entry: str) -> str:
        return f"{self.root}entries/{board}/{entry}.html"

    def row(self, board: Board, row: Row, series: Series | None = None) -> str:
        """Return the address of the entry that shows this row's figures, or those of another of its series."""
        filed = board.filed_row(row, series)
        below_a_method = not filed.method and any(one.method and one.entry is filed.entry for one in board.rows)
        return self.entry(board.benchmark.name, filed.entry.name) + f"#{REFERENCES_ANCHOR}" * below_a_method

    def in_manual(self, page: str) -> str:
        return f"{self.root}{self.manual}/docs/{page}.html"

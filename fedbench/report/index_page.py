"""The site's front page: which method for which kind of data, and then every board."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from fedbench.leaderboard.board import Board
from fedbench.leaderboard.suite import SuiteBoard
from fedbench.report import answer
from fedbench.report.addresses import EVERY_BOARD, INDEX, Addresses
from fedbench.report.names import card_of
from fedbench.report.page import Beside, Block, Heading, Link, Links, Table, Text, write_page
from fedbench.report.suite_page import links_of
from fedbench.report.suite_plots import draw_leaders

_ABOUT = (
    "In federated learning, hospitals train one model together and keep their patients' rows. fedbench runs such "
    "methods on data from many hospitals. It sets each beside training alone, and beside references that pool all "
    "rows, which hospitals may not do."
)
_RESULTS = {1: "win", 0: "tie", -1: "loss"}
_MEANINGS = {
    "vs local": "Whether the best method beats training alone.",
    "vs pooled": "Whether the best method beats the pooled reference with the best mean.",
    "tie": "The paired 95% interval of the difference holds 0.",
}
_GUIDES = {
    "Install": "install",
    "Rank a method of your own": "tutorial-researcher",
    "Run a study between hospitals": "tutorial-consortium",
    "Train on your own scans": "tutorial-imaging",
}


def write_index_page(folder: Path, boards: Sequence[Board], suites: Sequence[SuiteBoard], site: Addresses) -> None:
    answered = [one for one in suites if answer.headline(one)]
    blocks: list[Block] = [_ABOUT]
    if site.manual:
        blocks.append(Links({text: site.in_manual(page) for text, page in _GUIDES.items()}))
    with tempfile.TemporaryDirectory() as scratch:
        if answered:
            answers = [block for one in answered for block in _answer(one, site)]
            blocks.append(Beside(answers, draw_leaders(Path(scratch, "leaders.svg"), answered)))
        blocks += [Heading("Every board", EVERY_BOARD), *_tables(boards, suites, site)]
        title = "Which federated method works on medical data?" if answered else "fedbench leaderboards"
        write_page(folder / INDEX, title, blocks, synthetic=False, menu=site.menu)


def _answer(board: SuiteBoard, site: Addresses) -> Iterator[Block]:
    said, links = answer.headline(board), links_of(board, site)
    yield Heading(board.suite.data)
    yield Text(said["which"], links, lead=True)
    yield from (Text(said["how sure"], links), Text(said["cost"], links))
    yield Links({f"{board.suite.title}'s full standings": site.suite(board.suite)})


def _tables(boards: Sequence[Board], suites: Sequence[SuiteBoard], site: Addresses) -> Iterator[Block]:
    groups = {f"{one.suite.title}: {one.suite.data.lower()}": list(one.boards.values()) for one in suites}
    groups["Other boards"] = [board for board in boards if not any(board in own for own in groups.values())]
    for title, own in groups.items():
        if own:
            yield from [Heading(title, level=3)] * bool(suites)
            frame = pd.DataFrame([_overview(board, site) for board in own])
            yield Table(frame, higher=("vs local", "vs pooled"), meanings=_MEANINGS)
    yield answer.HOW_DECIDED


def _overview(board: Board, site: Addresses) -> dict[str, object]:
    name, leader = board.benchmark.name, board.leading_method
    kind = "synthetic" if board.benchmark.synthetic else "real"
    results = answer.against_references(board, leader) if leader else {}
    nobody = "not ranked" if board.benchmark.unranked_because else "no entry"
    return {
        "board": Link(name, site.board(name)),
        "best method": Link(leader.name, site.row(board, leader)) if leader else nobody,
        "lead": answer.lead(board, leader) if leader else "",
        **{f"vs {rival}": _RESULTS[results[rival]] if rival in results else "" for rival in ("local", "pooled")},
        "metric": board.ranking.title,
        "dataset": Link(kind, site.dataset(name)) if card_of(board) else kind,
        "about": board.benchmark.title,
    }

"""One row of a suite as a web page: a method or a reference, on each benchmark."""

from pathlib import Path

import pandas as pd

from fedbench.leaderboard.suite import SuiteBoard
from fedbench.report import suite_tables
from fedbench.report.addresses import Addresses
from fedbench.report.answer import RIVALS, is_own, results_text
from fedbench.report.glossary import TERMS
from fedbench.report.names import meaning_of
from fedbench.report.page import Block, Heading, Link, Text, write_page
from fedbench.report.standings import status_text
from fedbench.report.suite_page import links_of, table_of


def write_method_page(folder: Path, board: SuiteBoard, name: str, site: Addresses) -> None:
    page = site.method(board.suite, name)
    site, row = site.seen_from(page), board.any_row(name)
    about = meaning_of(row) if board.is_method(name) else TERMS.get(name, "A reference.")
    own = " It is one of fedbench's own methods." * (board.is_method(name) and is_own(row))
    results = " ".join(f"It {text}." for rival in RIVALS if (text := results_text(board, name, rival)))
    standings, caption = suite_tables.text_tables(board)[suite_tables.STANDINGS]
    standing = standings[standings["method"] == name]
    each = pd.DataFrame([_on_board(board, name, benchmark, site) for benchmark in board.placings[name]])
    blocks: list[Block] = [
        Text(f"{about}{own} {results}", links_of(board, site), lead=True),
        Heading("On each benchmark"),
        table_of(board, each.loc[:, (each != "").any()], f"Measured on real data. {suite_tables.GAINS}"),
        Heading("Its standing"),
        table_of(board, standing.loc[:, (standing != "").any()], caption),
    ]
    write_page(folder / page, f"{name} on {board.suite.title.lower()}", blocks, synthetic=False, menu=site.menu)


def _on_board(board: SuiteBoard, name: str, benchmark: str, site: Addresses) -> dict[str, object]:
    placing = board.placings[name][benchmark]
    filed = placing.board.filed_row(placing.row, placing.series)
    return {
        "benchmark": Link(benchmark, site.board(benchmark)),
        "filed as": Link(filed.name, site.row(placing.board, filed)),
        "score": suite_tables.score_text(placing),
        "suite rank": f"{board.ranks[benchmark][name]:g}" if name in board.whole else "",
        **{
            f"vs {rival}": "" if rival == name else suite_tables.percent(board.gain(name, rival, benchmark))
            for rival in RIVALS
        },
        "bytes": f"{filed.method.bytes:,}" if filed.method else "",
        "status": status_text(filed.entry.status, filed.entry.repeats_rerun, filed.scores.repeats),
    }

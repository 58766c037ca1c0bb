"""Reading the boards, and writing their tables and web pages."""

from pathlib import Path

import pandas as pd

from fedbench import benchmarks
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.models import slug
from fedbench.engine.sources import is_python_file
from fedbench.errors import FedbenchError
from fedbench.files import write_text
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.entries import entry_folders
from fedbench.outputs import output_folder
from fedbench.report.explanation import explanation
from fedbench.report.page import Block, Heading, Links, Table, write_page
from fedbench.report.standings import BRIEF, board_text, rounded, text_tables
from fedbench.report.tables import render
from fedbench.running.manifest import Manifest
from fedbench.running.run import MANIFEST, Run
from fedbench.running.stated import benchmark_of

TABLES = {"README.md": "markdown", "results.csv": "csv"}
_ROWS_ON_INDEX = 5


def standings(benchmark: str, *, boards: str | Path = "leaderboards") -> pd.DataFrame:
    """A board's standings, computed from its entries. Scores are as they are stored, so an AUC runs from 0 to 1."""
    return read_boards(benchmark, Path(boards))[0].standings()


def read_boards(benchmark: str | None, boards: Path) -> list[Board]:
    """One board, or all that `boards` holds."""
    known = benchmarks.summaries()
    federations = {
        folder.name: benchmark_of(Run.read(entries[0]))
        for folder in entry_folders(boards)
        if folder.name not in known and (entries := entry_folders(folder)) and _is_of_a_federation(entries[0])
    }
    if benchmark and is_python_file(benchmark) and benchmark not in known:
        benchmark = slug(Path(benchmark).stem)
    names = [benchmark] if benchmark else [name for name in (*known, *federations) if (boards / name).is_dir()]
    found = [Board.read(federations.get(name) or benchmarks.get(name), boards / name) for name in names]
    found = [board for board in found if board.rows or board.benchmark.published]
    if not found:
        raise FedbenchError(
            f"There are no entries in {boards / (benchmark or '')}. Run this in a clone of fedbench, name the folder "
            "with --boards, or start a board with `fedbench submit`."
        )
    return found


def _is_of_a_federation(entry: Path) -> bool:
    return (entry / MANIFEST).is_file() and Manifest.read(entry / MANIFEST).protocol is not None


def boards_text(boards: list[Board], format: str, *, by_silo: bool = False) -> str:
    """For programs, several boards make one table with a `benchmark` column."""
    if not by_silo and format not in ("csv", "json"):
        return "\n".join(board_text(board, format) for board in boards)
    frames = {board.benchmark.name: board.by_silo() if by_silo else board.standings() for board in boards}
    table = pd.concat(frames, names=["benchmark"]).reset_index("benchmark").reset_index(drop=True)
    return render(rounded(table, min(board.unit for board in boards)), format)


def write_tables(benchmark: Benchmark, folder: Path) -> None:
    board = Board.read(benchmark, folder)
    for name, format in TABLES.items():
        write_text(folder / name, board_text(board, format))


def stale_tables(board: Board, folder: Path) -> list[Path]:
    """The tables in `folder` that differ from what its entries give."""
    return [
        folder / name
        for name, format in TABLES.items()
        if not (folder / name).exists() or (folder / name).read_text("utf-8") != board_text(board, format)
    ]


def write_site(boards: list[Board], out: Path, *, overwrite: bool = False) -> Path:
    """Write static pages that work from `file://`, and return the first."""
    from fedbench.report.board_page import write_board_page

    pages = {board.benchmark.name: f"{board.benchmark.name}.html" for board in boards}
    menu = Links({"All boards": "index.html"} | pages)
    index: list[Block] = [menu]
    with output_folder(out, overwrite) as folder:
        for board in boards:
            page = pages[board.benchmark.name]
            write_board_page(folder / page, board, [menu])
            top = next(iter(text_tables(board, BRIEF).values())).head(_ROWS_ON_INDEX)
            index += [Heading(board.benchmark.title), Table(top, explanation(board)), Links({"The whole board": page})]
        write_page(folder / "index.html", "fedbench leaderboards", index, synthetic=False)
    return out / "index.html"

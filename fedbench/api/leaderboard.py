"""Reading the boards, and writing their tables and web pages."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedbench import benchmarks
from fedbench.benchmarks import suites
from fedbench.benchmarks.suites import Suite
from fedbench.engine.benchmark import Benchmark
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.entries import entry_folders
from fedbench.leaderboard.stored import BY_BOARD, BY_SILO, FORMATS, StoredTables
from fedbench.leaderboard.suite import SuiteBoard
from fedbench.models.choice import slug
from fedbench.report.standings import board_text, rounded
from fedbench.report.suite_tables import suite_text
from fedbench.report.tables import by_benchmark, render
from fedbench.running.manifest import Manifest
from fedbench.running.run import MANIFEST, Run
from fedbench.running.stated import benchmark_of
from fedbench.user_code.sources import is_python_file
from fedbench.utils import plugins
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import write_text
from fedbench.utils.outputs import output_folder

DEFAULT_BOARDS = Path("leaderboards")


def standings(benchmark: str, *, boards: str | Path = "leaderboards") -> pd.DataFrame:
    """A board's or a suite's standings. Scores are as they are stored, so an AUC runs from 0 to 1.

    They are computed from the entries in `boards`. Outside a clone, they are those that came with fedbench.
    """
    if _shipped(benchmark, Path(boards)):
        return StoredTables.shipped(benchmark).standings()
    found = read_boards(benchmark, Path(boards))
    return (suite_of(suite, found) if (suite := suites.named(benchmark)) else found[0]).standings()


def standings_text(benchmark: str | None, boards: Path, format: str, *, by_silo: bool = False) -> str:
    """The standings of a board, a suite or every board. In CSV and JSON, boards share one table."""
    shipped = _shipped(benchmark, boards)
    if (suite := suites.named(benchmark)) and not by_silo:
        if not shipped:
            return suite_text(read_suite(suite, boards), format)
        stored = StoredTables.shipped(suite.name)
        return render(stored.standings(), format) if format == "json" else stored.text(format)
    found: dict[str, StoredTables | _ComputedTables] = dict(shipped)
    if not shipped:
        found = {board.benchmark.name: _ComputedTables(board) for board in read_boards(benchmark, boards)}
    if not by_silo and format not in ("csv", "json"):
        return "\n".join(tables.text(format) for tables in found.values())
    frames = {name: tables.by_silo() if by_silo else tables.standings() for name, tables in found.items()}
    return render(by_benchmark(frames), format)


@dataclass(frozen=True)
class _ComputedTables:
    """A board's tables as `StoredTables` has them, computed from its entries."""

    board: Board

    def text(self, format: str) -> str:
        return board_text(self.board, format)

    def standings(self) -> pd.DataFrame:
        return rounded(self.board.standings(), self.board.unit)

    def by_silo(self) -> pd.DataFrame:
        return rounded(self.board.by_silo(), self.board.unit)


def _shipped(benchmark: str | None, boards: Path) -> dict[str, StoredTables]:
    """The tables that came with fedbench, by board. There are none if `boards` was named, or has this board."""
    if boards != DEFAULT_BOARDS or (boards / (benchmark or "")).is_dir():
        return {}
    asked = suite.boards if (suite := suites.named(benchmark)) else [benchmark] if benchmark else None
    known = benchmarks.summaries()
    tables = {name: StoredTables.shipped(name) for name in asked or known if name in known}
    return {name: own for name, own in tables.items() if own.exist() and not plugins.overrides(name)}


def read_boards(benchmark: str | None, boards: Path) -> list[Board]:
    """One board, those of a suite, or all that `boards` holds."""
    known = benchmarks.summaries()
    federations = {
        folder.name: benchmark_of(Run.read(entries[0]))
        for folder in entry_folders(boards)
        if (entries := entry_folders(folder)) and _is_of_a_federation(entries[0])
    }
    if benchmark and is_python_file(benchmark) and benchmark not in known:
        benchmark = slug(Path(benchmark).stem)
    names = (
        [benchmark]
        if benchmark
        else [name for name in dict.fromkeys((*known, *federations)) if (boards / name).is_dir()]
    )
    if suite := suites.named(benchmark):
        names = [name for name in suite.boards if not plugins.overrides(name)]
    found = [Board.read(federations.get(name) or benchmarks.get(name), boards / name) for name in names]
    found = [board for board in found if board.rows or board.benchmark.published]
    if not found:
        raise FedbenchError(
            f"There are no entries in {boards / (benchmark or '')}. Run this in a clone of fedbench, name the folder "
            "with --boards, or start a board with `fedbench submit`."
        )
    return found


def suite_of(suite: Suite, boards: list[Board]) -> SuiteBoard:
    named = {board.benchmark.name: board for board in boards if board.benchmark.name in suite.boards}
    own = {name for name, board in named.items() if plugins.overrides(name) or board.is_of_a_federation}
    return SuiteBoard(suite, {name: board for name, board in named.items() if name not in own})


def _is_of_a_federation(entry: Path) -> bool:
    return (entry / MANIFEST).is_file() and Manifest.read(entry / MANIFEST).protocol is not None


def write_tables(benchmark: Benchmark, folder: Path) -> None:
    for name, text in tables_of(Board.read(benchmark, folder)).items():
        write_text(folder / name, text)


def suite_with_tables(board: str, boards: Path) -> Suite | None:
    """The suite that this board is part of, if `boards` keeps that suite's tables."""
    suite = suites.holding(board)
    return suite if suite and (boards / suite.name).is_dir() else None


def read_suite(suite: Suite, boards: Path) -> SuiteBoard:
    return suite_of(suite, read_boards(suite.name, boards))


def write_suite_tables(suite: Suite, boards: Path) -> None:
    for name, text in tables_of(read_suite(suite, boards)).items():
        write_text(boards / suite.name / name, text)


def tables_of(board: Board | SuiteBoard) -> dict[str, str]:
    """The files in a board's folder that follow from its entries, by name."""
    if isinstance(board, Board):
        texts = {name: board_text(board, format) for format, name in FORMATS.items()}
        return texts | {BY_SILO: render(_ComputedTables(board).by_silo(), "csv")}
    texts = {name: suite_text(board, format) for format, name in FORMATS.items()}
    return texts | {BY_BOARD: render(rounded(board.by_board()), "csv")}


def stale_tables(board: Board | SuiteBoard, folder: Path) -> dict[Path, str]:
    """The tables in `folder` that differ from what its entries give, with what they should say."""
    texts = {folder / name: text for name, text in tables_of(board).items()}
    return {path: text for path, text in texts.items() if not path.exists() or path.read_text("utf-8") != text}


def write_site(
    boards: list[Board], out: Path, *, overwrite: bool = False, manual: str | None = None, repository: str | None = None
) -> Path:
    """Write static pages that work from `file://`, and return the first."""
    from fedbench.report.site import INDEX, write_pages

    together = [suite_of(suite, boards) for suite in suites.available()]
    with output_folder(out, overwrite) as folder:
        write_pages(
            folder, boards, [one for one in together if len(one.boards) > 1], manual=manual, repository=repository
        )
    return out / INDEX

"""What `run` returns for one benchmark."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.overruns import overrun_notice
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.entries import Entry
from fedbench.leaderboard.protocol import departures
from fedbench.report import subgroups, would_rank
from fedbench.report.notebook import board_html
from fedbench.report.standings import board_text
from fedbench.report.tables import render
from fedbench.running.run import OPTIONAL_FILES, Run
from fedbench.running.stated import benchmark_to_show
from fedbench.utils.errors import FedbenchError
from fedbench.utils.outputs import output_folder


@dataclass(frozen=True, repr=False)
class Result:
    """A method's scores, beside those of the references."""

    _run: Run
    _benchmark: Benchmark
    _predictions: pd.DataFrame | None = None
    _subgroups: pd.DataFrame | None = None

    @property
    def scores(self) -> pd.DataFrame:
        """One row per score, as in `scores.parquet`."""
        return self._run.scores.frame()

    @property
    def manifest(self) -> dict[str, Any]:
        return dataclasses.asdict(self._run.manifest)

    @property
    def standings(self) -> pd.DataFrame:
        """The means, paired intervals and costs that a board would show."""
        return self._board().standings()

    @property
    def curves(self) -> pd.DataFrame | None:
        """One row per score and round, as in `curves.parquet`, if the run was asked for them."""
        return self._run.curves

    @property
    def predictions(self) -> pd.DataFrame | None:
        """One row per test row and repeat, as in `predictions.parquet`, if the run was asked for them."""
        return self._predictions

    @property
    def subgroups(self) -> pd.DataFrame | None:
        """One row per score and level, as in `subgroups.parquet`, if the run was given `by` or `predictions`."""
        return self._subgroups

    def save(self, out: str | Path, *, overwrite: bool = False) -> None:
        """Write `scores.parquet`, `manifest.json` and `report.html` into the new folder `out`."""
        from fedbench.report.board_page import write_board_page
        from fedbench.report.curve_plots import draw_curves
        from fedbench.report.page import Block, Heading
        from fedbench.report.provenance import what_ran

        with output_folder(Path(out), overwrite, OPTIONAL_FILES) as folder:
            self._run.write(folder)
            for name, frame in {"predictions": self.predictions, "subgroups": self.subgroups}.items():
                if frame is not None:
                    marked = {"data": "synthetic" if self._run.manifest.synthetic else "real"}
                    table = pa.Table.from_pandas(frame, preserve_index=False)
                    pq.write_table(table.replace_schema_metadata(marked), folder / f"{name}.parquet")
            board, curves = self._board(), list[Block]()
            if self.curves is not None:
                curves = [Heading("By round and by bytes"), draw_curves(folder / "curves.png", board, self.curves)]
            standard, title = self._standard(), f"{self._run.manifest.label} on {self._benchmark.name}"
            off = [f"This run departs from the board's protocol: {fault}." for fault in departures(self._run, standard)]
            opening: list[Block] = [
                f"{self._benchmark.title}.",
                *self._warnings(),
                *off,
                *would_rank.on_its_board(board),
            ]
            by_level = () if self.subgroups is None else subgroups.blocks(self.subgroups, self._benchmark)
            closing = [*by_level, *curves, Heading("What ran"), *what_ran(self._run, standard)]
            write_board_page(folder / "report.html", board, opening, status=False, closing=closing, title=title)

    def _standard(self) -> Benchmark:
        """The benchmark as a board has it.

        One that was made in Python, under a name that nothing finds, is its own standard.
        """
        try:
            return benchmark_to_show(self._run)
        except FedbenchError:
            return self._benchmark

    def __repr__(self) -> str:
        board = self._board()
        lines = [board_text(board, status=False), *self._warnings(), *would_rank.on_its_board(board)]
        if self.subgroups is not None:
            lines += ["", render(subgroups.table_of(self.subgroups, self._benchmark))]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return board_html(self._board())

    def _warnings(self) -> list[str]:
        manifest, lost = self._run.manifest, self._run.manifest.lost_silos
        shortfall = f"Under a quorum, this run went on without: {', '.join(lost)}." if lost else None
        overrun = overrun_notice(manifest.method, manifest.cost, self._benchmark.budget)
        return [*filter(None, [shortfall, overrun]), *manifest.details.get("disclosure_changes", ())]

    def _board(self) -> Board:
        run = self._run
        if lost := run.manifest.lost_silos:
            # The references leave out a lost silo too, so that all means are over the same hospitals.
            remaining = tuple(silo for silo in run.scores.silos if silo not in lost)
            run = dataclasses.replace(run, scores=run.scores.arranged(remaining, run.scores.metrics))
        return Board(self._benchmark, [Entry(run.manifest.label, run)])

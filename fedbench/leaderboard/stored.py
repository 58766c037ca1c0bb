"""The tables that are written beside a board's entries. The wheel carries them in the entries' place."""

import math
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedbench.references.filed import BOARDS

FORMATS = {"markdown": "README.md", "table": "results.txt", "latex": "results.tex", "csv": "results.csv"}
"""The file of the standings in each format."""
BY_SILO, BY_BOARD = "by-silo.csv", "by-board.csv"
TABLES, SUITE_TABLES = (*FORMATS.values(), BY_SILO), (*FORMATS.values(), BY_BOARD)


@dataclass(frozen=True)
class StoredTables:
    """A board's or a suite's tables, as they were last written. Scores have about six decimals."""

    folder: Path

    @staticmethod
    def shipped(name: str) -> "StoredTables":
        """Return the tables that came with fedbench, for a benchmark or a suite."""
        return StoredTables(BOARDS / name)

    def exist(self) -> bool:
        return (self.folder / FORMATS["csv"]).is_file()

    def text(self, format: str) -> str:
        return (self.folder / FORMATS[format]).read_text("utf-8")

    def standings(self) -> pd.DataFrame:
        return self._frame(FORMATS["csv"])

    def by_silo(self) -> pd.DataFrame:
        return self._frame(BY_SILO)

    def by_board(self) -> pd.DataFrame:
        return self._frame(BY_BOARD)

    def _frame(self, file: str) -> pd.DataFrame:
        """Read a table with its counts as whole numbers, gaps or not, and its silos as text, even `1` or `NA`."""
        frame = pd.read_csv(
            self.folder / file,
            dtype={"silo": "string"},
            dtype_backend="numpy_nullable",
            keep_default_na=False,
            na_values=[""],
        )
        plain = {name: own for name, own in frame.items() if own.dtype != "Int64" or own.isna().all()}
        return frame.assign(
            **{name: own.to_numpy(object, na_value=math.nan) for name, own in plain.items()}
        ).infer_objects()

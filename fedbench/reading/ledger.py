"""The rows being harmonized. Steps change them through a ledger, so that nothing is done unreported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedbench.reading.report import Action, RowFinding
from fedbench.utils.errors import FedbenchError

PATIENT = "patient"
"""The field that tells which rows are one patient's."""
MOST_FAULTY_SHARE = 0.2
MOST_FAULTY_ROWS = 5


def is_widespread(faulty: pd.Series) -> bool:
    """Whether so many rows are faulty that a column is likely misunderstood, and the rows left would mislead."""
    count = faulty.sum()
    return count == len(faulty) > 0 or count > max(MOST_FAULTY_ROWS, MOST_FAULTY_SHARE * len(faulty))


@dataclass(eq=False)
class KeptRows:
    source: str
    frame: pd.DataFrame
    """The rows still kept, indexed by row number, with a column for each field read so far."""
    columns: Mapping[str, tuple[str, ...]]
    """The headers of each field that the file has, or that the user said it lacks."""
    notes: list[str] = field(default_factory=list)
    findings: list[RowFinding] = field(default_factory=list)

    def record(
        self, action: Action, where: Any, reason: str, column: str = "", found: Sequence[str] | None = None
    ) -> None:
        """Report the rows that the mask `where` selects. Those `dropped` or `merged` leave the frame."""
        mask = np.asarray(where, dtype=bool)
        if not mask.any():
            return
        self.findings.append(RowFinding(action, reason, self.frame.index.to_numpy()[mask], column, found))
        if action in ("dropped", "merged"):
            # Without the copy, pandas 2 warns whenever a later step sets a column.
            self.frame = self.frame[~mask].copy()

    def refuse(self, where: Any, cause: str) -> None:
        """Stop at the first row that the mask `where` selects, if there is one."""
        rows = self.frame.index[np.asarray(where, dtype=bool)]
        if len(rows):
            others = f" (and {len(rows) - 1:,} more)" if len(rows) > 1 else ""
            raise FedbenchError(f"{self.source}, row {rows[0]}{others}: {cause}")

"""What happened to each row. Rows are numbered as a spreadsheet shows them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from fedbench.utils.errors import listed

Action = Literal["dropped", "merged", "changed", "kept"]
MOST_RUNS_LISTED = 1000
MOST_CELLS_SHOWN = 20


@dataclass(frozen=True, eq=False)
class RowFinding:
    """One thing that was done to, or noticed in, some rows."""

    action: Action
    reason: str
    """The reason, which never quotes a patient's cell, so it can be shown where patient rows may not be."""
    rows: np.ndarray
    column: str = ""
    found: Sequence[str] | None = None
    """What each of the rows held."""

    @property
    def title(self) -> str:
        return f"{self.column}: {self.reason}" if self.column else self.reason


@dataclass(frozen=True, eq=False)
class Report:
    """An account of a file's rows.

    Every row that was read is among the patients, or was dropped or merged by exactly one finding.
    """

    source: str
    rows_read: int
    patients: int
    columns: Mapping[str, tuple[str, ...]]
    """The headers that each field was read from."""
    notes: tuple[str, ...]
    findings: tuple[RowFinding, ...]

    def counts(self, action: Action = "dropped") -> dict[str, int]:
        """The number of rows for each reason."""
        counts: Counter[str] = Counter()
        for finding in self.findings:
            if finding.action == action:
                counts[finding.title] += len(finding.rows)
        return dict(counts)

    def frame(self) -> pd.DataFrame:
        """A line for each row and finding, with `row, action, column, reason, found`."""
        names = ["row", "action", "column", "reason", "found"]
        parts = [
            pd.DataFrame(dict(zip(names, (f.rows, f.action, f.column, f.reason, f.found or ""), strict=True)))
            for f in self.findings
        ]
        if not parts:
            return pd.DataFrame(columns=names)
        return pd.concat(parts).sort_values("row", kind="stable", ignore_index=True)

    def __str__(self) -> str:
        sources = ", ".join(f"{name} from {quoted(headers)}" for name, headers in self.columns.items())
        lines = [f"{self.source}: {counted(self.rows_read, 'row')} read, {counted(self.patients, 'patient')} kept."]
        lines += [f"Took {sources}.", *self.notes]
        lines += [
            f"{f.action.capitalize()} {counted(len(f.rows), 'row')} ({f.title}): {_listing(f)}" for f in self.findings
        ]
        return "\n".join(lines)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(texts: Sequence[str], most: int = 40) -> str:
    """Users' text for a message: shortened, and with control characters escaped."""
    return listed([repr(text if len(text) <= 100 else text[:100] + "...") for text in texts], most)


def _listing(finding: RowFinding) -> str:
    rows = finding.rows
    if finding.found is not None and len(rows) <= MOST_CELLS_SHOWN:
        return ", ".join(f"row {row} {quoted([cell])}" for row, cell in zip(rows, finding.found, strict=True))
    starts = np.flatnonzero(np.diff(rows, prepend=-1) != 1)
    ends = np.append(starts[1:], len(rows))[:MOST_RUNS_LISTED]
    runs = [
        f"{rows[start]}" if end - start == 1 else f"{rows[start]}-{rows[end - 1]}"
        for start, end in zip(starts, ends, strict=False)
    ]
    rest = f" and {len(rows) - ends[-1]:,} more; --report lists them all" if ends[-1] < len(rows) else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(runs)}{rest}"

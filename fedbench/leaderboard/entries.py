"""An entry is a run filed under `leaderboards/<benchmark>/<name>/`, with a record of how it was verified."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from fedbench.running.run import Run
from fedbench.utils import schema
from fedbench.utils.files import write_text

RECORD = "verification.json"
RECORD_VERSION = 1

Status = Literal["rerun", "approximate", "rescored", "self-reported", "published"]


@dataclass(frozen=True)
class Verification:
    """What a passed verification covered."""

    status: Status
    repeats_checked: int = 0
    leak_checks: bool = False
    """Whether the method was also rerun on data that it cannot have seen."""
    curve: tuple[tuple[int, float | None], ...] = field(default=(), compare=False, repr=False)
    """After each round: the bytes so far, and the ranking metric in the first repeats."""

    def record(self, folder: Path, hashes: Mapping[str, str | None]) -> None:
        """Write it with the hashes of what was verified, so that it does not vouch for files that replace those."""
        content = {"format_version": RECORD_VERSION, **vars(self), "hashes": hashes}
        write_text(folder / RECORD, json.dumps(content, allow_nan=False) + "\n")


@dataclass(frozen=True)
class _Record:
    status: Literal["rerun", "approximate", "rescored", "self-reported"]
    hashes: dict[str, str | None]
    repeats_checked: int = 0
    leak_checks: bool = False
    curve: tuple[tuple[int, float | None], ...] = ()


@dataclass(frozen=True)
class Entry:
    name: str
    run: Run
    status: Status = "self-reported"
    leak_checks: bool = False
    curve: tuple[tuple[int, float | None], ...] = ()
    repeats_checked: int = 0

    @property
    def repeats_rerun(self) -> int | None:
        """The number of repeats that were run again, or None for an entry that was not."""
        return min(self.repeats_checked, self.run.scores.repeats) if self.status in ("rerun", "approximate") else None

    @staticmethod
    def read(folder: Path) -> "Entry":
        """Read a run or an entry, without the scores of a user's own estimators, which nothing can verify."""
        run = Run.read(folder)
        run = replace(run, scores=run.scores.only([series for series in run.scores.values if " " not in series.method]))
        if not (folder / RECORD).exists():
            return Entry(folder.name, run)
        record = schema.read(folder / RECORD, _Record, "a record of verification", RECORD_VERSION)
        if record.hashes != run.manifest.hashes:
            return Entry(folder.name, run)
        return Entry(folder.name, run, record.status, record.leak_checks, record.curve, record.repeats_checked)


def entry_folders(board: Path) -> list[Path]:
    return sorted(path for path in board.glob("[!._]*") if path.is_dir())

"""An entry is a run filed under `leaderboards/<benchmark>/<name>/`, with a record of how it was verified."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedbench import schema
from fedbench.files import read_json, write_json
from fedbench.running.run import MANIFEST, Run

RECORD = "verification.json"
RECORD_VERSION = 1

Status = Literal["rerun", "rescored", "self-reported", "published"]


@dataclass(frozen=True)
class Verification:
    """What a passed verification covered."""

    status: Status
    repeats_checked: int = 0

    def record(self, folder: Path) -> None:
        # Tied to the hashes, so that it does not vouch for files that were replaced later.
        hashes = read_json(folder / MANIFEST)["hashes"]
        write_json(folder / RECORD, {"format_version": RECORD_VERSION, **vars(self), "hashes": hashes})


@dataclass(frozen=True)
class _Record:
    status: Literal["rerun", "rescored", "self-reported"]
    hashes: dict[str, str | None]


@dataclass(frozen=True)
class Entry:
    name: str
    run: Run
    status: Status = "self-reported"

    @staticmethod
    def read(folder: Path) -> "Entry":
        run = Run.read(folder)
        if not (folder / RECORD).exists():
            return Entry(folder.name, run)
        record = schema.read(folder / RECORD, _Record, "a record of verification", RECORD_VERSION)
        return Entry(folder.name, run, record.status if record.hashes == run.manifest.hashes else "self-reported")


def entry_folders(board: Path) -> list[Path]:
    return sorted(path for path in board.glob("[!._]*") if path.is_dir())

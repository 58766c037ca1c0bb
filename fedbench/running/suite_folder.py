"""A suite's run as a folder: an ordinary run for each benchmark, and a record of those that are missing."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fedbench.benchmarks import suite
from fedbench.utils import schema
from fedbench.utils.files import write_json

RECORD = "suite.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Record:
    missing: dict[str, str]


def holds_a_suite(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def write_record(folder: Path, missing: Mapping[str, str]) -> None:
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, "missing": dict(missing)})


def runs_in(folder: Path) -> list[Path]:
    """The folders that it should have. One that was lost since is among them, and fails when it is read."""
    missing = schema.read(folder / RECORD, _Record, "the record of a suite's run", FORMAT_VERSION).missing
    return [folder / name for name in suite.BOARDS if name not in missing]

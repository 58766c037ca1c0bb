"""A suite's run as a folder: an ordinary run for each benchmark, and a record of those that are missing."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fedbench.benchmarks import suites
from fedbench.utils import schema
from fedbench.utils.errors import unknown_name
from fedbench.utils.files import write_json

RECORD = "suite.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class _SuiteRecord:
    missing: dict[str, str]
    suite: str = suites.TABLES.name


def holds_a_suite(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def write_record(folder: Path, suite: suites.Suite, missing: Mapping[str, str]) -> None:
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, "suite": suite.name, "missing": dict(missing)})


def runs_in(folder: Path) -> list[Path]:
    """The folders that it should have. One that was lost since is among them, and fails when it is read."""
    record = schema.read(folder / RECORD, _SuiteRecord, "the record of a suite's run", FORMAT_VERSION)
    if record.suite not in suites.SUITES:
        raise unknown_name("suite", record.suite, suites.SUITES)
    return [folder / name for name in suites.SUITES[record.suite].boards if name not in record.missing]

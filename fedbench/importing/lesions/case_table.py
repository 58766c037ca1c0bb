"""The table that says, of each case, its centre, its patient and its weight."""

import csv
import itertools
import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from fedbench.datasets.scans.studies import Studies
from fedbench.reading.cells import text_of
from fedbench.reading.sources import grids_of
from fedbench.utils.errors import FedbenchError

HEADERS = {
    "case": ("case", "caseid", "subject", "subjectid"),
    "study": ("studyid",),
    "patient": ("patient", "patientid"),
    "centre": ("centre", "center", "silo", "site"),
    "weight": ("weight", "caseweight"),
    "data": ("data",),
}
MAX_TITLE_ROWS = 20
NO_NAME = ("", "na", "nan", "none", "null", "unknown")


@dataclass(frozen=True)
class CaseTable:
    """The facts of a table of cases. Each mapping is by case name, and empty if the table lacks that column."""

    centres: dict[str, str] = field(default_factory=dict)
    patients: dict[str, str] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    synthetic: bool = False

    @classmethod
    def of(cls, dataset: Studies) -> "CaseTable":
        centres = {study.case: study.silo for study in dataset.studies}
        return cls(centres, {study.case: study.patient for study in dataset.studies}, {}, dataset.card.synthetic)


def read_case_table(path: Path) -> CaseTable:
    """A table with `case`, and any of `centre`, `patient` and `weight`. PI-CAI's marksheet is one."""
    rows: dict[str, dict[str, str]] = {}
    for line, row in _rows(path):
        if empty := [column for column, text in row.items() if not text and column != "data"]:
            raise FedbenchError(f"{path}, row {line}: the {empty[0]} is empty.")
        case = row.get("case") or f"{row['patient']}_{row['study']}"
        if rows.setdefault(case, row) != row:
            raise FedbenchError(f"{path}, row {line}: {case} is there twice, with different values.")
    if not rows:
        raise FedbenchError(f"{path} has headers but no cases.")

    def column(name: str) -> dict[str, str]:
        return {case: row[name] for case, row in rows.items() if name in row}

    centres = column("centre")
    spellings: dict[str, str] = {}
    for centre in centres.values():
        if (first := spellings.setdefault(_letters(centre), centre)) != centre:
            raise FedbenchError(f"{path} has the centres {first!r} and {centre!r}. Spell each centre one way.")
    patients = column("patient")
    for patient, cases in Counter(patients.values()).items():
        if cases > 1 and _letters(patient) in NO_NAME:
            raise FedbenchError(
                f"{path}: {cases} cases have the patient {patient!r}, and would count as one person. "
                "Where the patient is not known, write the case's name."
            )
    weights = {case: _weight(path, case, text) for case, text in column("weight").items()}
    return CaseTable(centres, patients, weights, "synthetic" in column("data").values())


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold())


def _rows(path: Path) -> list[tuple[int, dict[str, str]]]:
    for grid in grids_of(path, None, None):
        lines = enumerate(([text_of(cell).strip() for cell in row] for row in grid.rows()), 1)
        try:
            for _, header in itertools.islice(lines, MAX_TITLE_ROWS):
                if places := _columns(path, header):
                    body = [(line, cells) for line, cells in lines if any(cells) and cells != header]
                    return [(line, _row(path, line, cells, places, len(header))) for line, cells in body]
        except csv.Error:
            # Quotes do not parse under the wrong separator.
            continue
        except FedbenchError as error:
            # The shared reader's remedy is an option that this command does not have.
            if isinstance(error.__cause__, UnicodeError):
                raise FedbenchError(f"{path} is not UTF-8 text. Save it as CSV UTF-8, or as a workbook.") from error
            raise
    raise FedbenchError(
        f"{path} cannot be read as a table with a `case` column, and one of `centre`, `patient` and `weight`."
    )


def _columns(path: Path, header: list[str]) -> dict[str, int]:
    """Return the position of each known column, or nothing if this row is not the header."""
    words = [_letters(cell) for cell in header]
    found = {name: [i for i, word in enumerate(words) if word in known] for name, known in HEADERS.items()}
    present = {name for name, places in found.items() if places}
    if not ({"patient", "study"} <= present or ("case" in present and present & {"centre", "patient", "weight"})):
        return {}
    if repeated := [name for name, places in found.items() if len(places) > 1]:
        raise FedbenchError(f"{path} has more than one column for the {repeated[0]}. Keep one.")
    return {name: places[0] for name, places in found.items() if places}


def _row(path: Path, line: int, cells: list[str], places: dict[str, int], width: int) -> dict[str, str]:
    if any(cells[width:]):
        raise FedbenchError(f"{path}, row {line}: there are more cells than headers.")
    row = {name: cells[place] if place < len(cells) else "" for name, place in places.items()}
    for name in row.keys() & {"patient", "study"}:
        # pandas writes 10000.0 for the whole numbers of a column that once had a gap. 10.000 may be ten thousand.
        row[name] = re.sub(r"^(\d+)\.00?$", r"\1", row[name])
    if "centre" in row:
        row["centre"] = unicodedata.normalize("NFC", row["centre"])
    return row


def _weight(path: Path, case: str, text: str) -> float:
    try:
        # 1,234 could be either of two numbers.
        weight = float(text if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) else text.replace(",", "."))
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise FedbenchError(f"{path}: the weight of {case} is {text!r}. Write a number from 0 up, such as 1.5.")
    return weight

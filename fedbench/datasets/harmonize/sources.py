"""Files as rows of cells: delimited text, workbooks, Parquet and SPSS, each within the limits on size."""

import csv
import gzip
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import IO, Any

from fedbench.datasets.harmonize.cells import Cell, Labelled, text_of
from fedbench.errors import FedbenchError, require, unknown_name

MAX_BYTES = 2**30
"""Of a file, and of what it unpacks to."""
MAX_ROWS = 5_000_000
MAX_CELLS = 50_000_000
SEPARATORS = ",;\t|"
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TEXTS = (".csv", ".tsv", ".txt", ".gz")
SUFFIXES = (*TEXTS, *WORKBOOKS, ".parquet", ".sav", ".zsav")
"""The endings of table files. A file with any other ending is read as delimited text."""

_LAST_FILLED_CELL = re.compile(rb'.* r="([A-Z]{1,3})(\d{1,9})"[^>/]{0,200}>', re.DOTALL)
_FILLED_CELL_BEYOND_Z = re.compile(rb' r="([A-Z]{2,3})\d+"[^>/]{0,200}>')

Row = Sequence[Cell]


@dataclass(frozen=True)
class Grid:
    """One way to see a file as rows: one of its sheets, or its text under one separator."""

    rows: Callable[[], Iterator[Row]]
    sheet: str | None = None
    separator: str | None = None
    named: bool = False
    """Whether the format itself names the columns. The names then come first, as row 0."""


def grids_of(
    path: Path, sheet: str | None = None, encoding: str | None = None, separators: str = SEPARATORS
) -> list[Grid]:
    if not path.is_file():
        raise FedbenchError(f"{path} is {'not a file' if path.exists() else 'not there'}. Give the path of a table.")
    if path.stat().st_size == 0:
        raise FedbenchError(f"{path} is empty. Export it again.")
    _check_bytes(path, path.stat().st_size, "is")
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        return _sheets(path, sheet)
    if sheet is not None:
        raise FedbenchError(f"{path} is not a workbook, so it has no sheet {sheet!r}.")
    if suffix == ".parquet":
        return [Grid(partial(_parquet_rows, path), named=True)]
    if suffix in (".sav", ".zsav"):
        return [Grid(partial(_spss_rows, path), named=True)]
    if suffix == ".gz":
        _check_gzip(path)
    return [Grid(partial(_text_rows, path, encoding, separator), separator=separator) for separator in separators]


def check_shape(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or rows * columns > MAX_CELLS:
        raise FedbenchError(
            f"{path} reaches {rows:,} rows of {columns:,} columns, and the limit is {MAX_ROWS:,} rows and "
            f"{MAX_CELLS:,} cells. Delete the rows and columns that are not needed, or split the file."
        )


def _check_bytes(path: Path, size: int, verb: str = "unpacks to") -> None:
    if size > MAX_BYTES:
        raise FedbenchError(
            f"{path} {verb} more than the limit of {MAX_BYTES / 2**20:,.0f} MiB. "
            "Leave out the columns that are not needed, or split the file."
        )


def _damaged(path: Path, kind: str, error: BaseException) -> FedbenchError:
    return FedbenchError(f"{path} cannot be read as {kind}: {error}. Check its ending, or save or copy it again.")


def _check_gzip(path: Path) -> None:
    # The size that gzip records wraps at 4 GiB and is absent from a truncated file, so the bytes are counted.
    try:
        with gzip.open(path) as file:
            while file.read(2**22):
                _check_bytes(path, file.tell())
    except EOFError as error:
        raise FedbenchError(f"{path} is truncated: its gzip data ends early. Export or copy it again.") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise _damaged(path, "gzip", error) from error


def _text_rows(path: Path, encoding: str | None, separator: str) -> Iterator[Row]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding or "utf-8-sig", newline="") as file:
            yield from csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
    except UnicodeError as error:
        raise FedbenchError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as CSV UTF-8, or name its encoding (such as cp1252, "
            "big5 or utf-16) with --encoding, or with `encoding` in the mapping file."
        ) from error
    except LookupError as error:
        raise FedbenchError(f"Unknown encoding {encoding!r}. Try utf-8, cp1252, big5 or utf-16.") from error


def _as_cell(value: Any) -> Cell:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float | Decimal):
        return "" if math.isnan(value) else float(value)
    if isinstance(value, list):
        return "; ".join(text_of(_as_cell(item)) for item in value)
    return "" if value is None else str(value)


def _sheets(path: Path, wanted: str | None) -> list[Grid]:
    import python_calamine as calamine

    try:
        if zipfile.is_zipfile(path):
            _check_archive(path)
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
            if wanted is not None and wanted not in names:
                raise unknown_name("sheet", wanted, names)
            sheets = [book.get_sheet_by_name(name) for name in names if wanted in (None, name)]
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise _damaged(path, "a workbook without a password", error) from error
    return [Grid(partial(_sheet_rows, sheet), sheet=sheet.name) for sheet in sheets if sheet.height]


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        _check_bytes(path, sum(member.file_size for member in archive.infolist()))
        # Reading each part to its end checks the checksum, and with it the size that the archive claims.
        for name in archive.namelist():
            with archive.open(name) as part:
                _check_extent(path, part)


def _check_extent(path: Path, sheet: IO[bytes]) -> None:
    """A sheet is loaded as a full rectangle, so one stray cell far away would fill the memory."""
    rows, columns, text = 0, 1, b""
    while more := sheet.read(2**22):
        text = text[-256:] + more
        if last := _LAST_FILLED_CELL.match(text):
            rows = max(rows, int(last[2]))
            for letters in {last[1], *_FILLED_CELL_BEYOND_Z.findall(text)}:
                columns = max(columns, sum((letter - 64) * 26**place for place, letter in enumerate(letters[::-1])))
            check_shape(path, rows, columns)


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    """A cell merged down over several rows, such as a patient's age beside his lesions, stands in each of them."""
    left = sheet.start[1]
    merged_down: dict[int, list[int]] = {}
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        if left <= column <= sheet.end[1]:
            for position in range(top + 1, min(bottom, sheet.end[0]) + 1):
                merged_down.setdefault(position, []).append(column - left)
    above: list[Cell] = []
    for position, values in enumerate(sheet.iter_rows()):
        row = [_as_cell(value) for value in values]
        for column in merged_down.get(position, ()):
            row[column] = above[column]
        yield (above := row)


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            facts = file.metadata
            check_shape(path, facts.num_rows, facts.num_columns)
            _check_bytes(path, sum(facts.row_group(group).total_byte_size for group in range(facts.num_row_groups)))
            yield file.schema_arrow.names
            for batch in file.iter_batches(4096):
                # Through text, so that a single-precision 5.6 does not become 5.599999904632568.
                columns = [
                    column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column
                    for column in batch.columns
                ]
                yield from zip(*(map(_as_cell, column.to_pylist()) for column in columns), strict=True)
    except (pa.ArrowException, OSError) as error:
        raise _damaged(path, "Parquet", error) from error


def _spss_rows(path: Path) -> Iterator[Row]:
    pyreadstat = require("pyreadstat", "spss")
    try:
        _, facts = pyreadstat.read_sav(path, metadataonly=True)
        check_shape(path, facts.number_rows or 0, facts.number_columns)
        yield facts.column_names
        frame, _ = pyreadstat.read_sav(path, row_limit=MAX_ROWS + 1)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise _damaged(path, "SPSS", error) from error
    labels = [facts.variable_value_labels.get(name, {}) for name in facts.column_names]
    for values in frame.itertuples(index=False, name=None):
        yield [
            Labelled(value, known[value]) if value in known else _as_cell(value)
            for value, known in zip(values, labels, strict=True)
        ]

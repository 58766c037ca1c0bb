"""Files as rows of cells: delimited text, workbooks, Parquet, SPSS, Stata, SAS and R, within the limits on size."""

import csv
import gzip
import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pandas as pd

from fedbench.reading.cells import Cell, Labelled, text_of
from fedbench.reading.remedies import Unsettled
from fedbench.utils.errors import FedbenchError, require, unknown_name

MAX_BYTES = 2**30
"""The limit on the size of a file, and of what it unpacks to."""
MAX_ROWS = 5_000_000
MAX_CELLS = 50_000_000
SEPARATORS = ",;\t|"
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TEXTS = (".csv", ".tsv", ".txt", ".gz")
_READSTAT = {
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".dta": ("Stata", "read_dta"),
    ".xpt": ("SAS transport", "read_xport"),
}
SUFFIXES = (*TEXTS, *WORKBOOKS, ".parquet", *_READSTAT, ".rds")
"""The endings of table files. A file with any other ending is read as delimited text."""

_LAST_FILLED_CELL = re.compile(rb'.* r="([A-Z]{1,3})(\d{1,9})"[^>/]{0,200}>', re.DOTALL)
_FILLED_CELL_BEYOND_Z = re.compile(rb' r="([A-Z]{2,3})\d+"[^>/]{0,200}>')

Row = Sequence[Cell]


@dataclass(frozen=True)
class CellGrid:
    """One way to see a file as rows: one of its sheets, or its text under one separator."""

    rows: Callable[[], Iterator[Row]]
    sheet: str | None = None
    separator: str | None = None
    named: bool = False
    """Whether the format itself names the columns. The names then come first, as row 0."""


def grids_of(
    path: Path, sheet: str | None = None, encoding: str | None = None, separators: str = SEPARATORS
) -> list[CellGrid]:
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
        return [CellGrid(partial(_parquet_rows, path), named=True)]
    if suffix in _READSTAT:
        return [CellGrid(partial(_readstat_rows, path, encoding), named=True)]
    if suffix == ".rds":
        return [CellGrid(partial(_frame_rows, _read_rds(path, encoding), {}), named=True)]
    if suffix == ".gz":
        _check_gzip(path)
    return [CellGrid(partial(_text_rows, path, encoding, separator), separator=separator) for separator in separators]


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
            reader, line, width = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True), 0, 0
            for row in reader:
                if reader.line_num > line + 1 and _holds_rows(row, separator, width or len(row)):
                    raise csv.Error(f"the quotes on lines {line + 1} and {reader.line_num} make those rows one cell")
                line, width = reader.line_num, len(row)
                yield row
    except UnicodeError as error:
        raise _other_encoding(path, encoding) from error
    except LookupError as error:
        raise FedbenchError(f"Unknown encoding {encoding!r}. Try utf-8, cp1252, big5 or utf-16.") from error


def _holds_rows(row: list[str], separator: str, width: int) -> bool:
    """Whether most lines of a row with line breaks have a whole row's separators, as those of a remark do not."""
    whole = [line.count(separator) >= width - 1 for line in separator.join(row).splitlines() if line.strip()]
    return width > 1 and sum(whole) > max(1, len(whole) / 2)


def _other_encoding(path: Path, encoding: str | None) -> Unsettled:
    return Unsettled(
        f"{path} is not {encoding or 'UTF-8'} text. Save it as CSV UTF-8.",
        "Or name its encoding, such as cp1252, big5 or utf-16: for the first",
        "encoding",
        "cp1252",
    )


def _as_cell(value: Any) -> Cell:
    if isinstance(value, str | Labelled):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float | Decimal):
        return "" if math.isnan(value) else float(value)
    if isinstance(value, list):
        return "; ".join(text_of(_as_cell(item)) for item in value)
    return "" if value is None else str(value)


def _sheets(path: Path, wanted: str | None) -> list[CellGrid]:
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
    return [CellGrid(partial(_sheet_rows, sheet), sheet=sheet.name) for sheet in sheets if sheet.height]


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


def _readstat_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    pyreadstat = require("pyreadstat", "spss")
    kind, reader = _READSTAT[path.suffix.lower()]
    read = partial(getattr(pyreadstat, reader), path, encoding=encoding)
    try:
        _, facts = read(metadataonly=True)
        check_shape(path, facts.number_rows or 0, facts.number_columns)
        yield facts.column_names
        frame, _ = read(row_limit=MAX_ROWS + 1)
    except UnicodeError as error:
        raise _other_encoding(path, encoding) from error
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise _damaged(path, kind, error) from error
    for name, stored_as in facts.readstat_variable_types.items():
        if stored_as == "float" and frame[name].dtype.kind == "f":
            # Stata's default is single precision. Through text, 5.6 does not become 5.599999904632568.
            frame[name] = frame[name].to_numpy("float32").astype(str).astype(float)
    yield from islice(_frame_rows(frame, facts.variable_value_labels), 1, None)


def _read_rds(path: Path, encoding: str | None) -> pd.DataFrame:
    import rdata

    classes = {
        **rdata.conversion.DEFAULT_CLASS_MAP,
        "Date": lambda days, _: pd.to_datetime(pd.Series(days), unit="D").array,
        "POSIXct": lambda seconds, _: pd.to_datetime(pd.Series(seconds), unit="s").array,
        "haven_labelled": _with_labels,
    }
    try:
        with warnings.catch_warnings():
            # It warns of each R class that only refines a data frame, as a tibble does.
            warnings.filterwarnings("ignore", "Missing constructor|Unknown encoding|Wrong extension")
            frame = rdata.read_rds(path, constructor_dict=classes, default_encoding=encoding or "utf-8")
    except Exception as error:  # The parser has no error of its own, and fails as the bytes happen to make it.
        raise _damaged(path, "R data", error) from error
    if not isinstance(frame, pd.DataFrame):
        raise FedbenchError(f"{path} holds no data frame. In R, save one with saveRDS(as.data.frame(x), file).")
    check_shape(path, *frame.shape)
    return frame


def _with_labels(codes: Any, attributes: Mapping[str, Any]) -> Any:
    """A column that R's haven package took from SPSS or Stata, with its value labels."""
    if (named := attributes.get("labels")) is None:
        return codes
    labels = {code: str(label) for label, code in named.to_series().items()}
    return pd.Series([Labelled(code, labels[code]) if code in labels else code for code in codes.tolist()]).array


def _frame_rows(frame: pd.DataFrame, labels: Mapping[str, Mapping[Any, str]]) -> Iterator[Row]:
    yield list(map(str, frame.columns))
    by_column = [labels.get(name, {}) for name in frame.columns]
    for values in frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None):
        yield [
            Labelled(value, known[value]) if known and value in known else _as_cell(value)
            for value, known in zip(values, by_column, strict=True)
        ]

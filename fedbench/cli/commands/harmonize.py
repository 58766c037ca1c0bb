"""Turn a hospital's table into a dataset's columns.

Prints CSV with a row for each patient. What was changed or dropped goes to standard error.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import write_text
from fedbench.utils.progress import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="CSV, TSV, Excel, Parquet, SPSS, Stata, SAS transport or RDS"
    )
    parser.add_argument("--schema", default="prostate", help="the columns to produce (default: prostate)")
    add_reading_options(parser)
    parser.add_argument("--report", type=Path, metavar="CSV", help="a new file to list each row changed or dropped in")


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    """The options of every command that harmonizes a file."""
    parser.add_argument("--mapping", type=Path, metavar="TOML", help="a file that names unknown headers and words")
    parser.add_argument("--fill-median", action="store_true", help="fill missing volumes instead of dropping the rows")
    parser.add_argument("--sheet", help="the workbook's sheet (default: the one that has the columns)")
    parser.add_argument("--encoding", help="a text file's encoding (default: UTF-8)")
    parser.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark, '.' or ','")


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("mapping", "fill_median", "sheet", "encoding", "decimal")}


def main(arguments: argparse.Namespace) -> None:
    import pyarrow as pa
    from pyarrow import csv

    from fedbench.importing.biopsies import harmonize
    from fedbench.report.tables import render

    if arguments.report and arguments.report.exists():
        raise FedbenchError(f"{arguments.report} already exists. Name a new file for the report.")
    frame, report = harmonize(arguments.file, arguments.schema, **reading_options(arguments))
    log.info("%s", report)
    if arguments.report:
        write_text(arguments.report, render(report.frame(), "csv"))
    # Arrow writes each float in the fewest digits that read back exactly, and 64.0 as 64.
    rows = pa.BufferOutputStream()
    csv.write_csv(pa.Table.from_pandas(frame, preserve_index=False), rows, csv.WriteOptions(include_header=False))
    print(*frame.columns, sep=",")
    sys.stdout.write(rows.getvalue().to_pybytes().decode())

"""Set runs side by side, each paired with the first, as for an ablation."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the folder of a run or of an entry")
    parser.add_argument("--metric", metavar="NAME", help="default: the one that ranks the benchmark")
    formats = ["table", "markdown", "csv", "json", "latex"]
    parser.add_argument("--format", choices=formats, default="table", help="what is printed (default: table)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write every format there, with vector plots")
    parser.add_argument("--overwrite", action="store_true", help="replace that folder, if fedbench wrote it")


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.compare import compared
    from fedbench.report.comparison import comparison_text

    comparison = compared(arguments.runs, arguments.out, arguments.metric, arguments.overwrite)
    print(comparison_text(comparison, arguments.format), end="")

"""Write a benchmark's data as Parquet, with its splits and a dataset card.

Hugging Face loads a silo with datasets.load_dataset(DIR, CONFIGURATION), and all silos with load_dataset(DIR).
"""

import argparse
from pathlib import Path

from fedbench.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", help="a name from `fedbench list`")
    options.add_output(parser, "runs/export-BENCHMARK")
    text = "how many repeats' splits to list (default: the protocol's)"
    parser.add_argument("--repeats", type=int, metavar="N", help=text)


def main(arguments: argparse.Namespace) -> None:
    import pandas as pd

    from fedbench import benchmarks
    from fedbench.adapters.frames import data_kind
    from fedbench.api.export import export
    from fedbench.report.tables import render

    benchmark = benchmarks.get(arguments.benchmark)
    out = arguments.out or Path("runs", f"export-{Path(benchmark.name).name}")
    names = export(benchmark, out, repeats=arguments.repeats, overwrite=arguments.overwrite)
    print(render(pd.DataFrame(names.items(), columns=["silo", "configuration"])))
    print(f"Wrote {data_kind(benchmark)} data to {out}. Its terms are in {out / 'README.md'}.")

"""Run the server of a Flower deployment, or carry on where it stopped."""

import argparse
from pathlib import Path

from fedbench.cli import options, runtime_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the `server` folder that `fedbench deploy` wrote")
    runtime_options.add_durability(parser)
    options.add_output(parser, "runs, or model, in the server's folder")


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.serve import output_of, serve

    out = arguments.out or output_of(arguments.folder)
    results = serve(
        arguments.folder, out, quorum=arguments.quorum, patience=arguments.patience, overwrite=arguments.overwrite
    )
    if not results:
        print(f"Model: {out}\nReport: {out / 'report.html'}")
    for name, result in results.items():
        print(f"{result}\nReport: {out / name / 'report.html'}")

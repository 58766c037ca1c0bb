"""Run a method in process, on Flower and on NVFlare, and compare the results and the time per round.

Exits with 1 if a runtime's scores differ from those in process.
"""

import argparse
from pathlib import Path

from fedbench.cli import options, runtime_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", help="a name from `fedbench list`")
    runtime_options.add_methods(parser)
    runtimes = ("flower", "nvflare")
    parser.add_argument("--runtimes", nargs="+", choices=runtimes, default=runtimes, help="default: both")
    options.add_settings(parser)
    parser.add_argument("--repeats", type=int, default=1, metavar="N", help="how many repeats (default: 1)")
    options.add_output(parser, "runs/runtimes-BENCHMARK")


def main(arguments: argparse.Namespace) -> int:
    from fedbench.api.compare_runtimes import compare_runtimes

    out = arguments.out or Path("runs", f"runtimes-{Path(arguments.benchmark).name}")
    comparison = compare_runtimes(
        arguments.benchmark,
        arguments.method,
        out,
        runtimes=arguments.runtimes,
        settings=options.settings_of(arguments),
        repeats=arguments.repeats,
        overwrite=arguments.overwrite,
    )
    print(f"{comparison}\nReport: {out / 'report.html'}")
    return int(not comparison.agree)

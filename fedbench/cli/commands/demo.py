"""Compare methods on real hospitals' data, show which method to use, and fit a model.

If the real data cannot be had, it says so and uses prostate-synthetic.
"""

import argparse
import itertools
from pathlib import Path

from fedbench.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, metavar="N", help="how many repeats (default: 200)")
    options.add_jobs(parser)
    options.add_output(parser, "fedbench-demo, or the first of fedbench-demo-2, -3, ... that is free")


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.demo import demo

    folders = (Path("fedbench-demo" if number == 1 else f"fedbench-demo-{number}") for number in itertools.count(1))
    out = arguments.out or next(folder for folder in folders if arguments.overwrite or not folder.exists())
    print(demo(out, repeats=arguments.repeats, jobs=arguments.jobs, overwrite=arguments.overwrite), end="")

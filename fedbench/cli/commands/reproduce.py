"""Rerun a published experiment, and set its figures beside ours.

Exits with 1 if a full-length run misses the stated tolerance.
"""

import argparse
from pathlib import Path

from fedbench.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", help="prostate, heart, malaria, tcga-brca, spc or picai, or a synthetic stand-in")
    parser.add_argument("--figure", type=int, help="for prostate: 4 (the default) or 5")
    options.add_repeats(parser)
    options.add_ray(parser)
    options.add_output(parser, "runs/reproduce-BENCHMARK")


def main(arguments: argparse.Namespace) -> int:
    from fedbench.api.reproduce import reproduce

    figure = f"-figure-{arguments.figure}" if arguments.figure else ""
    result = reproduce(
        arguments.benchmark,
        arguments.out or Path("runs", f"reproduce-{arguments.benchmark}{figure}"),
        figure=arguments.figure,
        repeats=arguments.repeats,
        seed=arguments.seed,
        jobs=arguments.jobs,
        ray_address=arguments.ray,
        overwrite=arguments.overwrite,
    )
    print(f"{result}\nReport: {result.page}")
    return int(result.matches is False)

"""Say whether the hospital in FILE should train alone, join or free-ride.

Everything is computed on this machine. For research only: this is not a medical device.
"""

import argparse
from pathlib import Path

from fedbench.cli import options
from fedbench.cli.commands.harmonize import add_reading_options, reading_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the hospital's table, with the cohorts' columns")
    options.add_output(parser, "runs/advice")
    text = "the other hospitals: any table benchmark (default: prostate)"
    parser.add_argument("--cohorts", default="prostate", metavar="NAME", help=text)
    parser.add_argument("--hospital", metavar="NAME", help="the hospital's name, for the page")
    parser.add_argument("--synthetic", action="store_true", help="FILE is generated data, so label the output so")
    parser.add_argument("--seed", type=int, metavar="N", help="the seed of the splits (default: the benchmark's)")
    add_reading_options(parser)


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.advise import advise

    advice = advise(
        arguments.file,
        arguments.out or Path("runs", "advice"),
        cohorts=arguments.cohorts,
        synthetic=arguments.synthetic,
        hospital=arguments.hospital,
        seed=arguments.seed,
        overwrite=arguments.overwrite,
        **reading_options(arguments),
    )
    print(f"{advice}\nReport: {advice.page}")

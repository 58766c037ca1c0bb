"""Check a run or an entry: its hashes, completeness, protocol and budget, then its scores by rerunning it.

This executes the submitted method, with no sandbox. Exits with 1 if the run is rejected.
"""

import argparse
import sys
from pathlib import Path

from fedbench.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR")
    text = "rerun N repeats picked at random; 0 executes nothing (default: all, where that is quick)"
    parser.add_argument("--repeats", type=int, metavar="N", help=text)
    options.add_jobs(parser)


def main(arguments: argparse.Namespace) -> int:
    from fedbench.api.submit import verify
    from fedbench.leaderboard.protocol import Rejected

    try:
        result = verify(arguments.folder, repeats=arguments.repeats, jobs=arguments.jobs)
    except Rejected as error:
        print(f"Rejected. {error}", file=sys.stderr)
        return 1
    scores = f"The scores of {result.repeats_checked} repeats were computed again, and agree."
    print(f"Status: {result.status}. Hashes, protocol and budget hold.")
    print(scores if result.repeats_checked else "No score was checked.")
    return 0

"""Check that a method is deterministic, keeps its state in its silos, and works across processes.

Exits with 1 if it is not so.
"""

import argparse
import sys

from fedbench.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("method", metavar="NAME_OR_FILE.py", help="such as the file that `new-method` wrote")
    options.add_settings(parser)


def main(arguments: argparse.Namespace) -> int:
    from fedbench.leaderboard.checks import CheckFailed, check

    try:
        passed = check(arguments.method, settings=options.settings_of(arguments))
    except CheckFailed as error:
        print(f"Failed. {error}", file=sys.stderr)
        return 1
    print("Passed, on synthetic patients:", *(f"  - {line}" for line in passed), sep="\n")
    return 0

"""Check a run, an entry or whole boards: hashes, completeness, protocol and budget, then the scores by rerunning.

Submitted code runs in a process of its own, which can reach your files. Exits with 1 if anything is rejected.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from fedbench.cli import options
from fedbench.utils.errors import DataUnavailable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="a run, an entry, a board, or the folder of all boards"
    )
    text = "rerun N repeats picked at random; 0 executes nothing (default: as many as fit into two minutes)"
    parser.add_argument("--repeats", type=int, metavar="N", help=text)
    options.add_jobs(parser)


def main(arguments: argparse.Namespace) -> int:
    from fedbench.api.verify_boards import is_run

    return _one_run(arguments) if is_run(arguments.folder) else _every_entry(arguments)


def _one_run(arguments: argparse.Namespace) -> int:
    from fedbench.api.submit import verify
    from fedbench.leaderboard.protocol import Rejected

    try:
        result = verify(arguments.folder, repeats=arguments.repeats, jobs=arguments.jobs)
    except Rejected as error:
        print(f"Rejected. {error}", file=sys.stderr)
        return 1
    count, closely = result.repeats_checked, " only loosely" if result.status == "approximate" else ""
    scores = f"The scores of {count} {'repeat' if count == 1 else 'repeats'} were computed again, and agree{closely}."
    print(f"Status: {result.status}. Hashes, protocol and budget hold.")
    print(scores if result.repeats_checked else "No score was checked.")
    if result.leak_checks:
        print("On data that it cannot have seen, it behaves as an honest learner.")
    return 0


def _every_entry(arguments: argparse.Namespace) -> int:
    from fedbench.api.verify_boards import verify_entries

    counts: Counter[str] = Counter()
    for verdict in verify_entries(arguments.folder, repeats=arguments.repeats, jobs=arguments.jobs):
        counts[verdict.outcome] += 1
        print(f"{verdict.outcome:<12} {verdict.entry}: {' '.join(verdict.reason.split())}", flush=True)
    print(f"{counts['passed']} passed, {counts['rejected']} rejected, {counts['not checked']} not checked.")
    if counts["not checked"] == counts.total():
        raise DataUnavailable("No entry could be checked. Get the data as the lines above say, and run this again.")
    return 1 if counts["rejected"] else 0

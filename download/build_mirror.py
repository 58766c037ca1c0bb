"""Build a mirror for a machine with no network: python download/build_mirror.py FOLDER [DATASET ...]

Copy the folder to that machine, and point FEDBENCH_MIRROR at it. Running this again mends a mirror or adds to it.
"""

import argparse
import logging
import sys
from pathlib import Path

from fedbench import datasets
from fedbench.datasets.fetch import fetch
from fedbench.utils.errors import FedbenchError


def build_mirror(folder: Path, names: list[str], *, large: bool = False) -> list[str]:
    """Fetch the datasets' files into `folder`, and return a message for each that could not be had."""
    remotes = {remote: name for name in names for remote in datasets.remotes(name)}
    for name in dict.fromkeys(remotes.values()):
        print(f"Terms of {name}: {datasets.card(name).terms}", file=sys.stderr)
    failures = []
    for remote in remotes:
        if remote.large and not large:
            print(f"Left out, without --large: {remote.dataset}/{remote.name}", file=sys.stderr)
            continue
        try:
            print(fetch(remote, folder))
        except FedbenchError as error:
            failures.append(str(error))
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", metavar="DATASET", help="default: all")
    parser.add_argument("--large", action="store_true", help="with PI-CAI's images, five archives of several GB")
    arguments = parser.parse_intermixed_args()
    logging.basicConfig(format="%(message)s")
    try:
        failures = build_mirror(arguments.folder, arguments.names or datasets.names(), large=arguments.large)
    except FedbenchError as error:
        failures = [str(error)]
    except KeyboardInterrupt:
        failures = ["Interrupted. Run the command again to go on."]
    for failure in failures:
        print(failure, file=sys.stderr)
    return 2 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

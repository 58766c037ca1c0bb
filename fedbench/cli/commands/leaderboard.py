"""Show the boards, or write them as web pages."""

import argparse
import sys
from pathlib import Path

from fedbench.benchmarks import suites
from fedbench.cli import options
from fedbench.utils.files import write_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", nargs="?", help="a benchmark, suite or deep-suite (default: every board)")
    parser.add_argument(
        "--format",
        choices=["table", "markdown", "csv", "json", "latex"],
        default="table",
        help="what is printed (default: table)",
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--by-silo", action="store_true", help="show every metric at every silo")
    action.add_argument("--site", type=Path, metavar="DIR", help="write the web pages into this folder")
    action.add_argument("--check", action="store_true", help="exit with 1 if a stored table differs from its entries")
    action.add_argument("--update", action="store_true", help="rewrite the stored tables from the entries")
    parser.add_argument("--overwrite", action="store_true", help="replace the folder of --site, if fedbench wrote it")
    options.add_boards(parser)


def main(arguments: argparse.Namespace) -> int:
    from fedbench.api.leaderboard import read_boards, stale_tables, standings_text, suite_of, write_site

    name, folder = arguments.benchmark, arguments.boards
    if arguments.site:
        print(write_site(read_boards(name, folder), arguments.site, overwrite=arguments.overwrite))
    elif arguments.update or arguments.check:
        boards, stale = read_boards(name, folder), dict[Path, str]()
        for board in boards:
            stale |= stale_tables(board, folder / board.benchmark.name)
        for one in suites.available():
            if one == suites.named(name) or (name is None and (folder / one.name).is_dir()):
                stale |= stale_tables(suite_of(one, boards), folder / one.name)
        for path, text in stale.items():
            if arguments.update:
                write_text(path, text)
            else:
                print(f"{path} differs from its entries. Run `fedbench leaderboard --update`.", file=sys.stderr)
        return int(arguments.check and bool(stale))
    else:
        print(standings_text(name, folder, arguments.format, by_silo=arguments.by_silo), end="")
    return 0

"""Show the boards, or write them as web pages."""

import argparse
import sys
from pathlib import Path

from fedbench.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", nargs="?", help="default: every board")
    parser.add_argument("--format", choices=["table", "markdown", "csv", "json", "latex"], default="table")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--by-silo", action="store_true", help="show every metric at every silo")
    action.add_argument("--site", type=Path, metavar="DIR", help="write the web pages into this folder")
    action.add_argument("--check", action="store_true", help="exit with 1 if a stored table differs from its entries")
    action.add_argument("--update", action="store_true", help="rewrite the stored tables from the entries")
    parser.add_argument("--overwrite", action="store_true", help="replace the folder of --site, if fedbench wrote it")
    options.add_boards(parser)


def main(arguments: argparse.Namespace) -> int:
    from fedbench.api.leaderboard import boards_text, read_boards, stale_tables, write_site, write_tables

    boards = read_boards(arguments.benchmark, arguments.boards)
    if arguments.site:
        print(write_site(boards, arguments.site, overwrite=arguments.overwrite))
    elif arguments.update:
        for board in boards:
            write_tables(board.benchmark, arguments.boards / board.benchmark.name)
    elif arguments.check:
        stale = [path for board in boards for path in stale_tables(board, arguments.boards / board.benchmark.name)]
        for path in stale:
            print(f"{path} differs from its entries. Run `fedbench leaderboard --update`.", file=sys.stderr)
        return int(bool(stale))
    else:
        print(boards_text(boards, arguments.format, by_silo=arguments.by_silo), end="")
    return 0

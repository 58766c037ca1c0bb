"""Options of the commands that run across processes."""

import argparse


def add_methods(parser: argparse.ArgumentParser, required: bool = True) -> None:
    text = "see `fedbench list`; repeat the option for several"
    parser.add_argument("--method", action="append", required=required, metavar="NAME_OR_FILE.py", help=text)


def add_durability(parser: argparse.ArgumentParser) -> None:
    text = "go on without lost silos while N remain (default: all are needed)"
    parser.add_argument("--quorum", type=int, metavar="N", help=text)
    text = "how long to wait for a silo's reply (default: 900 for tables, 21600 for images)"
    parser.add_argument("--patience", type=float, metavar="SECONDS", help=text)

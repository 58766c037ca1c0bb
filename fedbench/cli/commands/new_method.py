"""Write a working method to edit."""

import argparse
import shlex
from pathlib import Path

from fedbench.api.new_method import new_method


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE.py", help="a new file")


def main(arguments: argparse.Namespace) -> None:
    path = shlex.quote(str(new_method(arguments.file)))
    print(f"Wrote {path}. Edit it, then:\n  fedbench check {path}")
    print(f"  fedbench run prostate --method {path} --out runs/mine")

"""Run one hospital's part in a deployment, until the study ends."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="this hospital's folder from `fedbench deploy`")
    text = "the hospital's own table or nnU-Net raw dataset, to bring into that folder first"
    parser.add_argument("--data", type=Path, metavar="FILE", help=text)
    text = "names a table's unknown headers, units and words; for images, a table of each case's patient"
    parser.add_argument("--mapping", type=Path, metavar="FILE", help=text)
    parser.add_argument("--synthetic", action="store_true", help="say that --data is made up (default: it is real)")
    text = "agree to a study without masks, whose server sees this site's own replies"
    parser.add_argument("--unmasked", action="store_true", help=text)
    text = "how long to keep trying a server that refuses this node (default: 120)"
    parser.add_argument("--wait", type=float, metavar="SECONDS", help=text)
    text = "the fewest patients that any cell may hold (default: 3); it is kept in the folder"
    parser.add_argument("--min-count", type=int, metavar="N", help=text)
    text = "the most terms that a model may have for each patient (default: 0.33); it is kept in the folder"
    parser.add_argument("--max-terms", type=float, metavar="SHARE", help=text)


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.site import site

    passed = ("data", "mapping", "synthetic", "unmasked", "wait", "min_count", "max_terms")
    site(arguments.folder, **{name: getattr(arguments, name) for name in passed})

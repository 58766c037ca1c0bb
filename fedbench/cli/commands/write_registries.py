"""Write synthetic patients as a SEER*Stat export and a Taiwan registry file.

With FEDBENCH_SPC set to the folder, `spc` loads them as it would real exports.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--size", type=float, default=1.0, metavar="X", help="multiplies the published numbers of patients"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="the generator's seed (default: 0)")
    parser.add_argument("--overwrite", action="store_true", help="replace a folder that fedbench wrote")


def main(arguments: argparse.Namespace) -> None:
    from fedbench.datasets.spc import exports, synthetic

    exports.write_exports(synthetic.load(arguments.seed, arguments.size), arguments.out, arguments.overwrite)
    print(f"Wrote synthetic exports to {arguments.out}.")

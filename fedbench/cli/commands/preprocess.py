"""Bring MRI studies to one grid: a dataset's, or a folder as the scanner exported it.

Each study is aligned, resampled, cropped or padded, and z-scored. The cache keeps the results, so an interrupted run
goes on where it stopped.
"""

import argparse
from pathlib import Path

from fedbench.cli import options
from fedbench.utils.progress import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", metavar="NAME", help="picai, one of its phantoms, or a folder of new studies")
    add("--masks", help="for picai: expert (the default) or expert+ai")
    add("--fold", dest="folds", type=int, action="append", metavar="N", help="only this fold, 0 to 4; may be repeated")
    add("--available", action="store_true", help="only the studies whose images are here")
    add("--shape", type=int, nargs=3, metavar=("Z", "Y", "X"), help="in voxels (for picai: 20 256 256)")
    add("--spacing", type=float, nargs=3, metavar=("Z", "Y", "X"), help="in mm (for picai: 3 0.5 0.5)")
    add("--skip-faulty", action="store_true", help="name the studies that cannot be used, and go on without them")
    add("--jobs", type=int, default=1, metavar="N", help="studies at once; -1 for every core")
    add("--nnunet-raw", type=Path, metavar="DIR", help="a new folder for nnU-Net's raw layout, a dataset per centre")
    add("--out", type=Path, metavar="DIR", help="for a folder of new studies: where to write them")
    options.add_series(parser)
    add("--overwrite", action="store_true", help="replace an earlier --nnunet-raw or --out folder")


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.preprocess import preprocess
    from fedbench.report.tables import render

    given = {name: value for name, value in vars(arguments).items() if name != "main"}
    given["series"] = options.series_of(arguments)
    prepared = preprocess(**given)
    if isinstance(prepared, list):
        print(*prepared, f"Studies: {arguments.out or arguments.nnunet_raw}", sep="\n")
        return
    heading = "silo (synthetic)" if prepared.studies.card.synthetic else "silo"
    print(render(prepared.studies.summary().drop(columns="with images").reset_index(names=heading)), end="")
    log.info("The preprocessed studies are in %s", prepared.folder)
    if arguments.nnunet_raw:
        log.info("Set nnUNet_raw to %s", arguments.nnunet_raw.resolve())

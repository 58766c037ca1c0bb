"""Fetch, verify and harmonize a dataset.

Files go to the cache, which FEDBENCH_DATA moves. FEDBENCH_MIRROR names a folder or URL to try before the source.
"""

import argparse
from pathlib import Path

from fedbench.utils.progress import log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a dataset, such as prostate, heart or picai")
    add = parser.add_argument_group("picai, whose images are five archives of several GB").add_argument
    add("--fold", type=int, action="append", metavar="N", help="only this fold's images, 0 to 4; may be repeated")
    add("--labels-only", action="store_true", help="the marksheet, folds and masks, and no images")
    add("--from", dest="source", type=Path, metavar="DIR", help="a folder that already has the archives or the scans")
    add("--keep-archives", action="store_true", help="do not delete an archive once it is unpacked")


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.download import download
    from fedbench.datasets.fetch import cache_folder
    from fedbench.report.tables import render

    dataset = download(
        arguments.name,
        folds=arguments.fold,
        labels_only=arguments.labels_only,
        source=arguments.source,
        keep_archives=arguments.keep_archives,
    )
    heading = "silo (synthetic)" if dataset.card.synthetic else "silo"
    print(render(dataset.summary().reset_index(names=heading)), end="")
    log.info("%s is ready. The cache is %s", arguments.name, cache_folder())

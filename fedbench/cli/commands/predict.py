"""Apply a model that `fedbench train` saved to new patients: a table, a dataset, or scans. For research only."""

import argparse
from pathlib import Path

from fedbench.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, help="the folder that train wrote, or one such as runs/mine/models/federated"
    )
    text = "a table; for a network, a .npy file of inputs or a .py file that defines `dataset`; or a folder of scans"
    parser.add_argument("images", type=Path, metavar="patients", help=text)
    parser.add_argument("--site", metavar="NAME", help="take this site's own intercept or model (default: the shared)")
    parser.add_argument("--id", metavar="COLUMN", help="for a table: carry this column into the output")
    text = "for survival: add the column risk_T, the probability of the event by this time. It may be repeated"
    parser.add_argument("--at", type=float, action="append", default=[], metavar="T", help=text)
    parser.add_argument("--mapping", type=Path, metavar="TOML", help="for a table: a file that names unknown headers")
    options.add_series(parser)
    parser.add_argument("--probabilities", action="store_true", help="for images: also keep the probability maps")
    text = "a CSV file, or for scans a folder (default: runs/predictions.csv, or runs/predictions)"
    parser.add_argument("--out", type=Path, metavar="PATH", help=text)
    parser.add_argument("--overwrite", action="store_true", help="replace that file or folder")


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.predict import predict
    from fedbench.final.model_file import is_saved_model
    from fedbench.report.tables import render

    table = is_saved_model(arguments.model)
    out = arguments.out or Path("runs", "predictions.csv" if table else "predictions")
    passed = {name: getattr(arguments, name) for name in ("probabilities", "overwrite", "site", "mapping", "id", "at")}
    found = predict(arguments.model, arguments.images, out, **passed, series=options.series_of(arguments))
    if table:
        print(f"Predictions for {found['prediction'].notna().sum():,} of {len(found):,} rows: {out}")
    else:
        print(f"{render(found)}\nPredictions: {out}")

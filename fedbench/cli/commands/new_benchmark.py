"""Make a benchmark of your own tables or images.

Give a folder with a table or a folder of images for each site, a workbook with a sheet for each, one table with
--site, or one folder of images with --sites.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="what the other commands will call it")
    parser.add_argument("data", type=Path, metavar="FOLDER_OR_FILE", help="the data, which stays where it is")
    parser.add_argument(
        "--label", action="append", default=[], metavar="COLUMN", help="the outcome; repeat it for --outcome labels"
    )
    parser.add_argument(
        "--outcome",
        choices=["binary", "classes", "counts", "labels", "number", "survival", "contours", "lesions"],
        help="what --label holds (default: binary). Images are contours, or lesions",
    )
    parser.add_argument("--time", metavar="COLUMN", help="for survival: the time to the event or to censoring")
    parser.add_argument("--start", metavar="COLUMN", help="for survival: the date or number from which --time counts")
    parser.add_argument("--event", metavar="COLUMN", help="for survival: whether the event happened")
    parser.add_argument("--site", metavar="COLUMN", help="for one table: the column that names each row's site")
    parser.add_argument("--sites", type=Path, metavar="FILE", help="for images: a table of case, site and patient")
    parser.add_argument("--external", metavar="SITE", help="for images: a site that only tests")
    parser.add_argument("--patient", metavar="COLUMN", help="patient IDs, whose rows are never split up; or none")
    parser.add_argument("--split-at", metavar="COLUMN=VALUE", help="train before this date or number, and test from it")
    several = {
        "--positive": ("VALUE", "a value of the label or event that is positive, unless it is 0/1 or yes/no"),
        "--negative": ("VALUE", "a value of the label or event that is negative, where there are several"),
        "--class": ("VALUE", "each class in order, where sites seem to code them differently"),
        "--column": ("COLUMN", "a feature (default: all other columns)"),
        "--ignore": ("COLUMN", "a column that is no feature"),
        "--missing": ("COLUMN=CODE", "a code for unknown, such as age=999; or none, if there is no other"),
        "--keep": ("COLUMN", "a doubtful column that is right as it is"),
        "--reference": ("COLUMN=LEVEL", "the level that the others are compared with (default: the commonest)"),
    }
    for flag, (value, text) in several.items():
        parser.add_argument(flag, action="append", default=[], metavar=value, help=f"{text}; may be repeated")
    parser.add_argument("--model", choices=["linear", "logistic", "mlp"], help="default: linear")
    parser.add_argument("--synthetic", action="store_true", help="label all results as coming from generated data")
    parser.add_argument("--sheet", metavar="NAME", help="the sheet to read in each workbook")
    parser.add_argument("--encoding", metavar="NAME", help="for text that is not UTF-8, such as cp1252")
    parser.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, where it is unclear")


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.new_benchmark import new_benchmark
    from fedbench.importing.catalog import load
    from fedbench.importing.images.definition import defines_images
    from fedbench.importing.tables.definition import read_definition
    from fedbench.report.tables import render

    plurals = {"column": "columns", "class": "classes", "reference": "references"}
    path = new_benchmark(**{plurals.get(key, key): value for key, value in vars(arguments).items() if key != "main"})
    if defines_images(path):
        counts = load(path.stem).summary().drop(columns=["positive", "with images"])
        print(f"{render(counts.reset_index(names='silo'))}\nWrote {path}. Check the rounds and steps there.")
        print(f"Next: fedbench train {path.stem} --out runs/{path.stem}")
        return
    definition = read_definition(path)
    print(f"Wrote {path}, with the {definition.model_title} model on these columns. Check their kinds there.")
    for column in definition.columns:
        print(f"  {column.name}: {column.kind}", *([f"({', '.join(column.levels)})"] if column.levels else []))
    print(f"Next: fedbench run {definition.name} --method fedavg")

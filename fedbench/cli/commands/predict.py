"""Detect lesions in new MRI studies with a model that `fedbench train` saved. For research only."""

import argparse
from pathlib import Path

from fedbench.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a folder with plans.json, such as runs/mine/models/federated")
    parser.add_argument("images", type=Path, help="a folder with CASE_t2w, CASE_adc and CASE_hbv, as .mha or NIfTI")
    parser.add_argument("--probabilities", action="store_true", help="also keep the probability maps")
    options.add_output(parser, "runs/predictions")


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.predict import predict
    from fedbench.report.tables import render

    out = arguments.out or Path("runs", "predictions")
    cases = predict(
        arguments.model, arguments.images, out, probabilities=arguments.probabilities, overwrite=arguments.overwrite
    )
    print(f"{render(cases)}\nDetection maps: {out}")

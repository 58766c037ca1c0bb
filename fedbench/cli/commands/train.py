"""Train a model to keep: a table's final model or a dataset's network, with its report; or scans' folds.

On images, finished folds stay in the cache, where `run` and `reproduce` find them. A killed command goes on where it
stopped.
"""

import argparse
from pathlib import Path

from fedbench.cli import options

REGRESSION_OPTIONS = ("penalty", "incomplete", "formula", "published", "at")


def add_regression_options(parser: argparse.ArgumentParser) -> None:
    options.add_penalty(parser)
    text = 'the terms of a table\'s regression, as in "log(crp) + rcs(age, 4) + treated * sex" (default: every column)'
    parser.add_argument("--formula", metavar="TERMS", help=text)
    text = "validate the model whose `term, estimate` are in this file, and fit only its recalibration"
    parser.add_argument("--published", type=Path, metavar="FILE.csv", help=text)
    parser.add_argument("--at", type=float, metavar="T", help="for survival: the time at which calibration is judged")
    text = "what the default fit of a table does with gaps: impute them several times (the default), drop their rows, "
    parser.add_argument("--incomplete", choices=("impute", "drop", "indicator"), help=text + "or add indicators")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", help="a name from `fedbench list`")
    text = "default: on tables, the exact regression with an intercept for each site; for a network, fedavg"
    parser.add_argument("--method", metavar="NAME_OR_FILE.py", help=text)
    options.add_model(parser)
    options.add_encoder(parser)
    options.add_device(parser)
    add_regression_options(parser)
    options.add_channel(parser)
    text = "the most sites that are left out in turn to validate the model (default: 50 on tables, 4 on images)"
    parser.add_argument("--free-riders", type=int, metavar="N", help=text)
    text = "on tables, the fewest patients behind a term, a site's figure or a step of a survival curve (default: 3)"
    parser.add_argument("--min-count", type=int, metavar="N", help=text)
    text = "federated (the default), local-rumc, local-zgt, centralized, or the groups references and leave-centre-out"
    scans = parser.add_argument_group("for scans")
    scans.add_argument("--arm", default="federated", help=text)
    scans.add_argument("--fold", type=int, action="append", metavar="K", help="only this fold, from 0 to 4")
    scans.add_argument("--network", help="paper, small, planned or monai (default: the benchmark's)")
    scans.add_argument("--schedule", help="restart in each round, or continuous (default: the benchmark's)")
    options.add_settings(parser)
    parser.add_argument("--seed", type=int, metavar="N", help="the seed of the training (default: the protocol's)")
    options.add_jobs(parser)
    options.add_ray(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="save the model there, with its report or its run")
    parser.add_argument("--overwrite", action="store_true", help="replace that folder, if fedbench wrote it")


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.train import train
    from fedbench.report.numbers import significant
    from fedbench.report.tables import render

    table = train(
        arguments.benchmark,
        arguments.method,
        arm=arguments.arm,
        folds=arguments.fold,
        settings=options.settings_of(arguments),
        network=arguments.network,
        schedule=arguments.schedule,
        seed=arguments.seed,
        jobs=arguments.jobs,
        ray_address=arguments.ray,
        out=arguments.out,
        overwrite=arguments.overwrite,
        **{
            name: getattr(arguments, name)
            for name in ("model", "encoder", "device", "channel", "free_riders", "min_count", *REGRESSION_OPTIONS)
        },
    )
    print(render(significant(table) if {"estimate", "site"} & {*table} else table), end="")
    if arguments.out and (arguments.out / "report.html").exists():
        print(f"Report: {arguments.out / 'report.html'}")

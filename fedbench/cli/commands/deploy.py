"""Write the server's folder and each hospital's, for a study across machines."""

import argparse
import shlex
from pathlib import Path

from fedbench.cli import options, runtime_options
from fedbench.cli.commands.train import REGRESSION_OPTIONS, add_regression_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", help="a name from `fedbench list`, or a .py file that calls federation")
    runtime_options.add_methods(parser, required=False)
    parser.add_argument("--runtime", choices=("flower", "nvflare"), default="flower", help="default: flower")
    text = "the hospitals that take part (default: the dataset's)"
    parser.add_argument("--silos", nargs="+", metavar="NAME", help=text)
    text = "put each silo's rows of the dataset into its folder (default: each hospital brings its own)"
    parser.add_argument("--with-rows", action="store_true", help=text)
    text = "where the hospitals reach the Flower server (default: 127.0.0.1:9092)"
    parser.add_argument("--address", metavar="HOST:PORT", help=text)
    parser.add_argument("--insecure", action="store_true", help="no TLS; on loopback only")
    text = "fit one final model on all rows, with its report, instead of comparing methods; it needs no --method"
    parser.add_argument("--train", action="store_true", help=text)
    add_regression_options(parser)
    options.add_model(parser)
    options.add_settings(parser)
    text = "what replies become: masked (the default), or, if each site agrees, plain, int8 or topk:0.1"
    parser.add_argument("--channel", metavar="NAME", help=text)
    parser.add_argument("--curves", action="store_true", help="also score every round")
    text = "without masks, the share of the silos that each round asks (default: 1)"
    parser.add_argument("--participation", type=float, metavar="SHARE", help=text)
    text = "without masks, the most silos that are left out in turn (default: as in `run`)"
    parser.add_argument("--free-riders", type=int, metavar="N", help=text)
    parser.add_argument("--repeats", type=int, metavar="N", help="how many repeats (default: 10; 1 with epsilon)")
    parser.add_argument("--seed", type=int, metavar="N", help="the seed of the splits (default: the protocol's)")
    runtime_options.add_durability(parser)
    options.add_output(parser, "deployment")


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.deploy import deploy
    from fedbench.api.site import options_for

    passed = ("runtime", "silos", "address", "insecure", "repeats", "seed", "quorum", "patience", "overwrite")
    folders = deploy(
        arguments.benchmark,
        arguments.method,
        arguments.out or Path("deployment"),
        settings=options.settings_of(arguments),
        **{name: getattr(arguments, name) for name in passed},
        **{name: getattr(arguments, name) for name in ("model", "train", "with_rows", *REGRESSION_OPTIONS)},
        **options.traffic_of(arguments),
    )
    server = shlex.quote(str(folders.pop("server")))
    flower = arguments.runtime == "flower"
    print(f"At the server:\n  {'fedbench serve' if flower else 'nvflare job submit -j'} {server}")
    print(f"Send each hospital its own folder, privately. There{'' if flower else ', before the job is submitted'}:")
    for folder in folders.values():
        print(f"  fedbench site {shlex.quote(str(folder))}{options_for(folder)}")

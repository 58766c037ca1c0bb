"""Write the app, the keys and each hospital's folder for a study across machines."""

import argparse
import shlex
from pathlib import Path

from fedbench.cli import options, runtime_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark")
    runtime_options.add_methods(parser)
    parser.add_argument("--runtime", choices=("flower", "nvflare"), default="flower")
    text = "silos of the dataset, or names of hospitals that bring their own table (default: all of the dataset's)"
    parser.add_argument("--silos", nargs="+", metavar="NAME", help=text)
    text = "where the hospitals reach the Flower server (default: 127.0.0.1:9092)"
    parser.add_argument("--address", metavar="HOST:PORT", help=text)
    parser.add_argument("--insecure", action="store_true", help="no TLS and no keys; on loopback only")
    text = "fit one final model on all rows, with its report, instead of comparing methods on splits"
    parser.add_argument("--train", action="store_true", help=text)
    options.add_penalty(parser)
    options.add_model(parser)
    options.add_settings(parser)
    options.add_traffic(parser)
    parser.add_argument("--repeats", type=int, metavar="N", help="how many repeats (default: 10; 1 with epsilon)")
    parser.add_argument("--seed", type=int, metavar="N", help="the seed of the splits (default: the protocol's)")
    runtime_options.add_durability(parser)
    options.add_output(parser, "deployment")


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.deploy import deploy

    passed = ("runtime", "silos", "address", "insecure", "repeats", "seed", "quorum", "patience", "overwrite")
    folders = deploy(
        arguments.benchmark,
        arguments.method,
        arguments.out or Path("deployment"),
        settings=options.settings_of(arguments),
        **{name: getattr(arguments, name) for name in passed},
        **{name: getattr(arguments, name) for name in ("model", "train", "penalty")},
        **options.traffic_of(arguments),
    )
    server = shlex.quote(str(folders.pop("server")))
    flower = arguments.runtime == "flower"
    print(f"At the server:\n  {'fedbench serve' if flower else 'nvflare job submit -j'} {server}")
    print(f"Send each hospital its own folder, privately. There{'' if flower else ', before the job is submitted'}:")
    for folder in folders.values():
        has_data = any((folder / name).exists() for name in ("table.parquet", "cases.json", "datasets.txt"))
        print(f"  fedbench site {shlex.quote(str(folder))}{'' if has_data else ' --data FILE'}")

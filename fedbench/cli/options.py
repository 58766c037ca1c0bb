"""Options that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from fedbench.utils.errors import FedbenchError


def add_output(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"the folder to write (default: {default})")
    parser.add_argument("--overwrite", action="store_true", help="replace that folder, if fedbench wrote it")


def add_repeats(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, metavar="N", help="how many repeats (default: the protocol's)")
    parser.add_argument("--seed", type=int, metavar="N", help="the seed of the splits (default: the protocol's)")
    add_jobs(parser)


def add_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="worker processes; -1 for every core")


def add_ray(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ray", metavar="HOST:PORT", help="spread repeats and folds over this running Ray cluster")


def add_settings(parser: argparse.ArgumentParser) -> None:
    text = "fix a setting of the method, or change the budget, as in rounds=2"
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=text)


def add_model(parser: argparse.ArgumentParser) -> None:
    text = (
        "the model of every arm: linear, mlp, trees, head, lora, or a file that defines model(inputs, outputs) in torch"
    )
    parser.add_argument("--model", metavar="NAME_OR_FILE.py", help=text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="cpu|cuda|mps", help="where a torch network runs")


def add_encoder(parser: argparse.ArgumentParser) -> None:
    text = "another pretrained encoder, from the Hugging Face hub (ID or ID@REVISION) or a folder; none for raw inputs"
    parser.add_argument("--encoder", metavar="HUB_ID_OR_FOLDER", help=text)


def add_penalty(parser: argparse.ArgumentParser) -> None:
    text = "a final linear model's ridge penalty (default: none for glore and shared-slopes, else the benchmark's)"
    parser.add_argument("--penalty", type=float, metavar="X", help=text)


def add_channel(parser: argparse.ArgumentParser) -> None:
    text = "what replies become: plain (the default), masked for secure aggregation, int8, or topk:0.1"
    parser.add_argument("--channel", metavar="NAME", help=text)


def add_traffic(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--curves", action="store_true", help="also score every round, into curves.parquet and a plot")
    text = "the share of the silos that each round asks (default: 1)"
    parser.add_argument("--participation", type=float, metavar="SHARE", help=text)
    add_channel(parser)
    text = "the most silos that are left out in turn; 0 for none (default: 20, or 4 on the published studies)"
    parser.add_argument("--free-riders", type=int, metavar="N", help=text)


def traffic_of(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for name in ("curves", "participation", "channel", "free_riders")}
    return {name: value for name, value in given.items() if value is not None}


def add_boards(parser: argparse.ArgumentParser) -> None:
    text = "the folder of the boards (default: leaderboards)"
    parser.add_argument("--boards", type=Path, default=Path("leaderboards"), metavar="DIR", help=text)


def add_series(parser: argparse.ArgumentParser) -> None:
    text = "for DICOM: the series of t2w, adc or hbv, by number or by words of its description: t2w=5, CASE:t2w=5"
    parser.add_argument("--series", action="append", default=[], metavar="[CASE:]CHANNEL=SERIES", help=text)


def series_of(arguments: argparse.Namespace) -> dict[str, str]:
    return _pairs(arguments.series, "--series", "t2w=5")


def settings_of(arguments: argparse.Namespace) -> dict[str, str]:
    return _pairs(arguments.set, "--set", "rounds=2")


def _pairs(texts: list[str], flag: str, example: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals or key in settings:
            raise FedbenchError(f"{flag} takes KEY=VALUE, once for each key, as in {flag} {example}. It got {text!r}.")
        settings[key] = value
    return settings

"""Run a method on a benchmark, beside local and centralized training."""

import argparse
from pathlib import Path

from fedbench.cli import options, runtime_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a name from `fedbench list`, such as suite, or a .py file that calls federation"
    parser.add_argument("benchmark", help=text)
    parser.add_argument("--method", required=True, metavar="NAME_OR_FILE.py", help="see `fedbench list`")
    options.add_model(parser)
    options.add_encoder(parser)
    options.add_device(parser)
    options.add_settings(parser)
    options.add_traffic(parser)
    text = "spoil training by label-noise:0.3, faulty:1, dropout:0.2 or dirichlet:0.5; test rows stay as they are"
    parser.add_argument("--stress", metavar="KIND:AMOUNT", help=text)
    parser.add_argument("--predictions", action="store_true", help="also write predictions.parquet")
    parser.add_argument("--by", metavar="COLUMN", help="also score each level of this column")
    options.add_repeats(parser)
    options.add_output(parser, "runs/BENCHMARK-METHOD")
    parser.add_argument("--no-references", action="store_true", help="skip local and centralized training")
    text = "run in process (the default), or in a framework's simulator, to the same result"
    parser.add_argument("--runtime", choices=("local", "flower", "nvflare"), default="local", help=text)
    runtime_options.add_durability(parser)
    options.add_ray(parser)


def main(arguments: argparse.Namespace) -> None:
    from fedbench.api.run import run

    stress = arguments.stress and arguments.stress.replace(":", "-")
    named = (arguments.benchmark, arguments.method, arguments.model, arguments.encoder, stress)
    out = arguments.out or Path("runs", "-".join(Path(part).name.removesuffix(".py") for part in named if part))
    result = run(
        arguments.benchmark,
        arguments.method,
        out=out,
        settings=options.settings_of(arguments),
        repeats=arguments.repeats,
        seed=arguments.seed,
        jobs=arguments.jobs,
        runtime=arguments.runtime,
        ray_address=arguments.ray,
        quorum=arguments.quorum,
        patience=arguments.patience,
        references=not arguments.no_references,
        overwrite=arguments.overwrite,
        model=arguments.model,
        encoder=arguments.encoder,
        device=arguments.device,
        stress=arguments.stress,
        predictions=arguments.predictions,
        by=arguments.by,
        **options.traffic_of(arguments),
    )
    print(f"{result}\nReport: {out / 'report.html'}")

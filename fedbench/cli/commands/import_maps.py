"""Make a run to submit from your own detection maps of an imaging benchmark's external centre."""

import argparse
from pathlib import Path

from fedbench.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", help="picai or picai-phantom")
    parser.add_argument("maps", type=Path, help="a folder with a map of each study, named as for score-lesions")
    parser.add_argument("--name", required=True, help="the method's name on the board")
    text = "the files are probability maps: extract lesions by dynamic, dynamic-fast or dynamic-v2"
    parser.add_argument("--extract", metavar="MODE", help=text)
    parser.add_argument("--lesion-class", type=int, metavar="N", help="the lesion's class in maps of more than two")
    text = "for maps off their mask's grid: resample by position, or trust the voxels' index"
    parser.add_argument("--align", choices=("position", "index"), help=text)
    options.add_output(parser, "runs/BENCHMARK-NAME")


def main(arguments: argparse.Namespace) -> None:
    from fedbench import benchmarks
    from fedbench.api.import_maps import import_maps
    from fedbench.metrics.lesion import Extraction
    from fedbench.report.imaging import interval_text

    benchmark = benchmarks.get(arguments.benchmark)
    out = arguments.out or Path("runs", f"{benchmark.name}-{arguments.name}")
    figures = import_maps(
        benchmark,
        arguments.maps,
        arguments.name,
        out,
        extraction=Extraction(arguments.extract) if arguments.extract else None,
        align=arguments.align,
        overwrite=arguments.overwrite,
        lesion_class=arguments.lesion_class,
    )
    print(benchmark.title, *(f"{metric}: {interval_text(figure)}" for metric, figure in figures.items()), sep="\n")
    print(f"Run: {out}")

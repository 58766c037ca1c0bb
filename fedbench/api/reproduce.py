"""Rerunning a published experiment."""

import dataclasses
import importlib
from pathlib import Path

from fedbench import benchmarks
from fedbench.errors import unknown_name
from fedbench.files import output_folder, write_text
from fedbench.report.page import Table, write_page
from fedbench.reproductions.base import Reproduction, Request

_MODULES = {
    "prostate": "prostate",
    "prostate-19": "prostate",
    "prostate-synthetic": "prostate",
    "heart": "heart",
    "spc": "spc",
    "spc-synthetic": "spc",
    "picai": "picai",
    "picai-phantom": "picai",
}


def reproduce(
    benchmark: str,
    out: str | Path,
    *,
    figure: int | None = None,
    repeats: int | None = None,
    seed: int | None = None,
    jobs: int = 1,
    overwrite: bool = False,
) -> Reproduction:
    """Rerun a paper's experiment, and write `comparison.csv`, plots and `report.html` into the folder `out`."""
    if benchmark not in _MODULES:
        raise unknown_name("benchmark to reproduce", benchmark, _MODULES)
    request = Request(benchmarks.get(benchmark), figure, repeats, seed, jobs)
    module = importlib.import_module(f"fedbench.reproductions.{_MODULES[benchmark]}")
    synthetic = request.benchmark.synthetic
    with output_folder(Path(out), overwrite) as folder:
        result: Reproduction = module.reproduce(request, folder)
        comparison = result.comparison.assign(data="synthetic") if synthetic else result.comparison
        write_text(folder / "comparison.csv", comparison.to_csv(index=False, lineterminator="\n"))
        blocks = [result.verdict, Table(result.summary), *result.blocks]
        write_page(folder / "report.html", result.title, blocks, synthetic=synthetic)
    return dataclasses.replace(result, page=Path(out) / "report.html")

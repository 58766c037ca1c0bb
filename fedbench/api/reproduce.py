"""Rerunning a published experiment."""

import dataclasses
import importlib
from pathlib import Path

from fedbench import benchmarks
from fedbench.report.page import Table, Text, write_page
from fedbench.report.tables import render
from fedbench.reproductions.base import Reproduction, ReproductionRequest
from fedbench.utils import plugins
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import write_text
from fedbench.utils.outputs import output_folder
from fedbench.utils.scalars import whole

_MODULES = {
    "heart": "heart",
    "spc": "spc",
    "spc-synthetic": "spc",
    "picai": "picai",
    "picai-phantom": "picai",
    "malaria": "malaria",
    "tcga-brca": "tcga_brca",
}


def reproduce(
    benchmark: str,
    out: str | Path,
    *,
    figure: int | None = None,
    repeats: int | None = None,
    seed: int | None = None,
    jobs: int = 1,
    ray_address: str | None = None,
    overwrite: bool = False,
) -> Reproduction:
    """Rerun a paper's experiment, and write `comparison.csv`, plots and `report.html` into the folder `out`."""
    numbers = {"figure": figure, "repeats": repeats, "seed": seed, "jobs": jobs}
    given = {name: whole(name, value) for name, value in numbers.items() if value is not None}
    request = ReproductionRequest(benchmarks.get(benchmark).with_synthetic_flag(), **given, ray_address=ray_address)
    # The leave-silo-out study can be made of any tables that have an exact fit and a binary outcome.
    paper = None if benchmark in _MODULES and plugins.overrides(benchmark) else _MODULES.get(benchmark)
    if paper is None and ("convex" not in request.benchmark.offers or request.benchmark.outcome.name != "binary"):
        raise FedbenchError(f"No paper has results for {benchmark}. Use `fedbench run` to compare methods on it.")
    module = importlib.import_module(f"fedbench.reproductions.{paper or 'prostate'}")
    synthetic = request.benchmark.synthetic
    with output_folder(Path(out), overwrite) as folder:
        result: Reproduction = module.reproduce(request, folder)
        comparison = result.comparison.assign(data="synthetic") if synthetic else result.comparison
        write_text(folder / "comparison.csv", render(comparison, "csv"))
        blocks = [Text(result.verdict, lead=True), Table(result.summary), *result.blocks]
        write_page(folder / "report.html", result.title, blocks, synthetic=synthetic)
    return dataclasses.replace(result, page=Path(out) / "report.html")

"""Runs side by side, paired on the same test patients."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from fedbench.engine.curves import read_curves
from fedbench.errors import FedbenchError, unknown_name
from fedbench.leaderboard.comparison import Comparison
from fedbench.outputs import check_output, output_folder
from fedbench.running.run import Run
from fedbench.running.stated import benchmark_of
from fedbench.running.suite_folder import holds_a_suite

MAX_RUNS = 100


def compare(
    runs: Sequence[str | Path], out: str | Path | None = None, *, metric: str | None = None, overwrite: bool = False
) -> pd.DataFrame:
    """A row for each run or entry, with its paired difference from the first, and the settings in which they differ.

    `metric` is the benchmark's ranking metric by default. `out` gets the table as CSV, Markdown and LaTeX, the plots
    as SVG and PDF, and a page. Runs on other data or splits are refused.
    """
    return compared(runs, out, metric, overwrite).figures()


def compared(runs: Sequence[str | Path], out: str | Path | None, metric: str | None, overwrite: bool) -> Comparison:
    folders = [] if isinstance(runs, str | Path) else [Path(run) for run in runs]
    if not 2 <= len({folder.resolve() for folder in folders}) == len(folders) <= MAX_RUNS:
        raise FedbenchError(f"compare takes from 2 to {MAX_RUNS} runs, each named once.")
    if suites := list(filter(holds_a_suite, folders)):
        raise FedbenchError(
            f"{suites[0]} is a suite's. Name one benchmark's run in it, such as {suites[0] / 'stroke'}."
        )
    if out is not None:
        check_output(Path(out), overwrite)
    distinct = len({folder.resolve().name for folder in folders}) == len(folders)
    found = {folder.resolve().name if distinct else str(folder): Run.read(folder) for folder in folders}
    found = {
        name: dataclasses.replace(run, curves=read_curves(folder))
        for (name, run), folder in zip(found.items(), folders, strict=True)
    }
    benchmark = benchmark_of(next(iter(found.values())))
    if metric is not None:
        if metric not in (
            known := [name for name in benchmark.metrics if all(name in run.scores.metrics for run in found.values())]
        ):
            raise unknown_name("metric", metric, known)
        benchmark = benchmark.with_metrics([metric, *(name for name in benchmark.metrics if name != metric)])
    comparison = Comparison(benchmark, found)
    if out is not None:
        from fedbench.report.comparison import write_comparison

        with output_folder(Path(out), overwrite) as folder:
            write_comparison(folder, comparison)
    return comparison

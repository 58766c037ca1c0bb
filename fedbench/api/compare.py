"""Runs side by side, paired on the same test patients."""

import dataclasses
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

import pandas as pd

from fedbench.api.result import Result
from fedbench.engine.curves import read_curves
from fedbench.leaderboard.comparison import Comparison
from fedbench.running.run import Run
from fedbench.running.stated import benchmark_to_show
from fedbench.running.suite_folder import holds_a_suite
from fedbench.utils.errors import FedbenchError, unknown_name
from fedbench.utils.outputs import check_output, output_folder

MAX_RUNS = 100


def compare(
    runs: Sequence[str | Path | Result],
    out: str | Path | None = None,
    *,
    metric: str | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """A row for each run, with its paired difference from the first, and the settings in which they differ.

    A run is a `Result`, or the folder of a run or an entry. `metric` is the benchmark's ranking metric by default.
    `out` gets the table as CSV, Markdown and LaTeX, the plots as SVG and PDF, and a page. Runs on other data or splits
    are refused.
    """
    return compared(runs, out, metric, overwrite).figures()


def compared(
    runs: Sequence[str | Path | Result], out: str | Path | None, metric: str | None, overwrite: bool
) -> Comparison:
    given = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, str) else []
    found = _by_name(given)
    if out is not None:
        check_output(Path(out), overwrite)
    # A result knows its benchmark, even one that was made in Python and that no name finds.
    known_benchmarks = (run._benchmark for run in given if isinstance(run, Result))
    benchmark = next(known_benchmarks, None) or benchmark_to_show(next(iter(found.values())))
    if metric is not None:
        if metric not in (
            known := [name for name in benchmark.metrics if all(name in run.scores.metrics for run in found.values())]
        ):
            raise unknown_name("metric", metric, known)
        benchmark = dataclasses.replace(benchmark, metrics=tuple(dict.fromkeys([metric, *benchmark.metrics])))
    comparison = Comparison(benchmark, found)
    if out is not None:
        from fedbench.report.comparison import write_comparison

        with output_folder(Path(out), overwrite) as folder:
            write_comparison(folder, comparison)
    return comparison


def _by_name(given: Sequence[str | Path | Result]) -> dict[str, Run]:
    """The runs, under their folders' names or their methods'. A name that recurs is numbered."""
    if odd := [run for run in given if not isinstance(run, str | PathLike | Result)]:
        raise FedbenchError(f"compare takes folders and the results of one benchmark, not a {type(odd[0]).__name__}.")
    folders = [Path(run) for run in given if not isinstance(run, Result)]
    if not 2 <= len(given) <= MAX_RUNS or len({folder.resolve() for folder in folders}) < len(folders):
        raise FedbenchError(f"compare takes from 2 to {MAX_RUNS} runs, each named once.")
    if suites := list(filter(holds_a_suite, folders)):
        raise FedbenchError(
            f"{suites[0]} is a suite's. Name one benchmark's run in it, such as {suites[0] / 'stroke'}."
        )
    distinct = len({folder.resolve().name for folder in folders}) == len(folders)
    found: dict[str, Run] = {}
    for position, one in enumerate(given, 1):
        if isinstance(one, Result):
            name, run = one._run.manifest.label, one._run
        else:
            name = Path(one).resolve().name if distinct else str(Path(one))
            run = dataclasses.replace(Run.read(Path(one)), curves=read_curves(Path(one)))
        found[f"{name} ({position})" if name in found else name] = run
    return found

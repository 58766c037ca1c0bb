"""Comparing the scores and times of methods across runtimes."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedbench import benchmarks
from fedbench.api.deploy import resolve_all
from fedbench.data.tables import Tables
from fedbench.deployment.simulation import require_runtime, simulate
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import MethodLike
from fedbench.engine.options import Options
from fedbench.engine.timing import timed_in_process
from fedbench.imaging.evaluation import evaluator_of
from fedbench.report.runtimes import RuntimeComparison
from fedbench.utils.outputs import check_output, output_folder
from fedbench.utils.scalars import whole


def compare_runtimes(
    benchmark: str | Benchmark,
    methods: MethodLike | Sequence[MethodLike],
    out: str | Path | None = None,
    *,
    runtimes: Sequence[str] = ("flower", "nvflare"),
    settings: Mapping[str, Any] | None = None,
    repeats: int = 1,
    overwrite: bool = False,
) -> RuntimeComparison:
    """Run in process and in each runtime's simulator. `out` gets `runtimes.csv`, a plot and `report.html`."""
    found, resolved = resolve_all(benchmarks.get(benchmark), methods, settings or {})
    local = Options(range(whole("repeats", repeats)), found.seed, resume=False)
    others = [dataclasses.replace(local, runtime=name) for name in dict.fromkeys(runtimes) if name != "local"]
    for options in others:
        require_runtime(options.runtime)
    if out is not None:
        check_output(Path(out), overwrite)
    remote = {options.runtime: simulate(found, resolved, options) for options in others}
    if isinstance(found.data, Tables):
        # Loading data and compiled kernels would otherwise count as the first method's computing.
        evaluator_of(found).run_method(resolved[0], dataclasses.replace(local, repeats=range(1)))
    comparison = RuntimeComparison(
        found, {"local": [timed_in_process(evaluator_of(found), method, local) for method in resolved], **remote}
    )
    if out is not None:
        with output_folder(Path(out), overwrite) as folder:
            comparison.write(folder)
    return comparison

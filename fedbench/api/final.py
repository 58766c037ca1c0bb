"""The final model of tables or torch datasets: choosing its fit, fitting it, and saving it with its report."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from fedbench.benchmarks import identity
from fedbench.deployment import serving
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import MethodLike, resolve
from fedbench.engine.options import Options
from fedbench.final import network, network_model, table_model
from fedbench.final.fit import Final
from fedbench.final.in_process import fit_in_process
from fedbench.final.plan import DEFAULT_METHOD, IMPUTE, INDICATOR, LEFT_OUT, FinalPlan
from fedbench.models.choice import ModelChoice, ModelLike
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.outputs import check_output, output_folder
from fedbench.utils.progress import log

Methods = TypeVar("Methods")


def chosen(
    benchmark: Benchmark,
    method: Methods | None,
    model: ModelLike | None,
    incomplete: str | None,
    settings: Mapping[str, Any] | None,
) -> tuple[Benchmark, Methods | str, str | None]:
    """Return the benchmark, the method and `FinalPlan.incomplete` of a final fit.

    A table with no method gets the default regression, unless another model was asked for. That one gets FedAvg.
    """
    replaceable = model is None and benchmark.chosen_model is None and benchmark.model.kind == "mlp"
    if method is not None or not (benchmark.model.kind == "linear" or replaceable):
        if incomplete not in (None, INDICATOR):
            raise FedbenchError(
                f"Only the default fit of a table can {incomplete} gaps. Leave out --method and --model."
            )
        return benchmark, ("boosting" if "trees" in benchmark.offers else "fedavg") if method is None else method, None
    if settings:
        raise FedbenchError(f"The default fit is exact, and has no setting {listed(list(settings))}. Leave out --set.")
    return benchmark.with_model(ModelChoice.of("linear")), DEFAULT_METHOD, IMPUTE if incomplete is None else incomplete


def train_final(
    benchmark: Benchmark,
    method: MethodLike,
    settings: Mapping[str, Any],
    penalty: float | None,
    incomplete: str | None,
    seed: int | None,
    free_riders: int | None,
    out: Path | None,
    overwrite: bool,
) -> pd.DataFrame:
    from fedbench.report import study_tables

    if out is not None:
        check_output(out, overwrite)
    resolved, budget = resolve(method, settings, benchmark.budget)
    benchmark = benchmark.with_budget(budget).with_synthetic_flag()
    plan = FinalPlan(benchmark, resolved, penalty, incomplete) if benchmark.data.kind == "tables" else None
    if out is not None:
        identity.require_rebuildable(benchmark)
        identity.require_portable(resolved, benchmark)
    riders = LEFT_OUT if free_riders is None else free_riders
    options = Options(range(1), benchmark.seed if seed is None else seed, free_riders=riders)
    final = fit_in_process(plan, options) if plan else network.fit_in_process(benchmark, resolved, options)
    if out is None:
        log.info("The model was not saved. --out saves it, with the study's report.")
    else:
        with output_folder(out, overwrite) as folder:
            write_final(folder, final)
    if isinstance(final, network.TrainedNetwork):
        return final.scores
    for caution in study_tables.cautions(final):
        log.warning("%s", caution)
    return study_tables.validation(final) if final.coefficients is None else study_tables.coefficients(final)


def write_final(folder: Path, final: Final | network.TrainedNetwork) -> None:
    from fedbench.report.network_page import write_report
    from fedbench.report.study_page import write_study

    if isinstance(final, network.TrainedNetwork):
        network_model.write_network(folder, final.benchmark, final.method, final.fitted)
        write_report(folder, final)
        return
    table_model.write_model(folder, final.plan, final.fitted)
    write_study(folder, final, table_model.coefficients_by_site(final.plan, final.fitted))


serve = partial(serving.serve, write_final=write_final)
serve_in = partial(serving.serve_in, write_final=write_final)

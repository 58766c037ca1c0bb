"""The final model of tables or torch datasets: choosing its fit, fitting it, and saving it with its report."""

from collections.abc import Mapping
from dataclasses import replace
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
from fedbench.final.formulas.published import Published, estimates_of
from fedbench.final.in_process import USUAL_RULES, fit_in_process
from fedbench.final.plan import DEFAULT_METHOD, DROP, IMPUTE, INDICATOR, LEFT_OUT, FinalTerms, has_intercept
from fedbench.models.choice import ModelChoice, ModelLike
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.outputs import check_output, output_folder
from fedbench.utils.progress import log

Methods = TypeVar("Methods")


def chosen(
    benchmark: Benchmark,
    method: Methods | None,
    model: ModelLike | None,
    terms: FinalTerms,
    settings: Mapping[str, Any] | None,
) -> tuple[Benchmark, Methods | str, FinalTerms]:
    """Return the benchmark, the method and the terms of a final fit, where `incomplete` now marks the default one.

    A table with no method gets the default regression, unless another model was asked for. That one gets FedAvg.
    """
    replaceable = model is None and benchmark.chosen_model is None and benchmark.model.kind == "mlp"
    incomplete, has_formula = terms.incomplete, terms.formula is not None or terms.published is not None
    if terms.at is not None and benchmark.data.kind != "tables":
        raise FedbenchError(f"--at does not apply to {benchmark.data.kind}. Leave it out.")
    if method is not None or not (benchmark.model.kind == "linear" or replaceable):
        if has_formula or incomplete not in (None, INDICATOR):
            what = "take --formula or --published" if has_formula else f"{incomplete} gaps"
            raise FedbenchError(f"Only the default fit of a table can {what}. Leave out --method and --model.")
        method_or_usual = ("boosting" if "trees" in benchmark.offers else "fedavg") if method is None else method
        return benchmark, method_or_usual, replace(terms, incomplete=None)
    if settings:
        raise FedbenchError(f"The default fit is exact, and has no setting {listed(list(settings))}. Leave out --set.")
    if terms.published is not None and (incomplete not in (None, DROP) or terms.penalty is not None):
        raise FedbenchError(
            "A published model is applied as it is, to complete rows. Leave out --incomplete and --penalty."
        )
    if has_formula and incomplete == INDICATOR:
        raise FedbenchError("A formula's gaps are imputed, or their rows dropped. Leave out --incomplete indicator.")
    usual = IMPUTE if terms.published is None else DROP
    terms = replace(terms, incomplete=usual if incomplete is None else incomplete)
    return benchmark.with_model(ModelChoice.of("linear")), DEFAULT_METHOD, terms


def terms_of(
    penalty: float | None, incomplete: str | None, formula: str | None, published: Published | None, at: float | None
) -> FinalTerms:
    return FinalTerms(penalty, incomplete, formula, None if published is None else estimates_of(published), at)


def train_final(
    benchmark: Benchmark,
    method: MethodLike,
    settings: Mapping[str, Any],
    terms: FinalTerms,
    seed: int | None,
    free_riders: int | None,
    out: Path | None,
    overwrite: bool,
    min_count: int | None = None,
) -> pd.DataFrame:
    from fedbench.report import study_tables

    if out is not None:
        check_output(out, overwrite)
    resolved, budget = resolve(method, settings, benchmark.budget)
    benchmark = benchmark.with_budget(budget).with_synthetic_flag()
    plan = terms.plan(benchmark, resolved) if benchmark.data.kind == "tables" else None
    if out is not None:
        identity.require_rebuildable(benchmark)
        identity.require_portable(resolved, benchmark)
    riders = 0 if terms.published else LEFT_OUT if free_riders is None else free_riders
    options = Options(range(1), benchmark.seed if seed is None else seed, free_riders=riders)
    rules = USUAL_RULES if min_count is None else replace(USUAL_RULES, min_count=min_count)
    final = fit_in_process(plan, options, rules) if plan else network.fit_in_process(benchmark, resolved, options)
    if out is None:
        log.info("The model was not saved. --out saves it, with the study's report.")
    else:
        with output_folder(out, overwrite) as folder:
            write_final(folder, final)
    if isinstance(final, network.TrainedNetwork):
        return final.scores
    if final.published and final.coefficients is not None:
        intercept, slope = final.coefficients[0]
        own = f"an intercept of {intercept:.3g} and " * has_intercept(benchmark.outcome)
        log.info("The recalibration has %sa slope of %.3g. It is the model that --out saves.", own, slope)
    for caution in study_tables.cautions(final):
        log.warning("%s", caution)
    return (
        study_tables.validation(final)
        if final.coefficients is None or terms.published
        else study_tables.coefficients(final)
    )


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

"""A study's report: its page, and each of its tables and plots as a file."""

import math
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.final.fit import Final
from fedbench.final.performance import RESAMPLES, output_names
from fedbench.final.site import Fitted
from fedbench.reading.report import counted
from fedbench.report import (
    published,
    study_benefit,
    study_curves,
    study_equation,
    study_patients,
    study_plots,
    study_survival,
    study_tables,
    study_words,
)
from fedbench.report.numbers import digits, fixed
from fedbench.report.page import Block, Heading, Picture, Table, write_page
from fedbench.report.provenance import facts_table, stated
from fedbench.report.study_words import count, interval, p_value, percent, picture_path
from fedbench.report.tables import render
from fedbench.running.manifest import package_versions
from fedbench.utils.files import write_text

_LINEAR_MODELS = {
    "binary": "a logistic regression",
    "classes": "a multinomial logistic regression, with each class against the first",
    "labels": "a logistic regression for each label",
    "number": "a linear regression",
    "counts": "a Poisson regression",
    "survival": "a Cox regression, stratified by site, with Efron's handling of ties",
}


def write_study(folder: Path, final: Final, by_site: Mapping[str, np.ndarray]) -> None:
    """`by_site` has the coefficients of the sites whose own model differs from the shared one."""
    benchmark = final.plan.benchmark
    tables = {
        "sites": study_tables.patients(final),
        "validation": study_tables.validation(final),
        "sample_size": study_tables.enough_patients(final),
    }
    if final.coefficients is not None:
        tables["coefficients"] = study_tables.coefficients(final)
    if (own := study_tables.site_coefficients(final, by_site)) is not None:
        tables["site_coefficients"] = own
    for module in (study_patients, study_survival, study_curves, study_benefit):
        tables |= {name: table for name, table in module.tables(final).items() if len(table)}
    tables |= published.tables(final) if final.published else {}
    write_tables(folder, tables, benchmark.synthetic)
    blocks: list[Block] = [(published.summary if final.published else _summary)(final), *study_tables.cautions(final)]
    blocks += [Heading("The patients"), *study_patients.blocks(folder, final, tables)]
    blocks += study_survival.follow_up_blocks(folder, final, tables)
    blocks += [Heading("The model"), *_model(folder, final, tables), *study_equation.blocks(final)]
    blocks += [*study_curves.blocks(folder, final, tables), *study_survival.assumption_blocks(final, tables)]
    blocks += [Heading("How well it predicts"), *_validation(folder, final, tables["validation"])]
    blocks += [*_calibration(folder, final, tables), *study_benefit.blocks(folder, final, tables)]
    if len(tables["sample_size"]):
        blocks += [Heading("Whether there are enough patients"), _sample_size(final, tables["sample_size"])]
    blocks += [Heading("What ran"), *_what_ran(final)]
    write_page(folder / "report.html", f"A model for {benchmark.name}", blocks, synthetic=benchmark.synthetic)


def write_tables(folder: Path, tables: Mapping[str, pd.DataFrame], synthetic: bool) -> None:
    for name, table in tables.items():
        write_text(folder / f"{name}.csv", render(table.assign(data="synthetic") if synthetic else table, "csv"))


def _summary(final: Final) -> str:
    plan, outcome = final.plan, final.plan.benchmark.outcome
    kind = _LINEAR_MODELS.get(
        outcome.name, f"a linear model whose negative log-likelihood is the loss of {outcome.name}"
    )
    kind = "a model that has no single formula" if final.coefficients is None else kind
    by = "It was fitted" if plan.is_default else f"The method {plan.name} fitted it"
    return (
        f"This is {kind}. It predicts {study_words.predicted(plan.benchmark)} from "
        f"{counted(len(plan.columns), 'column')}. {by} to {study_words.fitted_to(final)} at "
        f"{counted(len(final.profiles), 'site')}, from the sums that they sent. It is for research, and is no medical "
        "device."
    )


def _outputs(final: Final, table: pd.DataFrame) -> Iterator[tuple[int, str, pd.DataFrame]]:
    """Each one's position, the end of its titles, and its rows."""
    for position, name in enumerate(output_names(final.plan.benchmark.outcome)):
        if len(rows := table[table["output"] == name] if name else table):
            yield position, f": {name}" if name else "", rows


def _model(folder: Path, final: Final, tables: Mapping[str, pd.DataFrame]) -> Iterator[Block]:
    if final.published:
        yield from published.blocks(final, tables)
        return
    if final.statement:
        yield " ".join(final.statement)
    if final.coefficients is None:
        yield "It has no coefficients to show. `fedbench predict` applies it."
        return
    bases = "; ".join(f"{column} = {level}" for column, level in final.references.items())
    has_errors = tables["coefficients"]["se"].notna().any()
    lacks_ratios = final.plan.outcome.name in study_tables.RATIOS and bool(study_words.spline_terms(final))
    yield (
        f"Coefficients are for one unit of their column{', with 95% Wald intervals' if has_errors else ''}."
        + (f" A level stands against its column's reference: {bases}." if bases else "")
        + " A spline's terms mean something only together, so none has a ratio." * lacks_ratios
    )
    for position, suffix, rows in _outputs(final, tables["coefficients"]):
        shown = _coefficients(final, rows).rename(columns={"term": f"term{suffix}"})
        yield Table(shown, f"The shared model{suffix}. `coefficients.csv` has every digit.")
        if len(drawn := rows[~rows["term"].isin({"intercept", *study_words.spline_terms(final)}) & rows["se"].notna()]):
            study_plots.draw_terms(path := picture_path(folder, "terms", position, suffix), final, drawn)
            most = f" It has the {study_plots.MOST_TERMS} clearest." if len(drawn) > study_plots.MOST_TERMS else ""
            yield Picture(
                path, f"A forest plot of the terms{suffix}. A step after “per” is a standard deviation.{most}"
            )
    if "site_coefficients" in tables:
        yield "Each site's own version is in `site_coefficients.csv`. `fedbench predict --site` takes it."


def _coefficients(final: Final, rows: pd.DataFrame) -> pd.DataFrame:
    """One output's coefficients as text, without the columns that have no figure."""
    shown = pd.DataFrame({"term": [study_words.with_unit(final, term) for term in rows["term"]]})
    shown["coefficient"] = [interval(row) or "no estimate" for row in rows[["estimate", "low", "high"]].to_numpy()]
    shown["standard error"] = [study_words.aligned([error])[0] for error in rows["se"]]
    if ratio := study_tables.RATIOS.get(final.plan.benchmark.outcome.name):
        ratios = rows[[ratio, f"{ratio}_low", f"{ratio}_high"]].to_numpy()
        shown[ratio.replace("_", " ")] = list(map(_ratio, ratios))
    shown["p"] = list(map(p_value, rows["p"]))
    if "missing_information" in rows:
        shown["information lost to gaps"] = [percent(share, 0) for share in rows["missing_information"]]
    return shown.loc[:, (shown != "").any()]


def _ratio(figures: np.ndarray) -> str:
    """A ratio with its interval. One for a small unit, such as a year of age, lies near 1 and needs more decimals."""
    width = figures[2] - figures[1] if np.isfinite(figures[1:]).all() else abs(figures[0] - 1)
    if 1e-6 < width < 0.1 and figures[0] > 0.5:
        return interval(figures, 2 - math.floor(math.log10(width)) - (figures[np.isfinite(figures)].max() < 1))
    return interval(figures, 2 + (np.nan_to_num(figures[1], nan=figures[0]) >= 1), by_least=True)


def _validation(folder: Path, final: Final, table: pd.DataFrame) -> Iterator[Block]:
    synthetic, sites = final.plan.benchmark.synthetic, study_tables.judged(final)
    if final.published:
        yield published.VALIDATED
    elif final.left_out:
        some = "Each site was" if len(sites) == len(final.profiles) else f"{len(sites)} sites, drawn at random, were"
        yield (
            f"{some} left out in turn, and the other sites' model was judged on all its patients (internal-external "
            "validation)."
        )
    else:
        yield (
            "No site was left out. These are the apparent figures of the final model on the patients that it was "
            "fitted to, so they are optimistic. `--free-riders N` leaves sites out in turn."
        )
    yield (
        f"Intervals are 95%. Those of discrimination come from {RESAMPLES} bootstrap samples. A calibration slope "
        "below 1 means that predictions are too extreme, and an intercept above 0 that they are too low. The summary "
        "is a random-effects mean, with Paule and Mandel's τ² and Hartung and Knapp's interval. AUC and C-index are "
        "pooled on the logit scale, which is also that of their τ². The range at a new site is a prediction interval."
    )
    for position, suffix, rows in _outputs(final, table):
        by_site, summary = _by_site(rows)
        yield Table(summary, f"The sites together{suffix}.")
        yield Table(by_site, f"By site{suffix}. A blank cell is undefined, or withheld as it rests on a few patients.")
        study_plots.draw_sites(
            path := picture_path(folder, "validation", position, suffix), f"By site{suffix}", rows, synthetic
        )
        yield Picture(path, f"A forest plot of the sites{suffix}, their summary, and the range expected at a new one.")


def _calibration(folder: Path, final: Final, tables: Mapping[str, pd.DataFrame]) -> Iterator[Block]:
    sites, by = study_tables.calibrated(final), study_words.by_the_horizon(final)
    if "calibration_at" in tables:
        yield from study_survival.calibration_blocks(final, tables["calibration_at"])
    for position, name in enumerate(output_names(final.plan.outcome)):
        if own := {site: one[position] for site, one in sites.items() if len(one[position].groups)}:
            path, title = (
                picture_path(folder, "calibration", position, name),
                f"Calibration{by}{f': {name}' * bool(name)}",
            )
            study_plots.draw_calibration(path, title, own, final.plan.benchmark.synthetic)
            caption = f"{title}, in up to ten groups of patients, at up to {study_plots.MOST_PANELS} sites."
            yield Picture(path, caption + " The observed risks are Kaplan-Meier estimates." * bool(by))


def _by_site(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One output's validation as text: a table with a row for each site, and one with a row for each measure."""
    by_site, summaries = {}, []
    for measure, part in rows.groupby("measure", sort=False):
        sites, summary, new = (part[part["of"] == of] for of in study_tables.ROWS)
        by_site["site"] = list(sites["site"])
        by_site[study_plots.TITLES.get(measure, measure)] = list(
            map(interval, sites[["estimate", "low", "high"]].to_numpy())
        )
        summary, new = summary.iloc[0], new.iloc[0]
        summaries.append(
            {
                "measure": study_plots.TITLES.get(measure, measure),
                "summary": interval(summary[["estimate", "low", "high"]].to_numpy(float)),
                "range at a new site": " to ".join(study_words.aligned(new[["low", "high"]].dropna().to_numpy(float))),
                "τ²": digits(summary["tau2"], 2),
                "I²": percent(summary["i2"], 0),
                "sites": count(summary["sites"]),
            }
        )
    return pd.DataFrame(by_site), pd.DataFrame(summaries)


def _sample_size(final: Final, table: pd.DataFrame) -> Table:
    shown = pd.DataFrame({"output": table["output"], "criterion": table["criterion"]})
    shown["patients needed"] = [f"{needed:,.0f}" if np.isfinite(needed) else "no number" for needed in table["needed"]]
    shown["patients"] = list(map(count, table["patients"]))
    shown["met"] = np.where(table["needed"] <= table["patients"], "yes", "no")
    shown = shown.assign(terms=table["terms"], **{"R²": table["r2"].map(lambda r2: fixed(r2, 3))})
    caption = "The criteria of Riley et al. 2020, at the R² that this model reached, less its optimism."
    other = "" if final.errors else " They are made for regression, and a more flexible model needs more patients."
    return Table(shown if final.plan.benchmark.outcome.shape else shown.drop(columns="output"), caption + other)


def what_ran(benchmark: Benchmark, method: Method, fitted: Fitted, options: Options, own: Mapping[str, str]) -> Table:
    """Return the facts of any final model. `own` has further ones, and an empty text leaves one out."""
    facts = {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "benchmark": f"{benchmark.name}, version {benchmark.version}",
        "model": benchmark.chosen_model.name if benchmark.chosen_model else benchmark.model.kind,
        "method": method.name + (f", from a file with sha256 {method.sha256}" if method.source else ""),
        "settings": stated(method.settings_of(fitted.strategy)) or "none",
        "budget": stated(vars(benchmark.budget)),
        "seed": str(options.seed),
        "runtime": "one process" if options.runtime == "local" else f"a deployment on {options.runtime}",
    }
    return facts_table({**facts, **own, "versions": stated(package_versions())})


def _what_ran(final: Final) -> Iterator[Block]:
    plan, options = final.plan, final.options
    own = (
        {"method": plan.name, "settings": "", "budget": "", "incomplete rows": plan.incomplete}
        if plan.incomplete
        else {}
    )
    own["ridge penalty"] = "" if plan.used_penalty is None else f"{plan.used_penalty:g}"
    own["cost of the final fit"] = f"{final.rounds} rounds, {final.bytes:,} bytes"
    yield what_ran(plan.benchmark, plan.method, final.fitted, options, own)
    sites = pd.DataFrame(
        {"site": list(final.hashes), "sha256 of its table": [one[:16] for one in final.hashes.values()]}
    )
    if options.runtime != "local":
        sites["its disclosure rules"] = [final.rules.get(site, "none") for site in final.hashes]
    yield Table(sites, "The hashes are cut to 16 digits.")

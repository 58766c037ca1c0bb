"""A study's report: its page, and each of its tables and plots as a file."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd

from fedbench.engine.final import description
from fedbench.engine.final.fit import Final
from fedbench.engine.final.performance import RESAMPLES, output_names
from fedbench.files import write_text
from fedbench.report import study_plots, study_tables
from fedbench.report.numbers import digits, fixed
from fedbench.report.page import Block, Heading, Picture, Table, write_page
from fedbench.report.provenance import facts_table, stated
from fedbench.report.tables import render
from fedbench.running.manifest import package_versions

_MOST_SITES_ACROSS = 12
_LINEAR_MODELS = {
    "binary": "a logistic regression",
    "classes": "a multinomial logistic regression, with each class against the first",
    "labels": "a logistic regression for each label",
    "number": "a linear regression",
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
    if by_site:
        tables["site_coefficients"] = study_tables.site_coefficients(final, by_site)
    for name, table in tables.items():
        write_text(
            folder / f"{name}.csv", render(table.assign(data="synthetic") if benchmark.synthetic else table, "csv")
        )
    blocks: list[Block] = [_summary(final), *study_tables.cautions(final)]
    blocks += [Heading("The model"), *_model(folder, final, tables)]
    blocks += [Heading("How well it predicts"), *_validation(folder, final, tables["validation"])]
    blocks += [Heading("The patients"), *_patients(final)]
    blocks += [Heading("Whether there are enough patients"), _sample_size(final, tables["sample_size"])]
    blocks += [Heading("What ran"), *_what_ran(final)]
    write_page(folder / "report.html", f"A model for {benchmark.name}", blocks, synthetic=benchmark.synthetic)


def _summary(final: Final) -> str:
    plan, outcome = final.plan, final.plan.benchmark.outcome
    kind = "a model that has no single formula" if final.coefficients is None else _LINEAR_MODELS[outcome.name]
    return (
        f"This is {kind}. It predicts {', '.join(column.name for column in outcome.columns)} from "
        f"{len(plan.columns)} columns. {plan.method.name} fitted it to all {final.fitted.setup.patients:,} patients "
        f"of {len(final.profiles)} sites, from the sums that they sent. It is for research, and is no medical device."
    )


def _interval(figures: np.ndarray, count: int = 3) -> str:
    estimate, low, high = figures
    return digits(estimate, count) + (f" [{digits(low, count)}, {digits(high, count)}]" if np.isfinite(low) else "")


def _outputs(final: Final, table: pd.DataFrame) -> Iterator[tuple[int, str, pd.DataFrame]]:
    """Each one's position, the end of its titles, and its rows."""
    for position, name in enumerate(output_names(final.plan.benchmark.outcome)):
        if len(rows := table[table["output"] == name] if name else table):
            yield position, f": {name}" if name else "", rows


def _picture(folder: Path, name: str, position: int, suffix: str) -> Path:
    return folder / (f"{name}-{position + 1}.svg" if suffix else f"{name}.svg")


def _model(folder: Path, final: Final, tables: Mapping[str, pd.DataFrame]) -> Iterator[Block]:
    if final.coefficients is None:
        yield "It has no coefficients to show. `fedbench predict` applies it."
        return
    ratio, penalty = study_tables.RATIOS.get(final.plan.benchmark.outcome.name), final.plan.used_penalty
    bases = [f"{column.name} = {column.levels[0]}" for column in final.plan.columns if column.levels]
    yield (
        "Coefficients are for one unit of their column, with 95% Wald intervals. "
        + (f"A level stands against its column's first: {'; '.join(bases)}. " if bases else "")
        + "An unknown number counts as the training mean, plus its column's term for unknown. "
        + (f"The ridge penalty is {penalty:g}, so the estimates are shrunk. " if penalty else "")
        + "The standard errors treat the rows as independent, and do not allow for differences between the sites."
    )
    for position, suffix, rows in _outputs(final, tables["coefficients"]):
        shown = pd.DataFrame({"term": rows["term"], "standard error": rows["se"].map(digits)})
        shown.insert(1, "coefficient", [_interval(row, 4) for row in rows[["estimate", "low", "high"]].to_numpy()])
        if ratio:
            ratios = rows[[ratio, f"{ratio}_low", f"{ratio}_high"]].to_numpy()
            shown[ratio.replace("_", " ")] = [_interval(row, 4) for row in ratios]
        shown["p"] = ["<0.001" if p < 0.001 else fixed(p, 3) for p in rows["p"]]
        yield Table(shown, f"The shared model{suffix}. coefficients.csv has every digit.")
        study_plots.draw_terms(path := _picture(folder, "terms", position, suffix), final, rows)
        most = f" It has the {study_plots.MOST_TERMS} clearest." if len(rows) > study_plots.MOST_TERMS + 1 else ""
        yield Picture(path, f"A forest plot of the terms{suffix}. A stated step is one standard deviation.{most}")
    if "site_coefficients" in tables:
        yield "Each site also has a version of its own, in site_coefficients.csv. `fedbench predict --site` takes it."


def _validation(folder: Path, final: Final, table: pd.DataFrame) -> Iterator[Block]:
    synthetic, sites = final.plan.benchmark.synthetic, study_tables.judged(final)
    if final.left_out:
        some = "Each site was" if len(sites) == len(final.profiles) else f"{len(sites)} sites, drawn at random, were"
        yield (
            f"{some} left out in turn. The shared model was fitted to the others, and judged on all patients of that "
            "site (internal-external validation). Any tuned setting was chosen once, on rows of all sites."
        )
    else:
        yield (
            "No site was left out. These are the apparent figures of the final model on the patients that it was "
            "fitted to, so they are optimistic. --free-riders N leaves sites out in turn."
        )
    yield (
        f"Intervals are 95%. Those of discrimination come from {RESAMPLES} bootstrap samples. A calibration slope "
        "below 1 means that predictions are too extreme, and an intercept above 0 that they are too low. The summary "
        "is a random-effects mean, with Paule and Mandel's τ² and Hartung and Knapp's interval. AUC and C-index are "
        "pooled on the logit scale, which is also that of their τ². The row for a new site is a prediction interval."
    )
    for position, suffix, rows in _outputs(final, table):
        shown = {}
        for measure, part in rows.groupby("measure", sort=False):
            summary = part[part["of"] == study_tables.SUMMARY].iloc[0]
            shown["site"] = [*(row.site or row.of for row in part.itertuples()), "τ²", "I²"]
            texts = [_interval(row) for row in part[["estimate", "low", "high"]].to_numpy()]
            share = f"{summary['i2']:.0%}" if summary["sites"] > 1 else ""
            shown[study_plots.TITLES[measure]] = [*texts, digits(summary["tau2"], 2), share]
        yield Table(pd.DataFrame(shown), f"By site{suffix}. A blank cell is undefined.")
        study_plots.draw_sites(
            path := _picture(folder, "validation", position, suffix), f"By site{suffix}", rows, synthetic
        )
        yield Picture(path, f"A forest plot of the sites{suffix}, their summary, and the range expected at a new one.")
        own, path = (
            {site: one[position] for site, one in sites.items()},
            _picture(folder, "calibration", position, suffix),
        )
        study_plots.draw_calibration(path, f"Calibration{suffix}", own, synthetic)
        cox = " Both are a group's events, over those of as many average patients of its site."
        caption = f"Calibration{suffix}, in up to ten groups of patients, at up to {study_plots.MOST_PANELS} sites."
        yield Picture(path, caption + (cox if final.plan.benchmark.outcome.name == "survival" else ""))


def _patients(final: Final) -> Iterator[Block]:
    plan, outcome = final.plan, final.plan.benchmark.outcome
    sites = pd.DataFrame({"site": list(final.profiles)})
    sites["patients"] = [f"{own[0].patients:,}" for own in final.profiles.values()]
    for position, name in enumerate(() if outcome.name == "number" else output_names(outcome)):
        sites[f"events: {name}" if name else "events"] = [
            f"{own[position].events:,.0f}" for own in final.apparent.values()
        ]
    features = [own[: len(plan.columns)] for own in final.profiles.values()]
    sites["missing values"] = [f"{sum(one.patients - one.known for one in own):,}" for own in features]
    sites["columns it lacks"] = [sum(not one.known for one in own) for own in features]
    yield Table(sites, "Each site's patients. A column that a site lacks counts as missing there.")
    rows, across = [], len(final.profiles) <= _MOST_SITES_ACROSS
    for position, column in enumerate((*plan.columns, *outcome.columns)):
        own = {site: profiles[position] for site, profiles in final.profiles.items()}
        whole = description.pooled(list(own.values()))
        between = description.share_between(list(own.values()))
        for number, level in enumerate(column.levels or ("",)):
            lead = [f"{column.name} = {level}" if level else column.name, f"{whole.patients - whole.known:,}"]
            texts = [_described(one, number, bool(level)) for one in (whole, *(own.values() if across else ()))]
            rows.append([*lead, "" if np.isnan(between) else f"{between:.0%}", *texts])
    titles = ["column", "missing", "between sites", "all sites", *(final.profiles if across else ())]
    yield Table(
        pd.DataFrame(rows, columns=titles),
        "Means with standard deviations, or shares. Between sites is ω², the share of a column's variance that lies "
        "between the sites. sites.csv has each site's figures, with its missing values.",
    )


def _described(profile: description.Profile, level: int, is_share: bool) -> str:
    if not profile.known:
        return ""
    if is_share:
        return f"{profile.means[level]:.1%}"
    spread = (profile.variance * profile.known / max(profile.known - 1, 1)) ** 0.5
    return f"{digits(profile.means[0], 3)} ({digits(spread, 2)})"


def _sample_size(final: Final, table: pd.DataFrame) -> Table:
    shown = pd.DataFrame({"output": table["output"], "criterion": table["criterion"]})
    shown["patients needed"] = [f"{needed:,.0f}" if np.isfinite(needed) else "no number" for needed in table["needed"]]
    shown["met"] = np.where(table["needed"] <= table["patients"], "yes", "no")
    shown = shown.assign(terms=table["terms"], **{"R²": table["r2"].map(lambda r2: fixed(r2, 3))})
    caption = "The criteria of Riley et al. 2020, at the R² that this model reached, less its optimism."
    other = "" if final.errors else " They are made for regression, and a more flexible model needs more patients."
    return Table(shown if final.plan.benchmark.outcome.shape else shown.drop(columns="output"), caption + other)


def _what_ran(final: Final) -> Iterator[Block]:
    plan, options, benchmark = final.plan, final.options, final.plan.benchmark

    facts = {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "benchmark": f"{benchmark.name}, version {benchmark.version}",
        "model": benchmark.model.name if benchmark.model else "linear" if "convex" in benchmark.offers else "mlp",
        "method": plan.method.name + (f", from a file with sha256 {plan.method.sha256}" if plan.method.source else ""),
        "settings": stated(plan.method.settings_of(final.fitted.strategy)) or "none",
        "ridge penalty": "" if plan.used_penalty is None else f"{plan.used_penalty:g}",
        "budget": stated(vars(benchmark.budget)),
        "seed": str(options.seed),
        "runtime": "one process" if options.runtime == "local" else f"a deployment on {options.runtime}",
        "cost of the final fit": f"{final.rounds} rounds, {final.bytes:,} bytes",
        "versions": stated(package_versions()),
    }
    yield facts_table(facts)
    sites = pd.DataFrame(
        {"site": list(final.hashes), "sha256 of its table": [one[:16] for one in final.hashes.values()]}
    )
    if options.runtime != "local":
        sites["its disclosure rules"] = [final.rules.get(site, "none") for site in final.hashes]
    yield Table(sites, "The hashes are cut to 16 digits.")

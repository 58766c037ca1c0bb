"""A study's report: its page, and each of its tables and plots as a file."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.final import description
from fedbench.final.fit import Final
from fedbench.final.performance import RESAMPLES, output_names
from fedbench.final.plausible import is_indicator
from fedbench.final.site import Fitted
from fedbench.reading.report import counted
from fedbench.report import study_plots, study_tables, study_words
from fedbench.report.numbers import digits, fixed
from fedbench.report.page import Block, Heading, Picture, Table, write_page
from fedbench.report.provenance import facts_table, stated
from fedbench.report.tables import render
from fedbench.running.manifest import package_versions
from fedbench.utils.files import write_text

_MOST_SITES_ACROSS = 12
_WITHHELD = "withheld"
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
    if (own := study_tables.site_coefficients(final, by_site)) is not None:
        tables["site_coefficients"] = own
    write_tables(folder, tables, benchmark.synthetic)
    blocks: list[Block] = [_summary(final), *study_tables.cautions(final)]
    blocks += [Heading("The model"), *_model(folder, final, tables)]
    blocks += [Heading("How well it predicts"), *_validation(folder, final, tables["validation"])]
    blocks += [Heading("The patients"), *_left_out(final), _sites(final), _columns(final)]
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
    if final.statement:
        yield " ".join(final.statement)
    if final.coefficients is None:
        yield "It has no coefficients to show. The command fedbench predict applies it."
        return
    bases = "; ".join(f"{column} = {level}" for column, level in final.references.items())
    has_errors = tables["coefficients"]["se"].notna().any()
    yield (
        f"Coefficients are for one unit of their column{', with 95% Wald intervals' if has_errors else ''}."
        + (f" A level stands against its column's reference: {bases}." if bases else "")
    )
    for position, suffix, rows in _outputs(final, tables["coefficients"]):
        shown = _coefficients(final, rows).rename(columns={"term": f"term{suffix}"})
        yield Table(shown, f"The shared model{suffix}. coefficients.csv has every digit.")
        if len(drawn := rows[(rows["term"] != "intercept") & rows["se"].notna()]):
            study_plots.draw_terms(path := _picture(folder, "terms", position, suffix), final, drawn)
            most = f" It has the {study_plots.MOST_TERMS} clearest." if len(drawn) > study_plots.MOST_TERMS else ""
            yield Picture(path, f"A forest plot of the terms{suffix}. Measurements are per standard deviation.{most}")
    if "site_coefficients" in tables:
        yield "Each site's own version is in site_coefficients.csv. The command fedbench predict --site takes it."


def _coefficients(final: Final, rows: pd.DataFrame) -> pd.DataFrame:
    """One output's coefficients as text, without the columns that have no figure."""
    shown = pd.DataFrame({"term": [study_words.with_unit(final, term) for term in rows["term"]]})
    shown["coefficient"] = [_interval(row, 4) or "no estimate" for row in rows[["estimate", "low", "high"]].to_numpy()]
    shown["standard error"] = list(map(digits, rows["se"]))
    if ratio := study_tables.RATIOS.get(final.plan.benchmark.outcome.name):
        ratios = rows[[ratio, f"{ratio}_low", f"{ratio}_high"]].to_numpy()
        shown[ratio.replace("_", " ")] = [_interval(row, 4) for row in ratios]
    shown["p"] = ["<0.001" if p < 0.001 else fixed(p, 3) for p in rows["p"]]
    if "missing_information" in rows:
        shown["information lost to gaps"] = [_share(share, 0) for share in rows["missing_information"]]
    return shown.loc[:, (shown != "").any()]


def _share(share: float, decimals: int) -> str:
    return "" if np.isnan(share) else f"{share:.{decimals}%}"


def _count(count: float) -> str:
    return _WITHHELD if np.isnan(count) else f"{count:,.0f}"


def _validation(folder: Path, final: Final, table: pd.DataFrame) -> Iterator[Block]:
    synthetic, sites = final.plan.benchmark.synthetic, study_tables.judged(final)
    if final.left_out:
        some = "Each site was" if len(sites) == len(final.profiles) else f"{len(sites)} sites, drawn at random, were"
        yield (
            f"{some} left out in turn, and the other sites' model was judged on all its patients (internal-external "
            "validation)."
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
        "pooled on the logit scale, which is also that of their τ². The range at a new site is a prediction interval."
    )
    for position, suffix, rows in _outputs(final, table):
        by_site, summary = _by_site(rows)
        yield Table(summary, f"The sites together{suffix}.")
        yield Table(by_site, f"By site{suffix}. A blank cell is undefined, or withheld as it rests on a few patients.")
        study_plots.draw_sites(
            path := _picture(folder, "validation", position, suffix), f"By site{suffix}", rows, synthetic
        )
        yield Picture(path, f"A forest plot of the sites{suffix}, their summary, and the range expected at a new one.")
        if not (own := {site: one[position] for site, one in sites.items() if len(one[position].groups)}):
            continue
        path = _picture(folder, "calibration", position, suffix)
        study_plots.draw_calibration(path, f"Calibration{suffix}", own, synthetic)
        cox = " Both are a group's events, over those of as many average patients of its site."
        caption = f"Calibration{suffix}, in up to ten groups of patients, at up to {study_plots.MOST_PANELS} sites."
        yield Picture(path, caption + (cox if final.plan.benchmark.outcome.name == "survival" else ""))


def _by_site(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One output's validation as text: a table with a row for each site, and one with a row for each measure."""
    by_site, summaries = {}, []
    for measure, part in rows.groupby("measure", sort=False):
        sites, summary, new = (part[part["of"] == of] for of in study_tables.ROWS)
        by_site["site"] = list(sites["site"])
        by_site[study_plots.TITLES.get(measure, measure)] = list(
            map(_interval, sites[["estimate", "low", "high"]].to_numpy())
        )
        summary, new = summary.iloc[0], new.iloc[0]
        summaries.append(
            {
                "measure": study_plots.TITLES.get(measure, measure),
                "summary": _interval(summary[["estimate", "low", "high"]].to_numpy(float)),
                "range at a new site": " to ".join(digits(end, 3) for end in new[["low", "high"]].dropna()),
                "τ²": digits(summary["tau2"], 2),
                "I²": _share(summary["i2"], 0),
                "sites": _count(summary["sites"]),
            }
        )
    return pd.DataFrame(by_site), pd.DataFrame(summaries)


def _left_out(final: Final) -> Iterator[Block]:
    rows = counted(sum(final.dropped.values()), "row") if final.dropped else "no row"
    text, name = (
        f"The model was fitted to {study_words.fitted_to(final)}, and left out {rows}.",
        final.plan.benchmark.name,
    )
    if final.options.runtime != "local":
        text += (
            " Each site counts for itself the rows of its table that it could not use, such as those with no outcome."
        )
    elif not isinstance(final.plan.benchmark, Benchmark):
        text += f" The command fedbench info {name} tells whom the dataset itself excludes."
    yield text
    if not final.dropped:
        return
    reasons = pd.DataFrame({"reason": list(final.dropped), "rows": list(map(_count, final.dropped.values()))})
    yield Table(reasons, "The rows that were left out, in all sites together.")


def _sites(final: Final) -> Table:
    plan, outcome = final.plan, final.plan.benchmark.outcome
    sites = pd.DataFrame({"site": list(final.profiles)})
    sites["patients"] = [_count(final.site_patients[site]) for site in final.profiles]
    if final.rows != final.patients:
        sites["rows"] = [_count(own[0].patients) for own in final.profiles.values()]
    for position, name in enumerate(output_names(outcome) if outcome.name in study_tables.RATIOS else ()):
        events = [_count(final.apparent[site][position].events) for site in final.profiles]
        sites[f"events: {name}" if name else "events"] = events
    features = [own[: len(plan.columns)] for own in final.profiles.values()]
    sites["missing values"] = [_count(sum(one.patients - one.known for one in own)) for own in features]
    sites["columns it lacks"] = [sum(one.known == 0 for one in own) for own in features]
    caption = "Each site's patients. A column that a site lacks counts as missing there."
    return Table(sites, f"{caption} A figure that would tell of a few patients is withheld, here and below.")


def _columns(final: Final) -> Table:
    rows, across = [], len(final.profiles) <= _MOST_SITES_ACROSS
    columns = (*final.plan.columns, *study_words.outcome_columns(final.plan.benchmark))
    for position, (column, whole) in enumerate(zip(columns, final.pooled, strict=True)):
        own = [profiles[position] for profiles in final.profiles.values()]
        between = _share(description.share_between(own), 0)
        for number, level in enumerate(column.levels or ("",)):
            name = f"{column.name} = {level}" if level else study_words.with_unit(final, column.name)
            texts = [_described(one, number, bool(level)) for one in (whole, *(own if across else ()))]
            rows.append([name, _count(whole.patients - whole.known), between, *texts])
    titles = ["column", "missing", "between sites", "all sites", *(final.profiles if across else ())]
    return Table(
        pd.DataFrame(rows, columns=titles),
        "Means with standard deviations, or shares. Between sites is ω², the share of a column's variance that lies "
        "between the sites. sites.csv has each site's figures, with its missing values.",
    )


def _described(profile: description.ColumnProfile, level: int, is_share: bool) -> str:
    if profile.known == 0:
        return ""
    if np.isnan(mean := profile.means[level]):
        return _WITHHELD
    if is_share or is_indicator(profile):
        return _share(mean, 1)
    spread = digits(study_tables.standard_deviation(profile), 2)
    return digits(mean, 3) + (f" ({spread})" if spread else "")


def _sample_size(final: Final, table: pd.DataFrame) -> Table:
    shown = pd.DataFrame({"output": table["output"], "criterion": table["criterion"]})
    shown["patients needed"] = [f"{needed:,.0f}" if np.isfinite(needed) else "no number" for needed in table["needed"]]
    shown["patients"] = list(map(_count, table["patients"]))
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

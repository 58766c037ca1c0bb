"""The parts of a study's report on whom a model serves: decision curves, and performance by subgroup."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter
from scipy.special import expit, ndtri

from fedbench.final import subgroups
from fedbench.final.benefit import THRESHOLDS, treating_all
from fedbench.final.fit import Final
from fedbench.final.performance import discrimination_of, output_names
from fedbench.report import study_tables, study_words
from fedbench.report.figures import COLOURS, figure
from fedbench.report.numbers import fixed
from fedbench.report.page import Block, Heading, Picture, Table
from fedbench.report.study_plots import TITLES
from fedbench.report.study_survival import ALL_SITES
from fedbench.report.study_words import count, interval, percent, picture_path

_TABULATED = (0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)


def tables(final: Final) -> dict[str, pd.DataFrame]:
    return {"decision_curve": _decision_curves(final), "subgroups": _subgroups(final)}


def _decision_curves(final: Final) -> pd.DataFrame:
    """Return, for each output, the curve of all sites that have one, and then each one's."""
    parts = []
    for position, output in enumerate(output_names(final.plan.outcome)):
        each = {site: own[position] for site, own in study_tables.calibrated(final).items()}
        curves = [(site, one.patients, one.benefits) for site, one in each.items() if np.isfinite(one.benefits).all()]
        if curves:
            _, sizes, benefits = zip(*curves, strict=True)
            curves.insert(0, (ALL_SITES, sum(sizes), np.average(benefits, 0, sizes)))
        for site, size, own in curves:
            figures = {"threshold": THRESHOLDS, "net_benefit": own, "treat_all": treating_all(own[0])}
            parts.append(pd.DataFrame({"output": output, "site": site, "rows": int(size), **figures}))
    table = (
        pd.concat(parts, ignore_index=True).assign(model=study_words.judged_model(final)) if parts else pd.DataFrame()
    )
    return table if final.plan.outcome.shape else table.drop(columns="output", errors="ignore")


def _subgroups(final: Final) -> pd.DataFrame:
    rows, reach = [], ndtri(0.975) * np.array([0, -1, 1])
    for group in final.summaries.subgroups:
        if np.isnan(group.observed) or not (size := group.by_outcome.sum()):
            continue
        found = group.weighted / group.weight + reach / np.sqrt(group.weight) if group.weight else np.full(3, np.nan)
        names = {"column": final.plan.columns[group.column].name, "level": group.name, "mixed": group.is_mixed}
        sums = {"rows": int(size), "observed": group.observed, "expected": group.expected or np.nan}
        figures = zip(
            ("estimate", "low", "high"), expit(found) if subgroups.is_bounded(final.plan) else found, strict=True
        )
        rows.append(names | sums | {"measure": discrimination_of(final.plan.outcome), **dict(figures)})
    return pd.DataFrame(rows)


def blocks(folder: Path, final: Final, tables: Mapping[str, pd.DataFrame]) -> Iterator[Block]:
    if "decision_curve" in tables:
        yield from _decision_blocks(folder, final, tables["decision_curve"])
    if "subgroups" in tables:
        yield from _subgroup_blocks(final, tables["subgroups"])


def _decision_blocks(folder: Path, final: Final, table: pd.DataFrame) -> Iterator[Block]:
    by = study_words.by_the_horizon(final)
    yield Heading("Whether it helps decisions")
    text = (
        f"A decision curve shows the net benefit of treating the patients whose risk{by} reaches a threshold: the true "
        "positives, less the false ones weighted by the threshold's odds, as a share of all patients. The model helps "
        "where it lies above treating all and treating none."
    )
    text += f" Each site's risks are those of {study_words.model_words(table['model'][0])}."
    yield text + " Each site estimated its curve from its calibration groups." * (final.options.runtime != "local")
    for position, output in enumerate(output_names(final.plan.outcome)):
        if not len(own := (table[table["output"] == output] if output else table)[: len(THRESHOLDS)]):
            continue
        suffix, risk = f": {output}" * bool(output), own["treat_all"].iloc[0]
        # Past the last threshold at which the model helps there is nothing to see.
        helps = own["threshold"][own["net_benefit"] > 0.03 * risk].max()
        own = own[own["threshold"] <= 1.25 * np.nanmax([helps, risk, 0.02])]
        path = picture_path(folder, "decision_curve", position, output)
        _draw_decision_curve(path, f"Decision curve{by}{suffix}", own, final.plan.benchmark.synthetic)
        yield Picture(
            path,
            f"Net benefit{suffix}, in {count(own['rows'].iloc[0])} {study_words.rows_word(final)}.",
        )
        if not output:
            yield _thresholds(own[own["threshold"].isin(_TABULATED) & (own["threshold"] >= risk / 8)])


def _thresholds(own: pd.DataFrame) -> Table:
    spared = (own["net_benefit"] - own["treat_all"]) * (1 / own["threshold"] - 1)
    shown = {
        "risk threshold": [f"{100 * threshold:.3g}%" for threshold in own["threshold"]],
        "the model": [fixed(one, 3) for one in own["net_benefit"]],
        "treating all": [fixed(one, 3) for one in own["treat_all"]],
        "net treatments avoided in 100 patients": [fixed(100 * one, 1) for one in spared],
    }
    return Table(pd.DataFrame(shown), "Net benefit at some thresholds. Treatments avoided are against treating all.")


def _draw_decision_curve(path: Path, title: str, own: pd.DataFrame, synthetic: bool) -> None:
    with figure(path, title, (6, 3.6), synthetic=synthetic) as canvas:
        plot, top = canvas.subplots(), max(own["treat_all"].iloc[0], 1e-3)
        plot.plot("threshold", "net_benefit", data=own, color=COLOURS[0], linewidth=1.8, label="the model", zorder=3)
        plot.plot("threshold", "treat_all", "--", data=own, color=COLOURS[1], label="treat all")
        plot.axhline(0, color="black", linewidth=0.8, label="treat none")
        plot.set(xlim=(0, own["threshold"].max()), ylim=(-0.15 * top, 1.05 * top))
        plot.set(xlabel="threshold of risk", ylabel="net benefit")
        plot.xaxis.set_major_formatter(PercentFormatter(1))
        plot.legend()


def _subgroup_blocks(final: Final, table: pd.DataFrame) -> Iterator[Block]:
    yield Heading("How it predicts in subgroups")
    whose = study_words.model_words(study_words.judged_model(final) if final.published else "apparent")
    text = (
        f"These are figures of {whose} in the patients of all sites. Discrimination compares patients of one site, and "
        "is lower within a subgroup that a strong predictor defines."
    )
    fitted = " Where the model has a term for a subgroup, the fit itself makes its predictions nearly right on average."
    yield text + fitted * (not final.published)
    names = [study_words.subgroup_name(final, one.column, one.level, one.mixed) for one in table.itertuples()]
    shown, kind = (
        pd.DataFrame({"subgroup": names, study_words.rows_word(final): table["rows"].map(count)}),
        final.plan.outcome.name,
    )
    for title, name in (("observed", "observed"), ("predicted", "expected")):
        if kind == "survival":
            shown[f"{title} events"] = table[name].map(count)
        else:
            shown[title] = [
                percent(mean, 1) if kind == "binary" else study_words.aligned([mean])[0]
                for mean in table[name] / table["rows"]
            ]
    shown[TITLES.get(measure := table["measure"][0], measure)] = list(
        map(interval, table[["estimate", "low", "high"]].to_numpy())
    )
    caption = (
        f"The subgroups of up to {subgroups.MOST_COLUMNS} columns with up to {subgroups.MOST_LEVELS} levels. A "
        "number is split near its mean. Discrimination is the inverse-variance mean over the sites that have enough "
        "such patients, with its 95% interval. A subgroup that would show a small count is withheld."
    )
    yield Table(shown, caption + study_words.MIXED * bool(table["mixed"].any()))

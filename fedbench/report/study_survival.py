"""The parts of a study's report on time: follow-up, Kaplan-Meier curves, proportional hazards, and calibration."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from fedbench.final.fit import Final
from fedbench.final.life_table import LifeTable
from fedbench.report import study_tables, study_words
from fedbench.report.figures import COLOURS, figure
from fedbench.report.numbers import digits, fixed
from fedbench.report.page import Block, Heading, Picture, Table
from fedbench.report.study_plots import shortened
from fedbench.report.study_words import count, interval, p_value, percent

ALL_SITES, ALL_TERMS = "all sites", "all terms"
_MOST_CURVES = 6
# With fewer, a curve is mostly chance, and is not drawn.
_FEWEST_AT_RISK = 5


def _life_tables(final: Final) -> list[tuple[str, LifeTable]]:
    """Return that of all sites, and then each one's that has patients."""
    own = [*final.site_tables.items()] if len(final.site_tables) > 1 else []
    return [(name, table) for name, table in ((ALL_SITES, final.summaries.table), *own) if table.at_risk.any()]


def tables(final: Final) -> dict[str, pd.DataFrame]:
    if not (each := _life_tables(final)):
        return {}
    found = {
        "follow_up": pd.DataFrame([{"site": name, **_follow_up(table)} for name, table in each]),
        "kaplan_meier": pd.concat([_curve(name, table) for name, table in each], ignore_index=True),
        "calibration_at": _observed_over_expected(final),
    }
    if baseline := final.fitted.baselines.get(""):
        hazards = np.array(baseline.hazards)
        found["baseline"] = pd.DataFrame({"time": baseline.times, "hazard": hazards, "survival": np.exp(-hazards)})
    if trends := final.summaries.trends:
        figures = {"chi2": trends.chi2, "freedom": trends.freedom.astype(int), "p": trends.p, "change": trends.change}
        found["proportional_hazards"] = pd.DataFrame({"term": [*trends.terms, ALL_TERMS], **figures}).dropna(subset="p")
    return found


def _follow_up(table: LifeTable) -> dict[str, float]:
    risks = 1 - np.array([table.survival, *table.band[::-1]])[:, table.position]
    return {
        "rows": int(table.at_risk[0]),
        "events": int(table.events.sum()),
        "total_time": float((table.events + table.censored) @ table.times),
        "median_follow_up": table.median_follow_up,
        "median_survival": table.median_survival,
        "time": float(table.horizon),
        "at_risk": int(table.at_risk[table.position]),
        **dict(zip(("risk", "low", "high"), risks if table.end >= table.horizon else np.full(3, np.nan), strict=True)),
    }


def _curve(site: str, table: LifeTable) -> pd.DataFrame:
    figures = {"time": table.times, "at_risk": table.at_risk.astype(int), "survival": table.survival}
    return pd.DataFrame({"site": site, **figures, "low": table.band[0], "high": table.band[1]})[table.events > 0]


@np.errstate(all="ignore")
def _observed_over_expected(final: Final) -> pd.DataFrame:
    """Return the rows of `study_tables.validation` for the observed over the mean predicted risk by the horizon."""
    sites = {site: one.groups for site, (one,) in study_tables.calibrated(final).items() if len(one.groups)}
    if not sites:
        return pd.DataFrame()
    expected = np.array([np.average(groups[:, 1], 0, groups[:, 0]) for groups in sites.values()])
    observed, errors = np.transpose([final.site_tables[site].risk for site in sites])
    measure = study_tables.OBSERVED_OVER_EXPECTED
    table = pd.DataFrame(study_tables.pooled_rows(list(sites), observed / expected, errors / expected, measure))
    table = table.join(pd.DataFrame({"observed": observed, "expected": expected}))
    return table.assign(
        measure=measure, time=float(final.summaries.table.horizon), model=study_words.judged_model(final)
    )


def follow_up_blocks(folder: Path, final: Final, tables: Mapping[str, pd.DataFrame]) -> Iterator[Block]:
    if "follow_up" not in tables:
        return
    found, by = tables["follow_up"], study_words.by_the_horizon(final)
    yield Heading("Follow-up")
    if final.summaries.coarsened:
        yield (
            "So that no count is small, each site gave every few patients who are neighbours in time their mean time, "
            "rounded by at most 2.5%. The curves, the baseline hazard and calibration rest on those times."
        )
    if lacking := final.rows - found["rows"][0]:
        yield f"These figures lack {lacking:,} of the rows, as those would give a small count."
    shown = pd.DataFrame({name: found[name].map(count) for name in ("rows", "events")}).set_index(found["site"])
    unit = "" if (name := study_words.time_unit(final)) == "time" else f" ({name})"
    shown[f"total time{unit}"] = [digits(time) for time in found["total_time"]]
    for name in ("median_follow_up", "median_survival"):
        title = name.replace("_", " ", 1).replace("_", "-")
        shown[title + unit] = [digits(time) or "not reached" for time in found[name]]
    shown[f"risk{by}"] = list(map(_risk, found[["risk", "low", "high"]].to_numpy()))
    shown["at risk then"] = list(map(count, found["at_risk"]))
    yield Table(
        shown.reset_index().rename(columns={"rows": study_words.rows_word(final)}).iloc[[*range(1, len(shown)), 0]],
        "The median follow-up is the reverse Kaplan-Meier estimate. Intervals are 95%.",
        footer=int(len(shown) > 1),
    )
    curves = _life_tables(final)
    curves = [curves[0], *sorted(curves[1:], key=lambda pair: -pair[1].at_risk[0])[:_MOST_CURVES]]
    _draw_curves(path := folder / "kaplan_meier.svg", final, curves)
    sites = f"the {_MOST_CURVES} largest sites" if len(found) > len(curves) else "each site"
    yield Picture(
        path, f"Kaplan-Meier curves of all sites, with a 95% band, and of {sites}, while {_FEWEST_AT_RISK} are at risk."
    )


def _risk(figures: np.ndarray) -> str:
    risk, low, high = (percent(one, 1) for one in figures)
    return f"{risk} [{low}, {high}]" if risk else "not followed so long"


def _steps(table: LifeTable) -> np.ndarray:
    """Return (4, steps): the times, the curve and its band. A plot needs no more steps than it has pixels."""
    last = table.times[table.at_risk - table.events >= _FEWEST_AT_RISK].max(initial=0.0)
    at = np.unique(np.searchsorted(table.times, np.linspace(0, last, 600), "right"))
    return np.insert(np.array([table.times, table.survival, *table.band]), 0, [0, 1, 1, 1], 1)[:, at]


def _draw_curves(path: Path, final: Final, curves: list[tuple[str, LifeTable]]) -> None:
    steps, lines = [_steps(table) for _, table in curves], 0.3 + 0.19 * len(curves)
    end = steps[0][0, -1] or curves[0][1].end
    ticks = np.array([at for at in MaxNLocator(7, steps=[1, 2, 2.5, 5, 10]).tick_values(0, end) if 0 <= at <= end])
    with figure(path, "Kaplan-Meier curves", (7, 3.9 + lines), synthetic=final.plan.benchmark.synthetic) as canvas:
        plot, numbers = canvas.subplots(2, sharex=True, height_ratios=[3, lines])
        plot.fill_between(*steps[0][[0, 2, 3]], step="post", color="black", alpha=0.15, linewidth=0)
        plot.step(*steps[0][:2], where="post", color="black", linewidth=1.8, zorder=3)
        for own, colour in zip(steps[1:], COLOURS, strict=False):
            plot.step(*own[:2], where="post", color=colour, linewidth=1)
        for place, (_, table) in enumerate(curves):
            for time, left in zip(ticks, table.followed_to(ticks), strict=True):
                text = f"<{_FEWEST_AT_RISK}" if left < _FEWEST_AT_RISK else count(left)
                numbers.text(time, place, text, ha="center", va="center", fontsize=8, in_layout=False)
        plot.legend(plot.lines, [shortened(name) for name, _ in curves], fontsize=8)
        lowest = plot.get_ylim()[0]
        plot.set(xlim=(-0.04 * end, 1.04 * end), xticks=ticks, ylim=(lowest * (lowest > 0.5), 1.0))
        plot.set(xlabel=study_words.time_unit(final), ylabel="share free of the event")
        plot.tick_params(labelbottom=True)
        numbers.set_yticks(range(len(curves)), [shortened(name) for name, _ in curves], fontsize=8)
        numbers.set_ylim(len(curves) - 0.5, -0.5)
        numbers.set_title("number at risk", loc="left", fontsize=8)
        numbers.tick_params(length=0, labelbottom=False)
        numbers.spines[:].set_visible(False)


def assumption_blocks(final: Final, tables: Mapping[str, pd.DataFrame]) -> Iterator[Block]:
    if final.plan.outcome.name != "survival":
        return
    yield Heading("Whether hazards are proportional")
    if (found := tables.get("proportional_hazards")) is None:
        yield "There is no test, as it needs events at two times or more, and one row for each patient."
        return
    yield (
        "Grambsch and Therneau's test asks whether an effect changes over follow-up, on the Kaplan-Meier scale of "
        "time. If one does, its hazard ratio is an average, and calibration shows whether that matters to the risks."
    )
    terms = [study_words.with_unit(final, term) for term in found["term"]]
    shown = pd.DataFrame({"term": terms if len(found) > 1 else "the model's output"}, found.index)
    shown["χ²"], shown["degrees of freedom"] = found["chi2"].map(fixed), found["freedom"]
    shown["p"], caption = found["p"].map(p_value), "Of many terms, some have a small p by chance."
    if len(found) > 1:
        shown["change in the coefficient"] = found["change"].map(lambda change: digits(change, 2))
        caption += " The change is from early events to late ones."
    if final.errors and final.errors.missing_information is not None:
        caption += " Residuals are averaged over the imputed tables, so a term with many gaps is tested weakly."
    yield Table(shown, caption, footer=int(len(found) > 1 and terms[-1] == ALL_TERMS))


def calibration_blocks(final: Final, table: pd.DataFrame) -> Iterator[Block]:
    by = study_words.by_the_horizon(final)
    yield Heading(f"Calibration{by}")
    whose = study_words.model_words(table["model"][0])
    yield f"Each site's risks{by} are those of {whose}. `--at` chooses another time."
    shown = pd.DataFrame({"site": table["site"].where(table["of"] == study_tables.SITE, table["of"])})
    shown["observed risk"], shown["mean predicted risk"] = (
        table[name].map(lambda risk: percent(risk, 1)) for name in ("observed", "expected")
    )
    shown["observed over predicted"] = list(map(interval, table[["estimate", "low", "high"]].to_numpy(float)))
    caption = "A ratio above 1 means that the risks are too low. The summary and the range at a new site are as above."
    known = table["low"].notna() | table["observed"].notna()
    yield Table(shown[known], caption, footer=int((table["of"][known] != study_tables.SITE).sum()))

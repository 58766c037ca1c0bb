"""A final model's forest plots, of its terms and of its sites, and its calibration plots."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from fedbench.data.indicators import Indicators
from fedbench.final.fit import Final
from fedbench.final.performance import Performance
from fedbench.final.plausible import is_indicator
from fedbench.report.figures import COLOURS, figure
from fedbench.report.numbers import digits
from fedbench.report.study_tables import NEW_SITE, RATIOS, SITE, SUMMARY
from fedbench.report.study_words import has_the_papers_terms, with_unit

MOST_TERMS, MOST_PANELS = 40, 24
TITLES = {
    "auc": "AUC",
    "c_index": "C-index",
    "r2": "R²",
    "d2": "D²",
    "calibration_slope": "calibration slope",
    "calibration_intercept": "calibration intercept",
}
_IDEAL = {"calibration_slope": 1.0, "calibration_intercept": 0.0}
_STYLES = {SITE: (COLOURS[0], "s"), SUMMARY: (COLOURS[1], "D"), NEW_SITE: (COLOURS[1], "|")}


def shortened(name: str) -> str:
    return name if len(name) <= 40 else f"{name[:24]}…{name[-15:]}"


def draw_terms(path: Path, final: Final, table: pd.DataFrame) -> None:
    """A measurement is shown for a step of one standard deviation, since its own unit may be of any size."""
    outcome, pairs = final.plan.benchmark.outcome, zip(final.plan.columns, final.fitted.profiles, strict=True)
    steps = {column.name: math.sqrt(one.variance) for column, one in pairs if not (column.levels or is_indicator(one))}
    # A benchmark's own terms, such as a spline's, may share a column's name and not its meaning.
    known = final.formula or isinstance(final.plan.features, Indicators) or has_the_papers_terms(final)
    steps = steps if known else {}
    shown = table.nsmallest(MOST_TERMS, "p").sort_index()
    ratio = RATIOS.get(outcome.name)
    values = shown[["estimate", "low", "high"]].to_numpy() * np.array(
        [[steps.get(x, 1.0)] for x in shown["term"]]
    ).reshape(-1, 1)
    values = np.exp(values.clip(-7, 7)) if ratio else values
    labels = [
        shortened(with_unit(final, term)) + (f", per {digits(steps[term], 2)}" if term in steps else "")
        for term in shown["term"]
    ]
    size = (7, 1.3 + 0.25 * len(shown))
    with figure(path, "The model's terms", size, synthetic=final.plan.benchmark.synthetic) as canvas:
        plot, rows = canvas.subplots(), np.arange(len(shown))
        plot.hlines(rows, values[:, 1], values[:, 2], COLOURS[0])
        plot.plot(values[:, 0], rows, "s", color=COLOURS[0], markersize=4)
        plot.axvline(1 if ratio else 0, color="black", linewidth=0.6)
        plot.set_yticks(rows, labels)
        plot.set(
            ylim=(len(shown) - 0.4, -0.6), xlabel=f"{(ratio or 'change').replace('_', ' ')}, with its 95% interval"
        )
        if ratio:
            plot.set_xscale("log", base=2)
            label_ratios(plot.xaxis)


def label_ratios(axis: Axis) -> None:
    """Give a logarithmic axis plain numbers. Powers of 2 would leave a narrow range with the one tick at 1."""
    if np.ptp(np.log2(axis.get_view_interval())) < 3:
        axis.set_major_locator(MaxNLocator(6))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))
    axis.set_minor_formatter(NullFormatter())


def draw_sites(path: Path, title: str, table: pd.DataFrame, synthetic: bool) -> None:
    """`table` is the validation of one output."""
    parts = dict(list(table.groupby("measure", sort=False)))
    first = next(iter(parts.values()))
    with figure(path, title, (8, 1.4 + 0.25 * len(first)), synthetic=synthetic) as canvas:
        for plot, (measure, rows) in zip(canvas.subplots(1, len(parts), sharey=True), parts.items(), strict=True):
            for position, row in enumerate(rows.itertuples()):
                colour, marker = _STYLES[row.of]
                plot.plot([row.low, row.high], [position] * 2, ":" if row.of == NEW_SITE else "-", color=colour)
                plot.plot(row.estimate, position, marker, color=colour, markersize=4)
            if measure in _IDEAL:
                plot.axvline(_IDEAL[measure], color="black", linewidth=0.6)
            plot.set_xlabel(TITLES.get(measure, measure))
            _keep_to_the_estimates(plot, rows["estimate"].dropna())
        plot.set_yticks(range(len(first)), [shortened(row.site or row.of) for row in first.itertuples()])
        plot.set_ylim(len(first) - 0.4, -0.6)


def _keep_to_the_estimates(plot: Axes, estimates: pd.Series) -> None:
    """One tiny site's interval would squeeze all the others."""
    if len(estimates) > 2 and (reach := estimates.max() - estimates.min()):
        left, right = plot.get_xlim()
        plot.set_xlim(max(left, estimates.min() - 2 * reach), min(right, estimates.max() + 2 * reach))


def draw_calibration(path: Path, title: str, sites: Mapping[str, Performance], synthetic: bool) -> None:
    shown = sorted(sites, key=lambda site: -sites[site].patients)[:MOST_PANELS]
    columns = min(max(len(shown), 2), 4)
    lines = max(math.ceil(len(shown) / columns), 1)
    with figure(path, title, (2 * columns, 0.7 + 2 * lines), synthetic=synthetic) as canvas:
        for position, site in enumerate(shown):
            _, predicted, observed, errors = sites[site].groups.T
            plot = canvas.add_subplot(lines, columns, position + 1, title=shortened(site)[:24])
            plot.errorbar(predicted, observed, 1.96 * errors, fmt="o", markersize=3, linewidth=0.8)
            ends = [min(*plot.get_xlim(), *plot.get_ylim()), max(*plot.get_xlim(), *plot.get_ylim())]
            plot.plot(ends, ends, color="black", linewidth=0.6)
            plot.set(xlim=ends, ylim=ends)
        canvas.supxlabel("predicted")
        canvas.supylabel("observed")

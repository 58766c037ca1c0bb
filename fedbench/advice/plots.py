"""The page's four plots. Each option keeps its colour in all of them."""

from pathlib import Path

import numpy as np
from matplotlib.ticker import NullLocator

from fedbench.advice.assessment import LEARNING, THRESHOLDS, Assessment
from fedbench.advice.groups import risk_groups
from fedbench.advice.rule import FREE_RIDE, MARGIN, TITLES
from fedbench.columns import LABEL
from fedbench.metrics.clinical import net_benefit_of_all
from fedbench.report.figures import COLOURS, figure

_COLOURS = dict(zip(TITLES, (COLOURS[at] for at in (6, 4, 3, 1, 5, 0)), strict=True))


def draw_differences(path: Path, assessment: Assessment, best: str, synthetic: bool) -> None:
    others = [option for option in TITLES if option != best]
    with figure(path, f"Each option against {TITLES[best]}", (9, 2.8), synthetic=synthetic) as canvas:
        plots = canvas.subplots(1, 2, sharey=True)
        labels = {"brier": "Brier score × 100: left is better", "auc": "AUC × 100: right is better"}
        for plot, (metric, label) in zip(plots, labels.items(), strict=True):
            for position, option in enumerate(others):
                gap = assessment.difference(option, best, metric)
                plot.plot([100 * gap.low, 100 * gap.high], [position] * 2, color=_COLOURS[option])
                plot.plot(100 * gap.estimate, position, "o", color=_COLOURS[option])
            plot.axvline(0, color="black", linewidth=0.6)
            plot.set_xlabel(label)
        plots[0].axvspan(0, 100 * MARGIN, color="#eeeeee", zorder=0)
        plots[0].set_yticks(range(len(others)), [TITLES[option] for option in others])
        plots[0].set_ylim(len(others) - 0.5, -0.5)


def draw_learning_curve(path: Path, assessment: Assessment, synthetic: bool) -> None:
    sizes = assessment.sizes
    with figure(path, "Learning curve", (10, 4.2), synthetic=synthetic) as canvas:
        error, ranking = canvas.subplots(1, 2)
        for option, title in TITLES.items():
            style = {"color": _COLOURS[option], "marker": "." if option in LEARNING else ""}
            style["linestyle"] = "-" if option in LEARNING else "--"
            gaps = [assessment.difference(option, FREE_RIDE, "brier", size) for size in sizes]
            mean, low, high = 100 * np.array([(gap.estimate, gap.low, gap.high) for gap in gaps]).T
            error.plot(sizes, mean, label=title, **style)
            if option in LEARNING:
                error.fill_between(sizes, low, high, color=_COLOURS[option], alpha=0.12, linewidth=0)
            ranking.plot(sizes, [100 * assessment.mean(option, "auc", size) for size in sizes], **style)
        # A model from ten patients is so poor that, shown whole, it would flatten every other curve.
        ends = [100 * assessment.difference(option, FREE_RIDE, "brier").estimate for option in TITLES]
        reach = max(max(ends) - min(ends), 1.0)
        error.set(ylim=(min(ends) - 0.5 * reach, max(ends) + 1.5 * reach))
        error.set_ylabel("Brier × 100, less free-riding's: lower is better")
        ranking.set_ylabel("AUC × 100: higher is better")
        for plot in (error, ranking):
            plot.set(xscale="log", xlabel="your training patients")
            plot.set_xticks(sizes, [f"{size:,}" for size in sizes])
            plot.xaxis.set_minor_locator(NullLocator())
        canvas.legend(loc="outside lower center", ncols=3)


def draw_calibration(path: Path, assessment: Assessment, synthetic: bool) -> None:
    labels = assessment.patients[LABEL].to_numpy()
    with figure(path, "Calibration", (9, 5.4), synthetic=synthetic) as canvas:
        plots = canvas.subplots(2, 3, sharex=True, sharey=True)
        for plot, (option, title) in zip(plots.flat, TITLES.items(), strict=True):
            groups = risk_groups(assessment.held_out_logits[option], labels)
            reach = 196 * np.sqrt(groups["observed"] * (1 - groups["observed"]) / groups["patients"])
            plot.plot([0, 100], [0, 100], ":", color="black", linewidth=0.8)
            plot.errorbar(100 * groups["predicted"], 100 * groups["observed"], reach, fmt=".-", color=_COLOURS[option])
            plot.set(title=title, xlim=(0, 100), ylim=(0, 100))
        canvas.supxlabel("predicted risk, %", fontsize=9)
        canvas.supylabel("significant cancer found, %", fontsize=9)


def draw_decision_curve(path: Path, assessment: Assessment, synthetic: bool) -> None:
    prevalence = np.array(assessment.mean(FREE_RIDE, "prevalence"))
    with figure(path, "Decision curve", (9, 4), synthetic=synthetic) as canvas:
        plot = canvas.subplots()
        for option, title in TITLES.items():
            benefit = [100 * assessment.mean(option, f"net_benefit_{percent}") for percent in THRESHOLDS]
            plot.plot(THRESHOLDS, benefit, "-" if option in LEARNING else "--", color=_COLOURS[option], label=title)
        everyone = [100 * net_benefit_of_all(prevalence, percent / 100) for percent in THRESHOLDS]
        plot.plot(THRESHOLDS, everyone, ":", color="black", label="biopsy everyone")
        plot.axhline(0, color="black", linewidth=0.6, label="biopsy no one")
        plot.set(xlabel="risk from which you would biopsy, %", ylabel="net benefit per 100 patients")
        plot.set_ylim(-10 * prevalence, 105 * prevalence)
        canvas.legend(loc="outside right center")

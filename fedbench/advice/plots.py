"""The page's four plots. Each option keeps its colour in all of them."""

import math
from pathlib import Path

import numpy as np
from matplotlib.ticker import NullLocator

from fedbench.advice.assessment import HOSPITAL, LEARNING, MIN_GROUP, THRESHOLDS, Assessment
from fedbench.advice.rule import FREE_RIDE, TITLES
from fedbench.advice.wording import measure
from fedbench.final.performance import calibration_groups
from fedbench.metrics.clinical import net_benefit_of_all
from fedbench.report.figures import COLOURS, figure

_COLOURS = dict(zip(TITLES, (COLOURS[at] for at in (6, 4, 3, 1, 2, 5, 0)), strict=True))


def draw_differences(path: Path, assessment: Assessment, synthetic: bool) -> None:
    verdict = assessment.verdict()
    others = [option for option in assessment.titles if option != verdict.choice]
    with figure(path, f"Each option against {TITLES[verdict.choice]}", (8, 2.8), synthetic=synthetic) as canvas:
        for number, plot in enumerate(canvas.subplots(1, 2, sharey=True)):
            metric = assessment.outcome.metric(name := assessment.metrics[number])
            for position, option in enumerate(others):
                gap = assessment.difference(option, verdict.choice, name)
                plot.plot([metric.factor * gap.low, metric.factor * gap.high], [position] * 2, color=_COLOURS[option])
                plot.plot(metric.factor * gap.estimate, position, "o", color=_COLOURS[option])
            plot.axvline(0, color="black", linewidth=0.6)
            plot.set_xlabel(f"{measure(assessment, number)}: {'left' if metric.sign < 0 else 'right'} is better")
            if not number:
                plot.axvspan(0, metric.factor * verdict.margin, color="#eeeeee", zorder=0)
        plot.set_yticks(range(len(others)), [TITLES[option] for option in others])
        plot.set_ylim(len(others) - 0.5, -0.5)


def draw_learning_curve(path: Path, assessment: Assessment, synthetic: bool) -> None:
    sizes, (loss, other) = assessment.sizes, assessment.metrics[:2]
    factor, second = assessment.outcome.metric(loss).factor, assessment.outcome.metric(other)
    with figure(path, "Learning curve", (8, 4.2), synthetic=synthetic) as canvas:
        error, ranking = canvas.subplots(1, 2)
        for option, title in assessment.titles.items():
            style = {"color": _COLOURS[option], "marker": "." if option in LEARNING else ""}
            style["linestyle"] = "-" if option in LEARNING else "--"
            gaps = [assessment.difference(option, FREE_RIDE, loss, size) for size in sizes]
            mean, low, high = factor * np.array([(gap.estimate, gap.low, gap.high) for gap in gaps]).T
            error.plot(sizes, mean, label=title, **style)
            if option in LEARNING:
                error.fill_between(sizes, low, high, color=_COLOURS[option], alpha=0.12, linewidth=0)
            ranking.plot(sizes, [second.factor * assessment.mean(option, other, size) for size in sizes], **style)
        # A model from ten patients is so poor that, shown whole, it would flatten every other curve.
        ends = [factor * assessment.difference(option, FREE_RIDE, loss).estimate for option in assessment.titles]
        reach = max(max(ends) - min(ends), 2 * factor * assessment.verdict().margin)
        error.set(ylim=(min(ends) - 0.5 * reach, max(ends) + 1.5 * reach))
        error.set_ylabel(f"{measure(assessment)}, less free-riding's: lower is better")
        ranking.set_ylabel(f"{measure(assessment, 1)}: {second.better} is better")
        for plot in (error, ranking):
            plot.set(xscale="log", xlabel="your training patients")
            plot.set_xticks(sizes, [f"{size:,}" for size in sizes])
            plot.xaxis.set_minor_locator(NullLocator())
        canvas.legend(loc="outside lower center", ncols=3)


def draw_calibration(path: Path, assessment: Assessment, synthetic: bool) -> None:
    """Draw each option's calibration, for an outcome with one output."""
    columns = math.ceil(len(assessment.titles) / 2)
    with figure(path, "Calibration", (8, 4.8), synthetic=synthetic) as canvas:
        plots = list(canvas.subplots(2, columns, sharex=True, sharey=True).flat)
        for plot, (option, title) in zip(plots, assessment.titles.items(), strict=False):
            outputs, targets = assessment.held_out_outputs[option], assessment.targets[HOSPITAL]
            _, predicted, observed, errors = calibration_groups(assessment.outcome, outputs, targets, MIN_GROUP).T
            plot.errorbar(predicted, observed, 1.96 * errors, fmt=".-", color=_COLOURS[option])
            plot.axline((predicted[0], predicted[0]), slope=1, linestyle=":", color="black", linewidth=0.8)
            plot.set_title(title, fontsize=9)
        for spare in plots[len(assessment.titles) :]:
            spare.remove()
        canvas.supxlabel("predicted", fontsize=9)
        canvas.supylabel("observed", fontsize=9)


def draw_decision_curve(path: Path, assessment: Assessment, synthetic: bool) -> None:
    prevalence, act = (
        np.array(assessment.mean(FREE_RIDE, "prevalence")),
        "biopsy" if assessment.is_prostate else "treat",
    )
    with figure(path, "Decision curve", (8, 4), synthetic=synthetic) as canvas:
        plot = canvas.subplots()
        for option, title in assessment.titles.items():
            benefit = [100 * assessment.mean(option, f"net_benefit_{percent}") for percent in THRESHOLDS]
            plot.plot(THRESHOLDS, benefit, "-" if option in LEARNING else "--", color=_COLOURS[option], label=title)
        everyone = [100 * net_benefit_of_all(prevalence, percent / 100) for percent in THRESHOLDS]
        plot.plot(THRESHOLDS, everyone, ":", color="black", label=f"{act} everyone")
        plot.axhline(0, color="black", linewidth=0.6, label=f"{act} no one")
        plot.set(xlabel=f"risk from which you would {act}, %", ylabel="net benefit per 100 patients")
        plot.set_ylim(-10 * prevalence, 105 * prevalence)
        canvas.legend(loc="outside right center")

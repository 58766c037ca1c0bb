"""The page of advice. It holds figures about groups, and no patient's row or cell."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from fedbench.advice import plots, wording
from fedbench.advice.assessment import MIN_GROUP, REPEATS, Assessment
from fedbench.advice.groups import profiles
from fedbench.advice.rule import MARGIN, TITLES
from fedbench.columns import LABEL
from fedbench.datasets.harmonize import Report
from fedbench.metrics.calibration import calibration_intercept, calibration_slope
from fedbench.report.numbers import fixed, with_interval
from fedbench.report.page import Block, Heading, Picture, Table, write_page

TITLE = "Should your hospital join?"


def comparison(assessment: Assessment) -> pd.DataFrame:
    """Each option against the one with the best Brier score, as text."""
    verdict = assessment.verdict()
    rows = []
    for option, title in TITLES.items():
        row = {"option": title, "standing": verdict.standing(option)}
        for metric, name in (("brier", "Brier"), ("auc", "AUC")):
            gap = with_interval(assessment.difference(option, verdict.best, metric), 100)
            row[name] = fixed(100 * assessment.mean(option, metric))
            row[f"{name} difference"] = "reference" if option == verdict.best else gap
        rows.append(row)
    return pd.DataFrame(rows)


def write_advice(folder: Path, assessment: Assessment, model: pd.DataFrame, report: Report, synthetic: bool) -> None:
    verdict = assessment.verdict()
    pictures = {name: folder / f"{name}.png" for name in ("differences", "learning-curve", "calibration", "decisions")}
    plots.draw_differences(pictures["differences"], assessment, verdict.best, synthetic)
    plots.draw_learning_curve(pictures["learning-curve"], assessment, synthetic)
    plots.draw_calibration(pictures["calibration"], assessment, synthetic)
    plots.draw_decision_curve(pictures["decisions"], assessment, synthetic)
    training = assessment.sizes[-1]
    blocks: list[Block] = [
        wording.DISCLAIMER,
        Heading(wording.headline(verdict)),
        wording.reasons(assessment),
        wording.company(assessment),
        Heading("The options, on your own patients"),
        Table(
            comparison(assessment).assign(meaning=[wording.MEANINGS[option] for option in TITLES]),
            f"Means × 100 over {REPEATS} random splits into {training:,} training and "
            f"{len(assessment.patients) - training:,} test patients. A lower Brier score is better, and a higher AUC. "
            "Differences are from the option with the best Brier score. They are paired, with 95% "
            f"{assessment.benchmark.uncertainty.description}.",
        ),
        Picture(pictures["differences"], f"Paired 95% intervals. The grey band is the margin of {100 * MARGIN:g}."),
        wording.RULE,
        *_ruled_out(assessment),
        Heading("How the answer depends on your size"),
        wording.turning_points(assessment),
        Picture(
            pictures["learning-curve"],
            "Your hospital trains on fewer patients, and is scored on the same test patients. Bands are paired 95% "
            "intervals. Dashed options learn nothing from your patients.",
        ),
        Table(_by_size(assessment), "The rule at each size, with each option's Brier score × 100."),
        Heading("Are the predicted risks right?"),
        Picture(
            pictures["calibration"],
            "Patients are grouped by the risk that they got when held out. Points on the diagonal are right; bars are "
            f"approximate 95% intervals. Each group has at least {MIN_GROUP} patients of each outcome.",
        ),
        Table(
            _calibration(assessment),
            "An intercept of 0 is ideal; below 0, risks are too high. A slope of 1 is ideal; below 1, they are too "
            "extreme.",
        ),
        Heading("What would it do for biopsy decisions?"),
        Picture(
            pictures["decisions"],
            "Net benefit is cancers found, less needless biopsies weighted by the threshold's odds. Higher is better.",
        ),
        Heading("How your patients differ"),
        wording.differences(assessment),
        Table(
            profiles(assessment),
            f"Age is a mean; PSA and volume are geometric means. A PI-RADS score with fewer than {MIN_GROUP} of your "
            "patients is joined to its neighbour.",
        ),
        Heading(f"The {'chosen' if verdict.decided else 'provisional'} model: {TITLES[verdict.choice]}"),
        "Multiply each coefficient by its term, and add them up as z. The risk is 1 / (1 + exp(−z)). A model that "
        "learns from your patients is fitted here on all of them. coefficients.csv has every digit.",
        Table(model.assign(coefficient=[f"{value:.6g}" for value in model["coefficient"]])),
        Heading("Your file"),
        f"{report.patients:,} patients were used. Everything was computed on your machine, and this page holds no "
        "patient's row. Its figures carry no formal guarantee of privacy, so share it as you would a paper's tables.",
        *_reading(report),
    ]
    write_page(folder / "report.html", TITLE, blocks, synthetic=synthetic)


def _ruled_out(assessment: Assessment) -> Iterator[Table]:
    rows = [
        (TITLES[option], TITLES[rival], with_interval(assessment.difference(option, rival, "brier"), 100))
        for option, rival in assessment.verdict().beaten_by.items()
    ]
    if rows:
        yield Table(pd.DataFrame(rows, columns=["ruled out", "most clearly beaten by", "Brier difference"]))


def _by_size(assessment: Assessment) -> pd.DataFrame:
    rows = []
    for size in assessment.sizes:
        verdict = assessment.verdict(size)
        scores = {title: fixed(100 * assessment.mean(option, "brier", size)) for option, title in TITLES.items()}
        rows.append({"training patients": f"{size:,}", "answer": wording.answer(verdict)} | scores)
    return pd.DataFrame(rows)


def _calibration(assessment: Assessment) -> pd.DataFrame:
    logits = np.array([assessment.held_out_logits[option] for option in TITLES])
    labels = np.tile(assessment.patients[LABEL].to_numpy(np.uint8), (len(logits), 1))
    figures = {"intercept": calibration_intercept(logits, labels), "slope": calibration_slope(logits, labels)}
    return pd.DataFrame({"option": TITLES.values()} | {name: map(fixed, values) for name, values in figures.items()})


def _reading(report: Report) -> Iterator[Table]:
    """Only counts: the report's text and its frame quote patients' cells."""
    rows = [
        (action, reason, f"{count:,}" if count >= MIN_GROUP else f"fewer than {MIN_GROUP}")
        for action in ("dropped", "merged", "changed", "kept")
        for reason, count in report.counts(action).items()
    ]
    if rows:
        yield Table(pd.DataFrame(rows, columns=["action", "why", "rows"]), "fedbench harmonize lists these rows.")

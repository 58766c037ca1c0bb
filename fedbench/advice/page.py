"""The page of advice. It holds figures about groups, and no patient's row or cell."""

from collections.abc import Iterator
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd

from fedbench.advice import plots, wording
from fedbench.advice.assessment import HOSPITAL, MIN_GROUP, REPEATS, UNCERTAINTY, Assessment
from fedbench.advice.groups import profiles
from fedbench.advice.rule import MARGIN, TITLES
from fedbench.metrics.calibration import calibration_intercept, calibration_slope
from fedbench.reading.report import Report
from fedbench.report.numbers import fixed, with_interval
from fedbench.report.page import Block, Heading, Picture, Table, Text, write_page

_ACTIONS = {
    "dropped": "left out",
    "merged": "joined to another row",
    "changed": "corrected",
    "kept": "kept, with a doubt",
}
_OUTPUTS = {
    "binary": "The risk is 1 / (1 + exp(−z)).",
    "labels": "Each label's risk is 1 / (1 + exp(−z)).",
    "classes": "Each class's probability is its exp(z), over the sum for all classes.",
    "number": "That is the prediction.",
    "survival": "exp(z) is the hazard, relative to that of an average patient of the other hospitals.",
}


def comparison(assessment: Assessment) -> pd.DataFrame:
    """Each option against the recommended one, as text."""
    verdict, (loss, other), rows = assessment.verdict(), assessment.metrics[:2], []
    factor, decimals = assessment.outcome.metric(loss).factor, wording.decimals(assessment, loss)
    standings = dict.fromkeys(verdict.equals, "as good as equal") | {verdict.choice: "recommended"}
    for option, title in assessment.titles.items():
        gaps = {
            "expected difference": wording.score(assessment, loss, verdict.expected[option], signed=True),
            "measured difference": with_interval(assessment.difference(option, verdict.choice, loss), factor, decimals),
        }
        rows.append(
            {
                "option": title,
                "standing": standings.get(option) or verdict.standing(option),
                f"within {MARGIN:.0%} of the best": wording.chance(verdict.close[option]),
                wording.measure(assessment): wording.score(assessment, loss, assessment.mean(option, loss)),
                **(dict.fromkeys(gaps, "") if option == verdict.choice else gaps),
                wording.measure(assessment, 1): wording.score(assessment, other, assessment.mean(option, other)),
            }
        )
    return pd.DataFrame(rows)


def write_advice(
    folder: Path, assessment: Assessment, model: pd.DataFrame, report: Report, hospital: str | None, synthetic: bool
) -> None:
    verdict, training = assessment.verdict(), assessment.sizes[-1]
    plots.draw_differences(folder / "differences.png", assessment, synthetic)
    plots.draw_learning_curve(folder / "learning-curve.png", assessment, synthetic)
    blocks: list[Block] = [
        f"Written on {date.today()}, for {hospital or 'the hospital that gave the file'}. {wording.DISCLAIMER}",
        Heading(wording.headline(verdict)),
        Text(wording.answer(verdict), lead=True),
        *wording.reasons(assessment),
        Heading("What this rests on"),
        f"Your file has {_count(report.rows_read)} rows, which gave {report.patients:,} patients. "
        + wording.company(assessment),
        *_reading(report),
        Heading("The options, on your own patients"),
        *(f"{title[0].upper()}{title[1:]}: {wording.MEANINGS[option]}" for option, title in assessment.titles.items()),
        Table(
            comparison(assessment),
            f"Means over {REPEATS} random splits into {training:,} training and "
            f"{len(assessment.patients) - training:,} test patients. Both differences are in "
            f"{wording.measure(assessment)}, from the recommended option. The measured one is paired, with 95% "
            f"{UNCERTAINTY.description}. The expected one, which the advice quotes, weighs it against what holds at "
            "most hospitals, by the rule below.",
            marked=[list(assessment.titles).index(verdict.choice)],
        ),
        Picture(folder / "differences.png", f"The measured differences. The grey band is a loss of {MARGIN:.0%}."),
        wording.RULE,
        Heading("How the answer depends on your size"),
        wording.turning_points(assessment),
        Picture(
            folder / "learning-curve.png",
            "Your hospital trains on fewer patients, and is scored on the same test patients. Bands are paired 95% "
            "intervals. Dashed options learn nothing from your patients.",
        ),
        Table(_by_size(assessment), f"The rule at each size, with each option's {wording.measure(assessment)}."),
        *_calibration(folder, assessment, synthetic),
        Heading("How your patients differ"),
        wording.differences(assessment),
        Table(
            profiles(assessment),
            f"Age is a mean; PSA and volume are geometric means. A PI-RADS score with fewer than {MIN_GROUP} of your "
            "patients is joined to its neighbour."
            if assessment.is_prostate
            else f"Means with standard deviations, or shares. A column with a group under {MIN_GROUP} is left out.",
        ),
        Heading(f"The model: {TITLES[verdict.choice]}"),
        f"Multiply each coefficient by its term, and add them up as z. {_OUTPUTS[assessment.outcome.name]} A model "
        "that learns from your patients is fitted here on all of them. `coefficients.csv` has every digit.",
        Table(model.assign(coefficient=[f"{value:.6g}" for value in model["coefficient"]])),
        "Everything was computed on your machine, and this page holds no patient's row. Its figures carry no formal "
        "guarantee of privacy, so share it as you would a paper's tables.",
    ]
    write_page(folder / "report.html", f"Should {hospital or 'your hospital'} join?", blocks, synthetic=synthetic)


def _by_size(assessment: Assessment) -> pd.DataFrame:
    rows, loss = [], assessment.metrics[0]
    for size in assessment.sizes:
        row = {"training patients": f"{size:,}", "answer": TITLES[assessment.verdict(size).choice]}
        means = {title: assessment.mean(option, loss, size) for option, title in assessment.titles.items()}
        rows.append(row | {title: wording.score(assessment, loss, mean) for title, mean in means.items()})
    return pd.DataFrame(rows)


def _calibration(folder: Path, assessment: Assessment, synthetic: bool) -> Iterator[Block]:
    if assessment.outcome.shape:
        return
    plots.draw_calibration(folder / "calibration.png", assessment, synthetic)
    yield Heading("Are the predictions right?")
    yield Picture(
        folder / "calibration.png",
        "Patients are grouped by what was predicted for them when held out. Points on the diagonal are right; bars are "
        f"approximate 95% intervals. Each group has at least {MIN_GROUP} patients of each outcome.",
    )
    if assessment.outcome.name != "binary":
        return
    logits = np.array([assessment.held_out_outputs[option] for option in assessment.titles])
    labels = np.tile(assessment.targets[HOSPITAL], (len(logits), 1))
    figures = {"intercept": calibration_intercept(logits, labels), "slope": calibration_slope(logits, labels)}
    yield Table(
        pd.DataFrame({"option": assessment.titles.values()} | {name: map(fixed, one) for name, one in figures.items()}),
        "An intercept of 0 is ideal; below 0, risks are too high. A slope of 1 is ideal; below 1, too extreme.",
    )
    plots.draw_decision_curve(folder / "decisions.png", assessment, synthetic)
    yield Heading("What would it do for decisions?")
    yield Picture(
        folder / "decisions.png",
        "Net benefit is the cases found, less the needless interventions weighted by the threshold's odds. Higher is "
        "better.",
    )


def _count(count: int) -> str:
    return f"{count:,}" if count >= MIN_GROUP else f"fewer than {MIN_GROUP}"


def _reading(report: Report) -> Iterator[Table]:
    """Yield a table of the rows that reading dropped or changed. It has only counts, since the report quotes cells."""
    rows = [
        (_count(count), said, reason)
        for action, said in _ACTIONS.items()
        for reason, count in report.counts(action).items()  # type: ignore[arg-type]
    ]
    if rows:
        yield Table(
            pd.DataFrame(rows, columns=["rows", "were", "because of"]), "The command lists these rows as it runs."
        )

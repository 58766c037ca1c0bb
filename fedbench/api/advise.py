"""Advice for one hospital: train alone, join, or use a model that others made."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import pandas as pd

from fedbench import benchmarks
from fedbench.advice import page, wording
from fedbench.advice.assessment import REPEATS, Assessment
from fedbench.advice.coefficients import coefficients
from fedbench.advice.rule import FREE_RIDE, TITLES
from fedbench.datasets.harmonize import harmonize
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.errors import unknown_name
from fedbench.files import write_json, write_text
from fedbench.outputs import check_output, output_folder
from fedbench.progress import log
from fedbench.report.notebook import fragment
from fedbench.report.page import Heading
from fedbench.report.tables import render
from fedbench.version import __version__

FORMAT = 1
COHORTS = ("prostate", "prostate-19", "prostate-synthetic")


@dataclass(frozen=True, repr=False, eq=False)
class Advice:
    """The options are `free-ride`, `ettala`, `noh`, `alone`, `join` and `personalize`."""

    recommendation: str | None
    """None if the data cannot tell."""
    remaining: tuple[str, ...]
    """The options that are not ruled out, least effort first."""
    coefficients: pd.DataFrame
    """The recommended model or, if the data cannot tell, the one with the best mean score."""
    learning_curve: pd.DataFrame
    """Each option's scores at each training size, from 0 to 1."""
    left_out: tuple[str, ...]
    """Cohorts that hold the file's patients."""
    page: Path | None
    _headline: str
    _paragraphs: tuple[str, ...]
    _comparison: pd.DataFrame

    def __repr__(self) -> str:
        paragraphs = [textwrap.fill(text, 110) for text in self._paragraphs]
        return "\n\n".join([self._headline, *paragraphs, render(self._comparison)])

    def _repr_html_(self) -> str:
        return fragment(Heading(self._headline), *self._paragraphs, self._comparison)


def advise(
    file: str | Path,
    out: str | Path | None = None,
    *,
    cohorts: str = "prostate",
    synthetic: bool = False,
    seed: int | None = None,
    overwrite: bool = False,
    **reading: Any,
) -> Advice:
    """Compare the options on the patients in `file`, and write `report.html` and the model into `out` if it is given.

    `cohorts` names the other hospitals. `synthetic` says that the file is generated, and labels the output so, as do
    synthetic cohorts. `reading` goes to `harmonize`: `mapping`, `fill_median`, `sheet`, `encoding` and `decimal`.
    """
    if cohorts not in COHORTS:
        raise unknown_name("cohorts", cohorts, COHORTS)
    if out is not None:
        check_output(Path(out), overwrite)
    patients, report = harmonize(file, "prostate", **reading)
    log.info("%s", report)
    others = cast(TabularBenchmark, benchmarks.get(cohorts))
    assessment = Assessment(patients, others, others.seed if seed is None else seed)
    synthetic, verdict = synthetic or others.synthetic, assessment.verdict()
    data = "synthetic" if synthetic else "real"
    advice = Advice(
        recommendation=verdict.choice if verdict.decided else None,
        remaining=verdict.remaining,
        coefficients=coefficients(assessment, verdict.choice).assign(option=verdict.choice, data=data),
        learning_curve=_learning_curve(assessment).assign(data=data),
        left_out=tuple(assessment.left_out),
        page=None if out is None else Path(out) / "report.html",
        _headline=wording.headline(verdict) + (" (synthetic data)" if synthetic else ""),
        _paragraphs=(wording.reasons(assessment), wording.company(assessment), wording.DISCLAIMER),
        _comparison=page.comparison(assessment),
    )
    if out is not None:
        with output_folder(Path(out), overwrite) as folder:
            page.write_advice(
                folder, assessment, advice.coefficients.drop(columns=["option", "data"]), report, synthetic
            )
            write_text(folder / "coefficients.csv", render(advice.coefficients, "csv"))
            write_text(folder / "learning-curve.csv", render(advice.learning_curve, "csv"))
            found = {name: getattr(advice, name) for name in ("recommendation", "remaining", "left_out")}
            method = {
                "cohorts": cohorts,
                "patients": len(patients),
                "seed": assessment.options.seed,
                "repeats": REPEATS,
            }
            stamp = {"format": FORMAT, "fedbench": __version__, "data": data, "notice": wording.DISCLAIMER}
            write_json(folder / "advice.json", stamp | found | method)
    return advice


def _learning_curve(assessment: Assessment) -> pd.DataFrame:
    rows = []
    for size in assessment.sizes:
        verdict = assessment.verdict(size)
        for option in TITLES:
            row = {"size": size, "option": option, "standing": verdict.standing(option)}
            for metric in ("brier", "auc"):
                gap, name = assessment.difference(option, FREE_RIDE, metric, size), f"{metric}_vs_free_ride"
                row[metric] = assessment.mean(option, metric, size)
                row |= {name: gap.estimate, f"{name}_low": gap.low, f"{name}_high": gap.high}
            rows.append(row)
    return pd.DataFrame(rows)

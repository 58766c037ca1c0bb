"""Advice for one hospital: train alone, join, or use a model that others made."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from fedbench import benchmarks
from fedbench.advice import page, wording
from fedbench.advice.assessment import REPEATS, Assessment, is_prostate
from fedbench.advice.coefficients import coefficients
from fedbench.advice.rule import FREE_RIDE
from fedbench.benchmarks.own import reading_of
from fedbench.data.tables import Tables
from fedbench.engine.benchmark import Benchmark
from fedbench.importing.biopsies import harmonize
from fedbench.importing.tables.one_site import read_site
from fedbench.reading.engine import Harmonized
from fedbench.reading.mapping import MappingSource
from fedbench.report.notebook import fragment
from fedbench.report.page import Heading
from fedbench.report.tables import render
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import write_json, write_text
from fedbench.utils.outputs import check_output, output_folder
from fedbench.utils.progress import log
from fedbench.version import __version__

FORMAT = 1


@dataclass(frozen=True, repr=False, eq=False)
class Advice:
    """The options are `free-ride`, `ettala`, `noh`, `alone`, `borrow`, `join` and `personalize`."""

    recommendation: str
    """The option with the least expected loss."""
    remaining: tuple[str, ...]
    """The options that are not ruled out, least effort first."""
    coefficients: pd.DataFrame
    """The recommended model."""
    learning_curve: pd.DataFrame
    """Each option's scores at each training size. Shares run from 0 to 1."""
    left_out: tuple[str, ...]
    """Cohorts that hold the file's patients."""
    page: Path | None
    _headline: str
    _paragraphs: tuple[str, ...]
    _comparison: pd.DataFrame
    confidence: float = math.nan
    """The chance that no option's loss is more than 3% below the recommended one's."""
    stakes: Mapping[str, float] = field(default_factory=dict)
    """By how much each option's loss is expected to exceed the recommended one's."""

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
    hospital: str | None = None,
    **reading: Any,
) -> Advice:
    """Compare the options on the patients in `file`, and write `report.html` and the model into `out` if it is given.

    `cohorts` is the table benchmark of the other hospitals, and `hospital` the name for the page. `synthetic` says that
    the file is generated, and labels the output so, as do synthetic cohorts. `reading` is as in `harmonize`: `mapping`,
    `fill_median`, `sheet`, `encoding` and `decimal`.
    """
    if not isinstance((others := benchmarks.get(cohorts)).data, Tables):
        raise FedbenchError(f"advise compares models of tables, and {others.name} is not one.")
    if out is not None:
        check_output(Path(out), overwrite)
    others = others.with_synthetic_flag()
    patients, report = harmonize(file, "prostate", **reading) if is_prostate(others) else _read(file, others, **reading)
    log.info("%s", report)
    assessment = Assessment(patients, others, others.seed if seed is None else seed)
    synthetic, verdict = synthetic or others.synthetic, assessment.verdict()
    data = "synthetic" if synthetic else "real"
    advice = Advice(
        recommendation=verdict.choice,
        remaining=verdict.remaining,
        coefficients=coefficients(assessment, verdict.choice).assign(option=verdict.choice, data=data),
        learning_curve=_learning_curve(assessment).assign(data=data),
        left_out=tuple(assessment.left_out),
        page=None if out is None else Path(out) / "report.html",
        _headline=wording.headline(verdict) + (" (synthetic data)" if synthetic else ""),
        _paragraphs=(
            wording.answer(verdict),
            *wording.reasons(assessment),
            wording.company(assessment),
            wording.DISCLAIMER,
        ),
        _comparison=page.comparison(assessment),
        confidence=verdict.close[verdict.choice],
        stakes=verdict.expected,
    )
    if out is not None:
        with output_folder(Path(out), overwrite) as folder:
            model = advice.coefficients.drop(columns=["option", "data"])
            page.write_advice(folder, assessment, model, report, hospital, synthetic)
            write_text(folder / "coefficients.csv", render(advice.coefficients, "csv"))
            write_text(folder / "learning-curve.csv", render(advice.learning_curve, "csv"))
            found = {
                name: getattr(advice, name)
                for name in ("recommendation", "confidence", "stakes", "remaining", "left_out")
            }
            method = {
                "cohorts": others.name,
                "patients": len(patients),
                "seed": assessment.options.seed,
                "repeats": REPEATS,
            }
            stamp = {"format": FORMAT, "fedbench": __version__, "data": data, "notice": wording.DISCLAIMER}
            write_json(folder / "advice.json", stamp | found | method)
    return advice


def _read(
    file: str | Path, cohorts: Benchmark, mapping: MappingSource = None, fill_median: bool = False, **how: Any
) -> Harmonized:
    if fill_median:
        raise FedbenchError("--fill-median is for prostate volumes. Any other missing value is taken as unknown.")
    columns, reading = cohorts.dataset.all_columns, reading_of(cohorts)
    frame, ids, report, _ = read_site(Path(file), columns, cohorts.outcome, reading, mapping, any_columns=True, **how)
    # Its splits are by row, so such a patient would be both trained on and tested.
    if ids is not None and (several := (pd.Series(ids).value_counts() > 1).sum()):
        raise FedbenchError(
            f"advise takes one row for each patient, and {several:,} patients have several. Keep one of each, such as "
            "the first visit."
        )
    return Harmonized(frame, report)


def _learning_curve(assessment: Assessment) -> pd.DataFrame:
    rows = []
    for size in assessment.sizes:
        verdict = assessment.verdict(size)
        for option in assessment.titles:
            row = {"size": size, "option": option, "standing": verdict.standing(option)}
            for metric in assessment.metrics[:2]:
                gap, name = assessment.difference(option, FREE_RIDE, metric, size), f"{metric}_vs_free_ride"
                row[metric] = assessment.mean(option, metric, size)
                row |= {name: gap.estimate, f"{name}_low": gap.low, f"{name}_high": gap.high}
            rows.append(row)
    return pd.DataFrame(rows)

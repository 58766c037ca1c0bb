"""The files that `score-lesions --out` writes."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from fedbench.metrics.lesion import write_metrics
from fedbench.metrics.lesion.matching import Outcome
from fedbench.report.lesion_curves import plot_curves
from fedbench.report.lesion_overlays import CaseView, plot_overlays
from fedbench.report.lesion_scores import LesionScores
from fedbench.report.page import Block, Heading, Links, Picture, Table, write_page
from fedbench.report.tables import render
from fedbench.utils.files import write_json, write_text

OVERLAYS: dict[Outcome, tuple[str, str]] = {
    "hit": ("hits.png", "The hits with the highest confidence."),
    "miss": ("misses.png", "The first missed lesions, by case name."),
    "false positive": ("false-positives.png", "The false positives with the highest confidence."),
}


def write_report(folder: Path, scores: LesionScores, view: Callable[[str], CaseView] | None = None) -> None:
    """`view` reads one case again. Without it there are no overlays."""
    synthetic = scores.synthetic
    write_metrics(folder / "metrics.json", scores.cohort, {**scores.settings, "synthetic": synthetic})
    write_json(folder / "summary.json", scores.as_dict())
    write_text(folder / "cases.csv", render(_cases(scores), "csv"))
    lines = [*scores.by_centre.items(), ("all", scores.cohort)]
    blocks: list[Block] = [Table(scores.table(), " ".join(scores.notes()), footer=int(bool(scores.by_centre)))]
    if scores.baseline:
        lines.append(("baseline, all", scores.baseline))
        caption = "These predictions minus the baseline's, with a paired bootstrap of patients. p is two-sided."
        blocks += [Heading("Against the baseline"), Table(scores.comparison_table(), caption)]
    plot_curves(folder / "curves.png", lines, synthetic=synthetic)
    blocks += [Heading("Curves"), Picture(folder / "curves.png", "The score is the mean of AUROC and AP.")]
    overlays = [
        Picture(folder / name, caption)
        for outcome, (name, caption) in OVERLAYS.items()
        if view and plot_overlays(folder / name, outcome, scores.cohort, view, synthetic=synthetic)
    ]
    blocks += [Heading("Overlays"), *overlays] if overlays else []
    blocks += [Heading("Files"), Links({name: name for name in ("summary.json", "cases.csv", "metrics.json")})]
    write_page(folder / "report.html", "Lesion detection", blocks, synthetic=synthetic)


def _cases(scores: LesionScores) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "case": name,
            "centre": scores.centres.get(name, ""),
            "confidence": case.confidence,
            "lesions": case.count("hit") + case.count("miss"),
            "hits": case.count("hit"),
            "false_positives": case.count("false positive"),
            "weight": case.weight,
            **({"data": "synthetic"} if scores.synthetic else {}),
        }
        for name, case in scores.cohort.cases.items()
    )

"""Moradi et al. 2025: local, centralized and federated nnU-Net at an external centre. Values run from 0 to 1."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from fedbench.benchmarks.picai import PUBLISHED, PUBLISHED_ROUNDS
from fedbench.engine.options import Options
from fedbench.imaging.baselines import untrained_cohort
from fedbench.imaging.detections import Detections
from fedbench.imaging.ensemble import FoldEnsemble
from fedbench.imaging.gpus import threads_for
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.imaging.scoring import LESIONS
from fedbench.metrics.averages import lso_gap
from fedbench.metrics.intervals import Interval
from fedbench.metrics.lesion import Cohort
from fedbench.report.imaging import interval_text, overlays, plot_rounds
from fedbench.report.numbers import fixed, with_interval
from fedbench.report.page import Block, Heading, Table
from fedbench.reproductions.base import COMPARISON_COLUMNS, Reproduction, ReproductionRequest
from fedbench.utils.errors import FedbenchError

# The paper's three federated runs agree within 0.02. Ours is judged against the first.
COUNTERPARTS = {
    "local-rumc": "local C1",
    "local-zgt": "local C2",
    "centralized": "centralized",
    "federated": "FedAvg on Flower",
}
METRICS = {"auroc": "AUROC", "ap": "AP", "score": "score"}

Figures = Mapping[str, Mapping[str, Interval]]
"""By row, then by metric."""


def reproduce(request: ReproductionRequest, folder: Path) -> Reproduction:
    benchmark, evaluator = request.benchmark, ScanEvaluator(request.benchmark)
    if request.figure is not None:
        raise FedbenchError(f"{benchmark.name} has one table to reproduce. Leave out --figure.")
    options = request.options(benchmark.repeats)
    with evaluator.workspace(None, options) as root:
        ensembles = evaluator.train([*evaluator.design.references, evaluator.design.federated], None, options, root)
        files = {ensemble.arm.name: ensemble.detections() for ensemble in ensembles}
        files["threshold"] = evaluator.threshold_detections(root)
        leaving = [
            evaluator.ensemble(arm, None, options.seed, root, threads_for(options))
            for arm in evaluator.design.leave_centre_out
        ]
    cohorts = {name: Detections(path).score(evaluator.studies[evaluator.external]) for name, path in files.items()}
    cohorts["untrained network"] = untrained_cohort(ensembles[-1].jobs[0], evaluator.external)
    figures = {
        name: {metric: benchmark.uncertainty.interval(draws[metric]) for metric in ("score", "auroc", "ap")}
        for name, cohort in cohorts.items()
        for draws in [_resampled(evaluator, cohort, evaluator.external, options)]
    }
    published = {} if benchmark.synthetic else {ours: PUBLISHED[theirs] for ours, theirs in COUNTERPARTS.items()}
    records = [
        ("external", name, metric, published[name][metric].estimate if name in published else math.nan, found.estimate)
        for name, own in figures.items()
        for metric, found in own.items()
    ]
    blocks: list[Block] = [
        Heading("Rounds"),
        plot_rounds(folder / "rounds.png", ensembles, synthetic=benchmark.synthetic),
        _times(benchmark.budget.steps, ensembles),
        Heading("Leaving a centre out"),
        _leave_centre_out(evaluator, leaving, options),
        Heading("Overlays"),
        *overlays(folder, evaluator, Detections(files["federated"])),
    ]
    if benchmark.synthetic:
        matches, verdict = None, "Our rows are from synthetic phantoms, and the paper's from real patients. No verdict."
    elif departure := request.why_no_verdict(benchmark.repeats):
        matches, verdict = None, departure
    else:
        matches, verdict = judge(figures, published)
    title = f"Moradi et al. 2025, on {benchmark.name}: the external centre, with 95% intervals"
    comparison = pd.DataFrame(records, columns=COMPARISON_COLUMNS)
    return Reproduction(title, comparison, _summary(figures, ensembles, benchmark.synthetic), matches, verdict, blocks)


def judge(figures: Figures, published: Figures) -> tuple[bool, str]:
    """Return whether the figures reproduce the paper's, and a verdict.

    The paper's folds and seeds are not known, so the tolerance is its own 95% interval.
    """
    pairs = {
        f"{name} {metric}": (figures[name][metric], own[metric]) for name, own in published.items() for metric in own
    }
    if missed := [key for key, (ours, theirs) in pairs.items() if not theirs.low <= ours.estimate <= theirs.high]:
        return False, f"Not reproduced. Outside the published 95% intervals: {', '.join(missed)}."
    return True, f"Reproduced: all {len(pairs)} figures lie within the published 95% intervals."


def _summary(figures: Figures, ensembles: Sequence[FoldEnsemble], synthetic: bool) -> pd.DataFrame:
    """Each of our rows, with its published counterpart under it."""
    chosen = {ensemble.arm.name: ensemble.chosen_round for ensemble in ensembles}

    def row(name: str, source: str, own: Mapping[str, Interval], round: object, decimals: int) -> list[str]:
        return [name, source, *(interval_text(own[metric], decimals) for metric in METRICS), str(round)]

    rows = []
    for name, own in figures.items():
        rows.append(row(name, "ours, synthetic" if synthetic else "ours", own, chosen.get(name, ""), 3))
        theirs = (
            [key for key in PUBLISHED if key.startswith("FedAvg")] if name == "federated" else [COUNTERPARTS.get(name)]
        )
        rows += [row(key, "published, not rerun", PUBLISHED[key], PUBLISHED_ROUNDS[key], 2) for key in theirs if key]
    return pd.DataFrame(rows, columns=["arm", "source", *METRICS.values(), "round"])


def _times(steps: int, ensembles: Sequence[FoldEnsemble]) -> Table:
    rows = [
        [own.arm.name, len(own.arm.members), *(fixed(own.seconds_per_round(c), 1) for c in ("seconds", "cpu_seconds"))]
        for own in ensembles
    ]
    caption = (
        f"The median time of a round of {steps:,} steps at each silo, without validation. "
        "A federation's silos take turns on one device."
    )
    return Table(pd.DataFrame(rows, columns=["arm", "silos", "seconds", "CPU seconds"]), caption)


def _resampled(evaluator: ScanEvaluator, cohort: Cohort, centre: str, options: Options) -> dict[str, np.ndarray]:
    """Return the lesion metrics of all a centre's studies in each repeat. All cohorts get the same draws."""
    studies = evaluator.studies[centre]
    return LESIONS.resampled(cohort, studies, *evaluator.design.draws(studies, options.seed, options.repeats))


def _leave_centre_out(evaluator: ScanEvaluator, ensembles: Sequence[FoldEnsemble], options: Options) -> Block:
    benchmark, design = evaluator.benchmark, evaluator.design
    if not all(ensemble.done for ensemble in ensembles):
        return (
            "This is not in the paper, and more than doubles the training. It appears here once this has run: "
            f"`fedbench train {benchmark.name} --arm leave-centre-out`"
        )
    held_out = {own.arm: cast(Cohort, own.held_out()) for own in ensembles}
    joined, left = (
        np.stack([_resampled(evaluator, held_out[arm], centre, options)["score"] for centre, arm in chosen.items()], 1)
        for chosen in (dict.fromkeys(design.without, design.all_centres), design.without)
    )
    parts = {centre: slice(column, column + 1) for column, centre in enumerate(design.without)} | {"mean": slice(None)}
    rows = []
    for name, part in parts.items():
        gap = benchmark.uncertainty.interval(lso_gap(joined[:, part], left[:, part]))
        rows.append([name, fixed(joined[0, part].mean(), 3), fixed(left[0, part].mean(), 3), with_interval(gap, 1, 3)])
    caption = (
        "PI-CAI scores of a centre in a federation of all three, and free-riding on the other two. Each study is "
        "scored by the last round of the one fold that held it out, so the two are paired and no round is chosen."
    )
    return Table(pd.DataFrame(rows, columns=["centre", "federated", "free-riding", "LSO gap"]), caption, footer=1)

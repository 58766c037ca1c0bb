"""Tables and plots of trained imaging arms."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from fedbench.datasets.scans.named_files import CHANNELS
from fedbench.datasets.scans.volumes import read_volume, resample
from fedbench.engine.options import Options
from fedbench.imaging.detections import Detections
from fedbench.imaging.ensemble import FoldEnsemble
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.metrics.intervals import Interval
from fedbench.metrics.lesion import find_lesions
from fedbench.metrics.lesion.matching import Outcome
from fedbench.report.figures import COLOURS, figure
from fedbench.report.lesion_overlays import TITLES, CaseView, plot_overlays
from fedbench.report.numbers import fixed
from fedbench.report.page import Picture


def interval_text(interval: Interval, decimals: int = 3) -> str:
    estimate, low, high = (fixed(value, decimals) for value in vars(interval).values())
    return f"{estimate} [{low}, {high}]" if low else estimate


def ensembles_table(evaluator: ScanEvaluator, ensembles: Sequence[FoldEnsemble], options: Options) -> pd.DataFrame:
    """How far each arm is. A finished one has its round, and its external score unless it trained on that centre."""
    rows, benchmark, design = [], evaluator.benchmark, evaluator.design
    for ensemble in ensembles:
        ended = " ".join(str(job.fold) for job in ensemble.jobs if job.done)
        row = {"arm": ensemble.arm.name, "folds trained": ended}
        if ensemble.done:
            row["chosen round"] = str(ensemble.chosen_round)
            row["validation score"] = fixed(ensemble.history.curve[ensemble.chosen_round - 1], 3)
        for centre in design.testers if ensemble.done and design.external not in ensemble.arm.hospitals else ():
            draws = evaluator.at_centre(centre, [ensemble.detections(centre)], options)[:, 0]
            row[f"{benchmark.metrics[0]} at {centre}"] = interval_text(benchmark.uncertainty.interval(draws))
        rows.append(row)
    return pd.DataFrame(rows).fillna("").assign(data="synthetic" if benchmark.synthetic else "real")


def plot_rounds(path: Path, ensembles: Sequence[FoldEnsemble], *, synthetic: bool) -> Picture:
    with figure(path, "Validation score by round", (2.4 * len(ensembles), 3.2), synthetic=synthetic) as canvas:
        plots = canvas.subplots(1, len(ensembles), sharey=True, squeeze=False)[0]
        for plot, ensemble, colour in zip(plots, ensembles, COLOURS, strict=False):
            rounds, chosen = np.arange(1, len(ensemble.history.curve) + 1), ensemble.chosen_round
            for scores in np.concatenate(ensemble.history.validation.swapaxes(1, 2)):
                plot.plot(rounds, scores, color=colour, alpha=0.2, linewidth=0.8)
            plot.plot(rounds, ensemble.history.curve, color=colour, linewidth=2)
            plot.plot(chosen, ensemble.history.curve[chosen - 1], "o", color=colour, markersize=8)
            plot.set(title=ensemble.arm.name, xlabel="round", ylim=(0, 1.03))
            plot.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        plots[0].set_ylabel("PI-CAI score")
    return Picture(path, "Thin lines are single folds at single centres. The dot on their mean is the chosen round.")


def overlays(folder: Path, evaluator: ScanEvaluator, detections: Detections) -> list[Picture]:
    """The most confident hits and false positives at the external centre, and some misses."""
    studies = evaluator.studies.by_case
    cohort = detections.score(evaluator.studies[evaluator.external])

    def view(case: str) -> CaseView:
        mask, grid = studies[case].read_mask()
        scans = zip(CHANNELS, studies[case].scans, strict=True)
        backgrounds = {channel.upper(): resample(*read_volume(path), grid) for channel, path in scans}
        return CaseView(find_lesions(detections.of(case, mask.shape), mask), backgrounds)

    paths = {outcome: folder / f"{outcome.replace(' ', '-')}.png" for outcome in TITLES}
    return [
        Picture(path, f"{TITLES[outcome]} of the federated ensemble at {evaluator.external}.")
        for outcome, path in paths.items()
        if plot_overlays(path, cast(Outcome, outcome), cohort, view, synthetic=evaluator.benchmark.synthetic)
    ]

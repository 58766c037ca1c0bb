"""ROC, precision-recall and FROC curves."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedbench.metrics.lesion import Cohort
from fedbench.report.figures import figure


def plot_curves(path: Path, cohorts: Sequence[tuple[str, Cohort]], *, synthetic: bool) -> None:
    """The three plots side by side, with a line for each named cohort."""
    with figure(
        path, "Detection of clinically significant cancer", (12.5, 4.5 + 0.2 * len(cohorts)), synthetic=synthetic
    ) as canvas:
        roc, precision, froc = canvas.subplots(1, 3)
        widest = 1.05 * max(0.1, *(cohort.froc().x[-1] for _, cohort in cohorts))
        for name, cohort in cohorts:
            roc.plot(*cohort.roc()[:2], label=_label(name, "AUROC", cohort.auroc))
            precision.step(*cohort.precision_recall()[:2], where="pre", label=_label(name, "AP", cohort.ap))
            rates, sensitivities, _ = cohort.froc()
            # More false positives would find no more lesions, so each line runs on level.
            extended = np.r_[rates, widest], np.r_[sensitivities, sensitivities[-1]]
            froc.step(*extended, where="post", label=f"{name}: {cohort.count('hit')} of {cohort.lesions} lesions")
        roc.plot([0, 1], [0, 1], color="0.8", linestyle=":", zorder=0)
        roc.set(title="ROC, by case", xlabel="1 − specificity", ylabel="sensitivity", xlim=(-0.02, 1.02))
        precision.set(title="Precision and recall, by lesion", xlabel="recall", ylabel="precision", xlim=(-0.02, 1.02))
        froc.set(title="FROC, by lesion", xlabel="false positives per case", ylabel="sensitivity")
        for axes in (roc, precision, froc):
            axes.set_ylim(-0.02, 1.02)
            axes.legend(loc="upper left", bbox_to_anchor=(0, -0.14))


def _label(name: str, metric: str, value: float) -> str:
    return f"{name}: {metric} {'undefined' if math.isnan(value) else f'{value:.3f}'}"

"""Slices through hits, misses and false positives."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.lines import Line2D

from fedbench.metrics.lesion import Cohort, Finding
from fedbench.metrics.lesion.matching import Outcome
from fedbench.report.figures import figure

OUTLINES = {"lesion": "#56B4E9", "candidate": "#E69F00"}
TITLES = {"hit": "Hits", "miss": "Missed lesions", "false positive": "False positives"}


class CaseView(NamedTuple):
    findings: Sequence[Finding]
    backgrounds: Mapping[str, np.ndarray]
    """Named volumes on the mask's grid: the scans, or failing those the `prediction`."""


class _Panel(NamedTuple):
    title: str
    backgrounds: dict[str, np.ndarray]
    outlines: dict[str, np.ndarray]


def plot_overlays(
    path: Path, outcome: Outcome, cohort: Cohort, view: Callable[[str], CaseView], *, synthetic: bool, most: int = 6
) -> bool:
    """Draw the `most` findings of one kind that have the highest confidence. False if there are none."""
    ranked = sorted(
        (-record.confidence, case, position)
        for case, result in cohort.cases.items()
        for position, record in enumerate(result.records)
        if record.outcome == outcome
    )
    panels = [_panel(case, view(case), position) for _, case, position in ranked[:most]]
    if not panels:
        return False
    rows = max(len(panel.backgrounds) for panel in panels)
    title = f"{TITLES[outcome]}: {len(panels)} of {len(ranked):,}"
    with figure(path, title, (max(2.1 * len(panels), 4.5), 2.1 * rows + 1), synthetic=synthetic) as canvas:
        for column, panel in zip(canvas.subplots(rows, len(panels), squeeze=False).T, panels, strict=True):
            column[0].set_title(panel.title, fontsize=8)
            for axes in column:
                axes.axis("off")
            for axes, (name, image) in zip(column, panel.backgrounds.items(), strict=False):
                top = max(1.0, image.max()) if name == "prediction" else np.percentile(image, 99.7)
                axes.imshow(image, cmap="gray", vmin=0, vmax=top)
                axes.text(0.03, 0.03, name, color="white", backgroundcolor="black", size=7, transform=axes.transAxes)
                for kind, outline in panel.outlines.items():
                    if outline.any():
                        axes.contour(outline, [0.5], colors=OUTLINES[kind], linewidths=1)
        handles = [Line2D([], [], color=colour, label=kind) for kind, colour in OUTLINES.items()]
        canvas.legend(handles=handles, loc="outside lower center", ncols=2)
    return True


def _panel(case: str, view: CaseView, position: int) -> _Panel:
    """A window around the finding, on the slice where it is widest. Only that much of the case is kept."""
    finding = view.findings[position]
    shape: tuple[int, ...] = next(iter(view.backgrounds.values())).shape
    z, y, x = np.unravel_index(np.r_[finding.lesion, finding.candidate], shape)
    level = int(np.bincount(z).argmax())
    reach = max(shape[2] // 6, 24, int(np.ptp(y)), int(np.ptp(x)))
    starts = [
        max(0, min(int(along.mean()) - reach, size - 2 * reach)) for along, size in ((y, shape[1]), (x, shape[2]))
    ]
    window = np.s_[level, starts[0] : starts[0] + 2 * reach, starts[1] : starts[1] + 2 * reach]
    outlines = {}
    for kind in OUTLINES:
        volume = np.zeros(shape, bool)
        volume.ravel()[np.concatenate([getattr(other, kind) for other in view.findings])] = True
        outlines[kind] = volume[window].copy()
    record = finding.record
    facts = {
        "hit": f"confidence {record.confidence:.2f}, overlap {record.overlap:.2f}",
        "miss": f"{len(finding.lesion):,} voxels",
        "false positive": f"confidence {record.confidence:.2f}",
    }
    backgrounds = {name: volume[window].astype(np.float32) for name, volume in view.backgrounds.items()}
    return _Panel(f"{case}, slice {level}\n{facts[record.outcome]}", backgrounds, outlines)

"""A plot of training items from each silo, side by side: images, sound, text or hourly values."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from fedbench.datasets.deep.collection import Collection, Items
from fedbench.datasets.deep.examples import chosen
from fedbench.report.figures import COLOURS, figure

_ACROSS, _VITAL_SIGNS = 5, ("HR", "SBP", "O2Sat", "Resp")


def draw_examples(path: Path, collection: Collection, silos: Sequence[str]) -> None:
    with figure(path, collection.card.title, (12, 0.5 + 1.9 * len(silos)), synthetic=False) as canvas:
        alike = collection.pooled.content.kind in ("audio", "hours")
        grid = canvas.subplots(len(silos), _ACROSS, squeeze=False, sharex=alike, sharey=alike)
        for silo, plots in zip(silos, grid, strict=True):
            items = collection[silo]
            for plot, position in zip(plots, chosen(items, _ACROSS), strict=False):
                _draw(plot, items, position)
            plots[0].set_ylabel(f"{silo}\n(n = {len(items):,})")
        if alike:
            canvas.supxlabel("sample" if collection.pooled.content.kind == "audio" else "hour", fontsize=9)
        if (legend := grid[0, 0].get_legend_handles_labels())[0]:
            canvas.legend(*legend, loc="outside right center")


def _draw(plot: Axes, items: Items, position: int) -> None:
    content, (x, y) = items.content, items[position]
    if not content.mask:
        plot.set_title(f"{content.classes[y]} ({np.mean(items.labels == y):.0%} here)", fontsize=8)
    if content.kind == "audio":
        plot.plot(x, linewidth=0.4)
    elif content.kind == "hours":
        for name in _VITAL_SIGNS:
            plot.plot(range(1, len(x) + 1), x[:, content.columns.index(name)], marker=".", label=name)
    else:
        plot.set(xticks=[], yticks=[])
        plot.spines[:].set_visible(False)
        if content.kind == "text":
            lines = textwrap.fill(x, 40, max_lines=11, placeholder=" ...")
            plot.text(0.04, 0.98, lines, va="top", fontsize=7, in_layout=False)
        else:
            plot.imshow(x.transpose(1, 2, 0))
            if content.mask:
                plot.contour(y, [0.5], colors=COLOURS[0], linewidths=1.2)

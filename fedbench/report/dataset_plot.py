"""Each silo's features and outcome, side by side."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedbench.datasets.tabular import TabularDataset
from fedbench.report.figures import COLOURS, figure
from fedbench.utils.errors import FedbenchError
from fedbench.utils.progress import log

# A numeric column with no more distinct values than this, such as PI-RADS, is drawn as shares.
_FEW_VALUES = 6
_PANELS_ACROSS = 5
_MOST_FEATURES, _MOST_SILOS = 200, 100


def draw_silos(path: Path, dataset: TabularDataset) -> None:
    if len(dataset) > _MOST_SILOS:
        raise FedbenchError(f"A plot has room for {_MOST_SILOS} silos, not {len(dataset):,}. Choose one with --silo.")
    if len(dataset.all_columns) > _MOST_FEATURES:
        log.warning("Only the first %d of the %d features are drawn.", _MOST_FEATURES, len(dataset.all_columns))
    recorded = [
        column
        for column in dataset.outcome_columns
        if any(column.name in frame and frame[column.name].notna().any() for frame in dataset.values())
    ]
    columns = [*recorded, *dataset.all_columns[:_MOST_FEATURES]]
    lines = math.ceil(len(columns) / _PANELS_ACROSS)
    size = (14, 0.5 + lines * (2.2 + 0.25 * len(dataset)))
    with figure(path, dataset.card.title, size, synthetic=dataset.card.synthetic) as canvas:
        for position, column in enumerate(columns):
            title = f"{column.name} ({column.unit})" if column.unit else column.name
            plot = canvas.add_subplot(lines, _PANELS_ACROSS, position + 1, title=title)
            values = {row: frame[column.name] for row, frame in enumerate(dataset.values()) if column.name in frame}
            distinct = pd.concat(values).dropna().unique()
            if column.levels or len(distinct) <= _FEW_VALUES:
                _draw_shares(plot, values, list(column.levels or sorted(distinct)))
            else:
                _draw_boxes(plot, values)
            names = [f"{silo} (n = {len(frame):,})" for silo, frame in dataset.items()]
            plot.set_yticks(range(len(dataset)), [""] * len(names) if position % _PANELS_ACROSS else names)
            plot.set_ylim(len(dataset) - 0.5, -0.5)


def _draw_shares(plot: Axes, values: Mapping[int, pd.Series], levels: list) -> None:
    """What is left of a bar is unknown."""
    left = np.zeros(len(values))
    for level, colour in zip(levels, matplotlib.colormaps["viridis"](np.linspace(0.1, 0.9, len(levels))), strict=True):
        shares = np.array([(silo == level).mean() for silo in values.values()])
        plot.barh(
            list(values), shares, left=left, color=colour, label=level if isinstance(level, str) else f"{level:g}"
        )
        left += shares
    plot.set_xlim(0, 1)
    across = 6 if max((len(str(level)) for level in levels), default=0) < 4 else 2
    plot.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=3,
        ncols=across,
        fontsize=7,
        handlelength=1,
        columnspacing=0.8,
    )


def _draw_boxes(plot: Axes, values: Mapping[int, pd.Series]) -> None:
    style: dict[str, Any] = {"flierprops": {"markersize": 1.5}, "medianprops": {"color": COLOURS[1]}}
    known = [silo.dropna() for silo in values.values()]
    plot.boxplot(known, positions=list(values), orientation="horizontal", widths=0.6, **style)
    everyone = pd.concat(known)
    if everyone.min() > 0 and everyone.max() > 50 * everyone.median():
        plot.set_xscale("log")
        plot.xaxis.set_major_formatter("{x:g}")

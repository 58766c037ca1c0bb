"""What all plots share. They use matplotlib's object interface, so no window or global state is involved."""

import functools
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedbench.report.page import DOTS_PER_INCH
from fedbench.utils.files import atomic_file

# Okabe and Ito's palette, which stays distinct with any kind of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
_LETTER_WIDTH, _LEAST_SHARE = 0.65, 0.8

_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": f"cycler('color', {list(COLOURS)})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
    # A silo or method may have dollar signs in its name.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedbench",
}


@functools.cache
def _fonts() -> list[str]:
    """matplotlib's own font has no Chinese, Japanese or Korean."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    eastern = re.compile(r"Noto Sans CJK|WenQuanYi|Microsoft (YaHei|JhengHei)|PingFang|Hiragino Sans|Malgun Gothic")
    return ["sans-serif", *sorted(filter(eastern.match, installed))]


@contextmanager
def figure(
    path: Path, title: str, size: tuple[float, float], *, synthetic: bool, auto_layout: bool = True
) -> Iterator[Figure]:
    """Yield a figure of `size` inches, then save it at `path`. Generated data is named so in the title."""
    with matplotlib.rc_context(_STYLE | {"font.family": _fonts()}), warnings.catch_warnings():
        if path.suffix == ".svg":
            # Its text stays text, which the browser draws in whichever font has the letters.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
        canvas = Figure(figsize=size, layout="constrained" if auto_layout else None)
        canvas.suptitle(f"{title} (synthetic data)" if synthetic else title, fontweight="bold", fontsize=11)
        yield canvas
        if engine := canvas.get_layout_engine():
            # Left to `savefig`, the layout takes one more drawing of everything.
            engine.execute(canvas)
            canvas.set_layout_engine(None)
        with atomic_file(path) as scratch:
            canvas.savefig(scratch, dpi=DOTS_PER_INCH, metadata={"Date": None} if path.suffix == ".svg" else None)


def heat_map(
    plot: Axes,
    values: np.ndarray,
    rows: Sequence[str],
    columns: Sequence[str],
    limits: Sequence[float],
    *,
    diverging: bool = False,
    decimals: int = 1,
) -> None:
    """A matrix with each value written in its cell. `limits` are the values at the ends of the colour scale."""
    image = plot.imshow(values, "RdBu" if diverging else "YlGnBu", vmin=limits[0], vmax=limits[1], aspect="auto")
    brightness = image.to_rgba(values)[..., :3] @ [0.3, 0.6, 0.1]
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            colour = "white" if brightness[row, column] < 0.5 else "black"
            text = f"{round(value, decimals) + 0.0:.{decimals}f}"
            plot.text(column, row, text, ha="center", va="center", fontsize=8, color=colour, in_layout=False)
    plot.set_xticks(range(len(columns)), columns)
    plot.set_yticks(range(len(rows)), rows)
    plot.tick_params(length=0)
    plot.spines[:].set_visible(False)
    slant_if_crowded(plot)


def slant_if_crowded(plot: Axes) -> None:
    """Slant the labels of the horizontal axis, if upright ones could touch."""
    labels = plot.get_xticklabels()
    longest = max((len(line) for label in labels for line in label.get_text().splitlines()), default=0)
    # The layout is not known yet, so the plot is taken to be as narrow as long row labels leave it.
    points = _LEAST_SHARE * plot.bbox.width * 72 / plot.figure.dpi
    if labels and longest * _LETTER_WIDTH * float(labels[0].get_fontsize()) > points / len(labels):
        for label in labels:
            label.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")

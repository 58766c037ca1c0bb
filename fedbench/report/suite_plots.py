"""The plots of a suite, and the one picture of all suites."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from fedbench.leaderboard.suite import SuiteBoard
from fedbench.report.figures import COLOURS, figure, heat_map
from fedbench.report.page import Picture
from fedbench.report.suite_tables import by_difference, ratio_text

_LEADERS = 4
_MARKS = {"federated method": (COLOURS[0], "o"), "reference": (COLOURS[1], "s")}
_KEY = (
    "Blue circles are federated methods, and orange squares are references: `local` trains alone, and those named "
    "`centralized` pool all rows. Lines are 95% intervals over the benchmarks. At the right are the bytes that a "
    "method sends, as a multiple of FedAvg's on the median benchmark."
)


def draw_leaders(path: Path, boards: Sequence[SuiteBoard]) -> Picture:
    """Draw each suite's best methods beside FedAvg, training alone and pooling. It is narrow enough for a phone."""
    shown = [_leaders(board) for board in boards]
    size = (4.4, 0.6 + sum(1.05 + 0.25 * len(names) for names in shown))
    with figure(path, "The best methods, and what they send", size, synthetic=False) as canvas:
        panels = canvas.subfigures(len(boards), squeeze=False, height_ratios=[4 + len(names) for names in shown])
        for panel, board, names in zip(panels[:, 0], boards, shown, strict=True):
            panel.suptitle(f"{board.suite.data}: {len(board.boards)} benchmarks", fontsize=9.5)
            _draw_ranks(panel.subplots(), board, names)
        marks = [Line2D([], [], color=colour, marker=marker, label=kind) for kind, (colour, marker) in _MARKS.items()]
        canvas.legend(handles=marks, loc="outside lower center", ncols=2)
    return Picture(path, _KEY + "".join(map(_unranked_references, boards)))


def _unranked_references(board: SuiteBoard) -> str:
    """Return a sentence on the references that the picture lacks, since they may be the strongest."""
    names = [f"`{name}`" for name in board.placings if not board.is_method(name) and name not in board.whole]
    where = f" On {board.suite.data.lower()}, the best pooled reference may also be {' or '.join(names)}."
    return f"{where} Only a row that is on every benchmark has a rank." if names else ""


def _leaders(board: SuiteBoard) -> list[str]:
    ranked = [name for name in board.standings()["method"] if name in board.whole]
    pooled = [name for name in ranked if not board.is_method(name) and name != "local"]
    wanted = {*board.distinct_methods()[:_LEADERS], board.best_thrifty(), *pooled[:1], "fedavg", "local"}
    return [name for name in ranked if name in wanted]


def draw_ranks(path: Path, board: SuiteBoard) -> Picture:
    names = [name for name in board.standings()["method"] if name in board.whole]
    title = f"Mean rank over {board.suite.title.lower()}, and bytes sent"
    with figure(path, title, (7, 1.4 + 0.24 * len(names)), synthetic=False) as canvas:
        _draw_ranks(canvas.subplots(), board, names)
    return Picture(path, _KEY + _unranked_references(board))


def _draw_ranks(plot: Axes, board: SuiteBoard, names: Sequence[str]) -> None:
    rows = board.standings().set_index("method").loc[list(names)]
    for position, (name, row) in enumerate(zip(names, rows.itertuples(), strict=True)):
        colour, marker = _MARKS["federated method" if board.is_method(name) else "reference"]
        plot.plot([row.mean_rank_low, row.mean_rank_high], [position] * 2, color=colour)
        plot.plot(row.mean_rank, position, marker, color=colour, markersize=5)
    plot.set_yticks(range(len(names)), names)
    plot.set(xlabel=f"mean rank of {len(board.whole)} (1 is best)", ylim=(len(names) - 0.4, -0.6), xlim=(0, None))
    plot.locator_params("x", integer=True, nbins=6)
    plot.grid(axis="y", color="#eeeeee")
    plot.tick_params("y", length=0)
    costs = plot.secondary_yaxis("right")
    costs.set_yticks(range(len(names)), [ratio_text(ratio) for ratio in rows["median_bytes_ratio"]])
    costs.tick_params(length=0, labelcolor=COLOURS[-1])
    costs.set_ylabel("bytes, against FedAvg", color=COLOURS[-1])
    costs.spines[:].set_visible(False)


def draw_gains(path: Path, board: SuiteBoard) -> Picture:
    rows, names = [name for name in board.standings()["method"] if name != "local"], by_difference(board)
    gains = np.array([[100 * board.gain(row, "local", name).estimate for name in names] for row in rows])
    shares = [board.differences[name].get("outcome") for name in names]
    labels = [name if share is None else f"{name} ({share:.0%})" for name, share in zip(names, shares, strict=True)]
    with figure(path, "Gain over training alone, %", (10, 2.2 + 0.26 * len(rows)), synthetic=False) as canvas:
        heat_map(canvas.subplots(), gains, rows, labels, (-10, 10), diverging=True)
    between = " Each benchmark has the share of its outcome's variance that lies between sites."
    return Picture(path, "Blue is better." + between * (labels != names))

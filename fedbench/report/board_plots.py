"""A division's forest plot, heat map by hospital, and decision curves."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedbench.benchmarks.scores import CENTRALIZED, CENTRALIZED_MIXED
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.rows import Row
from fedbench.metrics.catalog import metric_title, thresholds_in
from fedbench.metrics.clinical import net_benefit_of_all
from fedbench.report.figures import COLOURS, figure, heat_map

_BY_SIGN = {1: COLOURS[0], 0: "#777777", -1: COLOURS[1]}


def draw_forest(path: Path, board: Board, rows: Sequence[Row]) -> None:
    size = (10, 1.3 + 0.26 * len(rows))
    with figure(path, board.benchmark.title, size, synthetic=board.benchmark.synthetic) as canvas:
        plots = canvas.subplots(1, 2, sharey=True)
        pooled = CENTRALIZED_MIXED if CENTRALIZED_MIXED in rows[0].scores.values else CENTRALIZED
        for plot, reference in zip(plots, (board.alone(rows[0]), pooled), strict=True):
            for position, row in enumerate(rows):
                found = board.interval(100 * (board.counted(row) - board.counted(row, reference)))
                plot.plot([found.low, found.high], [position] * 2, color=_BY_SIGN[found.sign])
                plot.plot(found.estimate, position, "o", color=_BY_SIGN[found.sign], markersize=4)
            plot.axvline(0, color="black", linewidth=0.6)
            plot.grid(axis="y", color="#eeeeee")
            plot.set_xlabel(f"{metric_title(board.metric)} points above {reference.method}")
        plots[0].set_yticks(range(len(rows)), [row.name for row in rows])
        plots[0].set_ylim(len(rows) - 0.4, -0.6)


def draw_hospitals(path: Path, board: Board, rows: Sequence[Row]) -> None:
    rows = [row for row in rows if row.series != board.alone(row)]
    gains = np.array([100 * board.per_silo(board.counted(row) - board.counted(row, board.alone(row))) for row in rows])
    silos = rows[0].scores.silos
    # A tiny silo's large gain would leave every other cell pale.
    reach = max(float(np.percentile(np.abs(np.nan_to_num(gains)), 90)), 0.1)
    title = f"{metric_title(board.metric)} points above training alone"
    size = (max(3 + 0.5 * len(silos), 6), 1 + 0.26 * len(rows))
    with figure(path, title, size, synthetic=board.benchmark.synthetic) as canvas:
        heat_map(canvas.subplots(), gains, [row.name for row in rows], silos, (-reach, reach), diverging=True)


def draw_decision_curves(path: Path, board: Board, rows: Sequence[Row]) -> None:
    """For the best methods, and for local and centralized training."""
    percents = thresholds_in(board.benchmark.metrics, "net_benefit")
    references = [row for row in rows if row.series in (board.alone(row), CENTRALIZED)]
    shown = [row for row in rows if row.method][:3] + references[:2]
    curves = [np.array([board.per_silo(row.of(f"net_benefit_{percent}")) for percent in percents]) for row in shown]
    prevalence = board.per_silo(rows[0].of("prevalence"))
    everyone = np.array([net_benefit_of_all(prevalence, percent / 100) for percent in percents])
    panels = {"mean over silos": slice(None)} | {
        silo: slice(at, at + 1) for at, silo in enumerate(rows[0].scores.silos)
    }
    columns = min(len(panels), 4)
    lines = math.ceil(len(panels) / columns)
    with figure(path, "Decision curves", (3 * columns, 1 + 2.3 * lines), synthetic=board.benchmark.synthetic) as canvas:
        for position, (title, silos) in enumerate(panels.items()):
            plot = canvas.add_subplot(lines, columns, position + 1, title=title, xlabel="risk threshold, %")
            for row, curve in zip(shown, curves, strict=True):
                plot.plot(percents, curve[:, silos].mean(1), "-" if row.method else "--", label=row.name)
            plot.plot(percents, everyone[:, silos].mean(1), ":", color="black", label="act on everyone")
            plot.axhline(0, color="black", linewidth=0.6, label="act on no one")
            top = float(np.fmax(prevalence[silos].mean(), 0.01))
            plot.set(ylim=(-0.1 * top, 1.05 * top), ylabel="" if position % columns else "net benefit")
        canvas.legend(*plot.get_legend_handles_labels(), loc="outside lower center", ncols=4)

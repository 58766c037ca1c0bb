"""A division's forest plot, heat map by hospital, and decision curves."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedbench.leaderboard.board import Board
from fedbench.leaderboard.rows import Row
from fedbench.metrics.clinical import net_benefit_of_all
from fedbench.outcomes.base import Profile
from fedbench.outcomes.binary import thresholds_in
from fedbench.report.explanation import scaled
from fedbench.report.figures import COLOURS, figure, heat_map

MOST_SILOS = 23
"""More cannot be read in one picture. The table has all."""
_BY_SIGN = {1: COLOURS[0], 0: "#777777", -1: COLOURS[1]}


def _measure(board: Board) -> str:
    return board.ranking.title + (" points" if board.ranking.scale == "percent" else "")


def _best_and_references(board: Board, rows: Sequence[Row]) -> list[Row]:
    alone, pooled = [row for row in rows if row.series == board.alone(row)], board.pooled(rows[0])
    return [row for row in rows if row.method][:3] + ([pooled] if pooled else []) + alone[:1]


def draw_forest(path: Path, board: Board, rows: Sequence[Row]) -> None:
    size = (10, 1.3 + 0.26 * len(rows))
    with figure(path, board.benchmark.title, size, synthetic=board.benchmark.synthetic) as canvas:
        plots = canvas.subplots(1, 2, sharey=True)
        alone, pooled = board.alone(rows[0]), board.pooled(rows[0])
        rivals = {alone.method: [(row, alone) for row in rows]}
        rivals |= {pooled.name: [(pooled, pooled.series)] * len(rows)} if pooled else {}
        for plot, (name, references) in zip(plots, rivals.items(), strict=False):
            for position, (row, reference) in enumerate(zip(rows, references, strict=True)):
                differences = board.counted(row) - board.counted(*reference)
                found = board.interval(board.ranking.factor * differences)
                colour = _BY_SIGN[board.standing(row, row.series, *reference) or 0]
                plot.plot([found.low, found.high], [position] * 2, color=colour)
                plot.plot(found.estimate, position, "o", color=colour, markersize=4)
            plot.axvline(0, color="black", linewidth=0.6)
            plot.grid(axis="y", color="#eeeeee")
            plot.set_xlabel(f"{_measure(board)} above {name}")
        plots[0].set_yticks(range(len(rows)), [row.name for row in rows])
        plots[0].set_ylim(len(rows) - 0.4, -0.6)


def draw_hospitals(path: Path, board: Board, rows: Sequence[Row]) -> None:
    rows = [row for row in rows if row.series != board.alone(row)]
    gains = np.array([board.per_silo(board.counted(row) - board.counted(row, board.alone(row))) for row in rows])
    gains, silos = board.ranking.sign * board.ranking.factor * gains[:, :MOST_SILOS], rows[0].scores.silos[:MOST_SILOS]
    point = board.ranking.factor * board.unit / 100
    # A tiny silo's large gain would leave every other cell pale.
    reach = max(float(np.percentile(np.abs(np.nan_to_num(gains)), 90)), 0.1 * point)
    title = f"{_measure(board)} {'above' if board.ranking.sign > 0 else 'below'} training alone{_cut(rows[0])}"
    size = (max(3 + 0.5 * len(silos), 6), 1 + 0.26 * len(rows))
    with figure(path, title, size, synthetic=board.benchmark.synthetic) as canvas:
        names, decimals = [row.name for row in rows], max(1 - round(math.log10(point)), 0)
        heat_map(canvas.subplots(), gains, names, silos, (-reach, reach), diverging=True, decimals=decimals)


def _cut(row: Row) -> str:
    return f", at the first {MOST_SILOS} silos" if len(row.scores.silos) > MOST_SILOS else ""


def draw_profile(path: Path, board: Board, rows: Sequence[Row], profile: Profile) -> None:
    names = list(profile.metrics.values())
    metric, size = board.benchmark.outcome.metric(names[0]), (max(7, 0.45 * len(names)), 3.8)
    with figure(path, profile.title + scaled(metric), size, synthetic=board.benchmark.synthetic) as canvas:
        plot, shown = canvas.subplots(), _best_and_references(board, rows)
        for row, shift in zip(shown, np.linspace(-0.12, 0.12, len(shown)), strict=True):
            means = [metric.factor * board.over_silos(board.per_silo(row.of(name))) for name in names]
            plot.plot(np.arange(len(names)) + shift, means, "o" if row.method else "s", label=row.name)
        plot.set_xticks(range(len(names)), list(profile.metrics), rotation=45 * (len(names) > 6))
        plot.set(xlabel=profile.axis, xlim=(-0.5, len(names) - 0.5))
        plot.grid(axis="y", color="#eeeeee")
        canvas.legend(loc="outside right center")


def draw_decision_curves(path: Path, board: Board, rows: Sequence[Row]) -> None:
    """Draw the decision curves of the best methods, and of local and pooled training."""
    percents = thresholds_in(board.benchmark.metrics, "net_benefit")
    shown = _best_and_references(board, rows)
    curves = [np.array([board.per_silo(row.of(f"net_benefit_{percent}")) for percent in percents]) for row in shown]
    prevalence = board.per_silo(rows[0].of("prevalence"))
    everyone = np.array([net_benefit_of_all(prevalence, percent / 100) for percent in percents])
    panels = {"mean over silos": slice(None)} | {
        silo: slice(at, at + 1) for at, silo in enumerate(rows[0].scores.silos[:MOST_SILOS])
    }
    columns = min(len(panels), 4)
    lines = math.ceil(len(panels) / columns)
    with figure(
        path, f"Decision curves{_cut(rows[0])}", (3 * columns, 1 + 2.3 * lines), synthetic=board.benchmark.synthetic
    ) as canvas:
        for position, (title, silos) in enumerate(panels.items()):
            plot = canvas.add_subplot(lines, columns, position + 1, title=title, xlabel="risk threshold, %")
            for row, curve in zip(shown, curves, strict=True):
                plot.plot(percents, curve[:, silos].mean(1), "-" if row.method else "--", label=row.name)
            plot.plot(percents, everyone[:, silos].mean(1), ":", color="black", label="act on everyone")
            plot.axhline(0, color="black", linewidth=0.6, label="act on no one")
            top = float(np.fmax(prevalence[silos].mean(), 0.01))
            plot.set(ylim=(-0.1 * top, 1.05 * top), ylabel="" if position % columns else "net benefit")
        canvas.legend(*plot.get_legend_handles_labels(), loc="outside lower center", ncols=4)

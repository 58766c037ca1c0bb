"""A division's forest plot, heat map by hospital, and decision curves."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedbench.leaderboard.board import Board
from fedbench.leaderboard.rows import Row
from fedbench.metrics.clinical import net_benefit_of_all
from fedbench.outcomes.base import Profile
from fedbench.outcomes.binary import thresholds_in
from fedbench.report.explanation import scaled
from fedbench.report.figures import COLOURS, figure, heat_map

_MOST_SILOS, _MOST_PANELS = 100, 27
"""The silos that the heat maps and the decision curves show. The table has all."""
_WIDEST, _LETTER = 12.5, 0.075
"""In inches: the widest plot whose text is legible on paper, and a letter of that text."""
_BY_SIGN = {1: COLOURS[0], 0: "#777777", -1: COLOURS[1]}


def _measure(board: Board) -> str:
    return board.ranking.title + (" points" if board.ranking.scale == "percent" else "")


def _best_and_references(board: Board, rows: Sequence[Row]) -> list[Row]:
    alone, pooled = [row for row in rows if row.series == board.alone(row)], board.pooled(rows[0])
    return [row for row in rows if row.method][:3] + ([pooled] if pooled else []) + alone[:1]


def draw_forest(path: Path, board: Board, rows: Sequence[Row]) -> None:
    size = (10, 1.45 + 0.26 * len(rows))
    with figure(path, board.benchmark.title, size, synthetic=board.benchmark.synthetic) as canvas:
        plots = canvas.subplots(1, 2, sharey=True)
        rivals = {"training alone": [(row, board.alone(row)) for row in rows]}
        pooled = [(best, best.series) for row in rows if (best := board.pooled(row))]
        rivals |= {"the best pooled reference": pooled} if len(pooled) == len(rows) else {}
        for plot, (name, references) in zip(plots, rivals.items(), strict=False):
            for position, (row, reference) in enumerate(zip(rows, references, strict=True)):
                differences = board.counted(row) - board.counted(*reference)
                found = board.interval(board.ranking.factor * differences)
                colour = _BY_SIGN[board.standing(row, row.series, *reference) or 0]
                plot.plot([found.low, found.high], [position] * 2, color=colour)
                plot.plot(found.estimate, position, "o", color=colour, markersize=4)
            plot.axvline(0, color="black", linewidth=0.6)
            plot.grid(axis="y", color="#eeeeee")
            plot.locator_params("x", nbins=4)
            plot.set_xlabel(f"{_measure(board)} above\n{name}")
        plots[0].set_yticks(range(len(rows)), [row.name for row in rows])
        plots[0].set_ylim(len(rows) - 0.4, -0.6)


def draw_hospitals(folder: Path, board: Board, rows: Sequence[Row]) -> Iterator[tuple[Path, Sequence[str]]]:
    """Yield each picture with its silos. There are as many pictures as it takes for each to be legible on paper."""
    rows = [row for row in rows if row.series != board.alone(row)]
    gains = np.array([board.per_silo(board.counted(row) - board.counted(row, board.alone(row))) for row in rows])
    gains, silos = board.ranking.sign * board.ranking.factor * gains[:, :_MOST_SILOS], rows[0].scores.silos
    point = board.ranking.factor * board.unit / 100
    # A tiny silo's large gain would leave every other cell pale.
    reach = max(float(np.percentile(np.abs(np.nan_to_num(gains)), 90)), 0.1 * point)
    names, decimals = [row.name for row in rows], max(1 - round(math.log10(point)), 0)
    margin = 0.6 + _LETTER * min(max(map(len, names)), 60)
    cell = _LETTER * min(max(5, *(len(f"{gain:.{decimals}f}") + 1 for gain in gains.ravel())), 12)
    title = f"{_measure(board)} {'above' if board.ranking.sign > 0 else 'below'} training alone"
    title += _cut(rows[0], _MOST_SILOS)
    for part in np.array_split(range(gains.shape[1]), math.ceil(gains.shape[1] / ((_WIDEST - margin) // cell))):
        path, shown = folder / f"hospitals-{part[0]}.svg", [silos[place] for place in part]
        size = (max(margin + cell * len(part), 7), 1 + 0.26 * len(rows) + 0.05 * min(max(map(len, shown)), 60))
        with figure(path, title, size, synthetic=board.benchmark.synthetic) as canvas:
            limits = (-reach, reach)
            heat_map(canvas.subplots(), gains[:, part], names, shown, limits, diverging=True, decimals=decimals)
        yield path, shown


def _cut(row: Row, most: int) -> str:
    return f", at the first {most} of {len(row.scores.silos)} silos" if len(row.scores.silos) > most else ""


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
        silo: slice(at, at + 1) for at, silo in enumerate(rows[0].scores.silos[:_MOST_PANELS])
    }
    columns = min(len(panels), 4)
    lines = math.ceil(len(panels) / columns)
    with figure(
        path,
        f"Decision curves{_cut(rows[0], _MOST_PANELS)}",
        (3 * columns, 1 + 2.0 * lines),
        synthetic=board.benchmark.synthetic,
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

"""A comparison of runs as text, as plots and as a page."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedbench.engine.scores import FEDERATED
from fedbench.leaderboard.comparison import Comparison
from fedbench.metrics.intervals import Interval
from fedbench.report import standings
from fedbench.report.explanation import free_riders_note, scaled
from fedbench.report.figures import COLOURS, figure
from fedbench.report.numbers import with_interval
from fedbench.report.page import Block, Picture, Table, write_page
from fedbench.report.tables import render
from fedbench.utils.files import write_text

_FILES = {"csv": "csv", "markdown": "md", "latex": "tex"}


def caption(comparison: Comparison) -> str:
    board, repeats = comparison.board, comparison.rows[0].scores.repeats
    metric, uncertainty = board.ranking, board.benchmark.uncertainty
    intervals = (
        f"with 95% {uncertainty.description}"
        if repeats >= uncertainty.fewest_repeats
        else "with too few repeats for intervals"
    )
    better = f" {metric.better.capitalize()} is better." if metric.better else ""
    return (
        f"Mean {metric.title}{scaled(metric)} on {board.benchmark.name}, measured on "
        f"{'synthetic' if board.benchmark.synthetic else 'real'} data in {repeats:,} repeat{'s' * (repeats > 1)}."
        f"{better} Differences are "
        f"from the first run. They are paired, {intervals}."
    ) + "".join(f" {note}" for note in free_riders_note(board))


def text_table(comparison: Comparison) -> pd.DataFrame:
    board, figures = comparison.board, comparison.figures()
    decimals, gaps = standings.decimals_of(board, board.metric), figures[["difference", "low", "high"]].to_numpy()
    title = board.ranking.title + " (synthetic data)" * board.benchmark.synthetic
    table = figures[["run", "settings"]].assign(
        **{title: standings.metric_texts(board, board.metric, figures["mean"])},
        difference=["", *(with_interval(Interval(*gap), board.ranking.factor, decimals) for gap in gaps[1:])],
        diverged=[f"in {count}" if count else "" for count in figures["diverged"]],
        joining=standings.metric_texts(board, board.metric, figures["joining"]) if board.some_ride_free else "",
        **{"free-riding": standings.metric_texts(board, board.metric, figures["free_riding"])},
        **{name: figures[name].map("{:,}".format) for name in ("rounds", "bytes")},
    )
    return table.loc[:, (table != "").any()]


def comparison_text(comparison: Comparison, format: str) -> str:
    if format in ("csv", "json"):
        return render(standings.rounded(comparison.figures(), comparison.board.unit), format)
    table = render(text_table(comparison), format)
    return table if format == "latex" else f"{table}\n{caption(comparison)}\n"


def write_comparison(folder: Path, comparison: Comparison) -> None:
    benchmark = comparison.board.benchmark
    for format, ending in _FILES.items():
        write_text(folder / f"comparison.{ending}", comparison_text(comparison, format))
    blocks: list[Block] = [Table(text_table(comparison), caption(comparison))]
    plots = {"differences": (_draw_differences, "Each run against the first, with its paired 95% interval.")}
    if any(run.curves is not None for run in comparison.runs.values()):
        plots["curves"] = (_draw_curves, "Plain means over silos and repeats, of the runs that have curves.")
    for name, (draw, text) in plots.items():
        for ending in ("svg", "pdf"):
            draw(folder / f"{name}.{ending}", comparison)
        blocks.append(Picture(folder / f"{name}.svg", text))
    write_page(
        folder / "report.html",
        f"{len(comparison.runs)} runs on {benchmark.name}",
        blocks,
        synthetic=benchmark.synthetic,
    )


def _draw_differences(path: Path, comparison: Comparison) -> None:
    board, figures = comparison.board, comparison.figures()
    estimates, lows, highs = board.ranking.factor * figures[["difference", "low", "high"]].to_numpy().T
    with figure(
        path, board.benchmark.name, (7, 1.2 + 0.3 * len(figures)), synthetic=board.benchmark.synthetic
    ) as canvas:
        plot, rows = canvas.subplots(), np.arange(len(figures))
        plot.hlines(rows, lows, highs, COLOURS[0])
        plot.plot(estimates, rows, "o", color=COLOURS[0], markersize=4)
        plot.axvline(0, color="black", linewidth=0.6)
        plot.set_yticks(rows, figures["run"])
        plot.set(
            xlabel=f"{board.ranking.title}{scaled(board.ranking)}, less the first run's", ylim=(len(rows) - 0.4, -0.6)
        )


def _draw_curves(path: Path, comparison: Comparison) -> None:
    board = comparison.board
    with figure(path, board.benchmark.name, (7, 4), synthetic=board.benchmark.synthetic) as canvas:
        plot, lines = canvas.subplots(), {}
        for name, run in comparison.runs.items():
            if run.curves is not None:
                own = run.curves[(run.curves["metric"] == board.metric) & (run.curves["arm"] == FEDERATED)]
                (lines[name],) = plot.plot(board.ranking.factor * own.groupby("round")["value"].mean(), ".-")
        plot.set(xlabel="round", ylabel=board.ranking.title + scaled(board.ranking))
        plot.locator_params("x", integer=True)
        plot.legend(lines.values(), lines.keys())

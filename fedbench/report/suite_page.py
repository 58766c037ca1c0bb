"""The suite's board as a web page, with its plots."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fedbench.leaderboard.suite import SuiteBoard
from fedbench.report.figures import COLOURS, figure, heat_map
from fedbench.report.names import method_meanings
from fedbench.report.page import Block, Heading, Picture, Table, write_page
from fedbench.report.suite_tables import TITLE, by_difference, explanation, text_tables


def write_suite_page(
    path: Path, board: SuiteBoard, opening: Sequence[Block] = (), links: Mapping[str, str] | None = None
) -> None:
    blocks: list[Block] = [*opening, explanation(board)]
    for title, (table, caption) in text_tables(board).items():
        blocks += [Heading(title), table_of(board, table, caption, links)]
    with tempfile.TemporaryDirectory() as scratch:
        if len(board.whole) > 1:
            blocks.append(draw_ranks(Path(scratch, "ranks.svg"), board))
        if "local" in board.placings:
            blocks.append(draw_gains(Path(scratch, "gains.svg"), board))
        write_page(path, TITLE, blocks, synthetic=False)


def table_of(board: SuiteBoard, frame: pd.DataFrame, caption: str, links: Mapping[str, str] | None = None) -> Table:
    meanings = {name: text for own in board.boards.values() for name, text in method_meanings(own).items()}
    meanings |= {name: own.benchmark.title for name, own in board.boards.items()}
    compared = [name for name in frame if name.startswith("vs ") or name.endswith(" gains")]
    meanings |= {name: f"Against {name[3:]}, as the caption says." for name in compared if name.startswith("vs ")}
    return Table(frame, caption, links or {}, compared, meanings)


def draw_ranks(path: Path, board: SuiteBoard, best: int | None = None) -> Picture:
    rows = board.standings().dropna(subset="rank").iloc[:best]
    title = "Mean rank over the suite" + (f": the best {len(rows)} of {len(board.whole)}" if best else "")
    with figure(path, title, (7, 1.4 + 0.24 * len(rows)), synthetic=False) as canvas:
        plot = canvas.subplots()
        for position, row in enumerate(rows.itertuples()):
            colour, marker = (COLOURS[0], "o") if board.is_method(row.method) else (COLOURS[1], "s")
            plot.plot([row.mean_rank_low, row.mean_rank_high], [position] * 2, color=colour)
            plot.plot(row.mean_rank, position, marker, color=colour, markersize=5)
        plot.set_yticks(range(len(rows)), rows["method"])
        plot.set(xlabel="mean rank, with its 95% interval (1 is best)", ylim=(len(rows) - 0.4, -0.6))
        plot.grid(axis="y", color="#eeeeee")
    return Picture(path, "Blue circles are federated methods, and orange squares are references.")


def draw_gains(path: Path, board: SuiteBoard) -> Picture:
    rows, names = [name for name in board.standings()["method"] if name != "local"], by_difference(board)
    gains = np.array([[100 * board.gain(row, "local", name).estimate for name in names] for row in rows])
    shares = [board.differences[name].get("outcome") for name in names]
    labels = [name if share is None else f"{name} ({share:.0%})" for name, share in zip(names, shares, strict=True)]
    with figure(path, "Gain over training alone, %", (10, 2.2 + 0.26 * len(rows)), synthetic=False) as canvas:
        heat_map(plot := canvas.subplots(), gains, rows, labels, (-10, 10), diverging=True)
        plot.set_xticks(range(len(names)), labels, rotation=35, ha="right", rotation_mode="anchor")
    return Picture(
        path, "Blue is better. Each benchmark has the share of its outcome's variance that lies between sites."
    )

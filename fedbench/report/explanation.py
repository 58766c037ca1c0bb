"""How to read a board: what was measured, against what, and what its means leave out."""

from collections.abc import Iterator

import numpy as np

from fedbench.benchmarks.scores import LOCAL_TUNED
from fedbench.errors import listed
from fedbench.leaderboard.board import FEWEST_OF_A_CLASS, Board
from fedbench.metrics.catalog import metric_title


def explanation(board: Board) -> str:
    sentences = [*_method(board), *_left_out(board), *_older_entries(board)] if board.rows else []
    if board.benchmark.published:
        sentences.append("Rows marked published are a paper's figures × 100, and were not rerun.")
    return " ".join(sentences)


def _method(board: Board) -> Iterator[str]:
    first, uncertainty = board.rows[0], board.benchmark.uncertainty
    source = "synthetic" if board.benchmark.synthetic else "real"
    yield (
        f"Mean {metric_title(board.metric)} × 100 over silos, measured on {source} data in "
        f"{first.scores.repeats:,} repeats. Rows are in the order of their means."
    )
    if first.scores.repeats < uncertainty.fewest_repeats:
        yield f"Differences are paired. No interval is shown, as one needs {uncertainty.fewest_repeats} repeats."
    else:
        yield (
            f"Differences are paired, with 95% {uncertainty.description}. A row is a tie if it is not clearly below "
            "the leader."
        )
    if any(row.series == LOCAL_TUNED for row in board.rows):
        yield (
            '"vs local" and "better than alone" are against the stronger of local and local-tuned, which here is '
            f"{board.alone(first).method}."
        )


def _left_out(board: Board) -> Iterator[str]:
    row, title = board.rows[0], metric_title(board.metric)
    if board.thin_silos:
        silos = listed([f"{silo} ({count:.1f})" for silo, count in board.thin_silos.items()])
        yield (
            f"A silo whose test rows hold fewer than {FEWEST_OF_A_CLASS} patients of either class, on average, is "
            f"left out of the means of AUC, AP and calibration. That leaves out {silos}."
        )
    for silo, count in zip(row.scores.silos, np.isnan(row.of(board.metric)).sum(0), strict=True):
        if count and silo not in board.thin_silos:
            yield (
                f"{title} is undefined at {silo} in {count} of {row.scores.repeats} repeats, because "
                f"{row.scores.reasons.get(board.metric)}. Means leave those out."
            )


def _older_entries(board: Board) -> Iterator[str]:
    version = board.benchmark.version
    if older := sorted({row.entry.name for row in board.rows if row.entry.run.manifest.benchmark_version < version}):
        yield f"These followed a protocol before version {version}, and should be run again: {listed(older)}."

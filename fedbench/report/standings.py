"""A board's figures as tables of text."""

import functools
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedbench.leaderboard.board import Board
from fedbench.metrics.intervals import Interval
from fedbench.report.answer import divisions_text, verdict
from fedbench.report.explanation import explanation
from fedbench.report.names import DIVISION_TITLES
from fedbench.report.numbers import fixed, with_interval
from fedbench.report.tables import render

BRIEF = (
    *("rank", "method", "mean", "tie", "joining", "free-riding", "vs local", "weighted vs local", "vs pooled"),
    *("better than alone", "log loss", "ε, δ", "status"),
)
RANKING = (
    *("rank", "method", "mean", "tie", "joining", "free-riding", "vs local", "vs pooled", "vs fedavg"),
    *("vs centralized", "vs leader", "ε, δ", "status"),
)
WEIGHTED = ("method", "weighted mean", "weighted vs local", "weighted vs pooled", "weighted vs leader")
SPREAD = ("method", "worst silo", "better than alone", "LSO gap", "rounds", "bytes", "tuning bytes")


def decimals_of(board: Board, name: str) -> int:
    """Enough for about four significant digits."""
    metric = board.benchmark.outcome.metric(name)
    return 2 if metric.scale == "percent" or metric.by_median else max(4 - round(math.log10(board.unit_of(name))), 0)


def metric_texts(board: Board, name: str, values: Iterable[float]) -> list[str]:
    factor, decimals = board.benchmark.outcome.metric(name).factor, decimals_of(board, name)
    return [fixed(factor * value, decimals) for value in values]


def status_text(status: str, rerun: int | None, repeats: int) -> str:
    """A status with how many repeats were rerun, as in `rerun (1 of 20)`."""
    return status if rerun is None else f"{status} ({rerun:,} of {repeats:,})"


def text_tables(board: Board, columns: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Each division's table, by its title, without the columns that are empty in it."""
    tables = {}
    for division, frame in _all_columns(board).items():
        frame = frame[[column for column in columns if column in frame]]
        tables[DIVISION_TITLES[division]] = frame.loc[:, (frame != "").any()].reset_index(drop=True)
    return tables


@functools.lru_cache(maxsize=1)
def _all_columns(board: Board) -> dict[str, pd.DataFrame]:
    """A page shows several views of one board."""
    frames = {}
    for division, part in board.standings().groupby("division", sort=False):
        frame = pd.DataFrame([_cells(record, board) for record in part.to_dict("records")], part.index)
        for name in (name for name in board.benchmark.metrics[1:] if name in part):
            title = board.benchmark.outcome.metric(name).title
            # Papers print two digits.
            published = [fixed(100 * value, 0) for value in part[name]]
            frame[title] = np.where(part["status"] == "published", published, metric_texts(board, name, part[name]))
        frames[str(division)] = frame
    return frames


def other_metrics(board: Board) -> list[str]:
    names = (name for name in board.benchmark.metrics[1:] if name != "prevalence")
    return ["method", *(board.benchmark.outcome.metric(name).title for name in names)]


def _cells(record: dict[str, Any], board: Board) -> dict[str, str]:
    known = {key: value for key, value in record.items() if pd.notna(value)}
    factor, decimals = board.ranking.factor, decimals_of(board, board.metric)

    def score(value: float) -> str:
        return fixed(factor * value, decimals)

    def interval(name: str) -> Interval:
        return Interval(*(known.get(name + part, math.nan) for part in ("", "_low", "_high")))

    def difference(name: str) -> str:
        found = interval(name)
        return (
            "same"
            if max(map(abs, vars(found).values())) < 1e-7 * board.unit
            else with_interval(found, factor, decimals)
        )

    mean, published = interval("mean"), known["status"] == "published"
    bounds = f" [{100 * mean.low:.0f}, {100 * mean.high:.0f}]" if published and "mean_low" in known else ""
    # With one silo, figures across silos would only repeat the mean.
    across = known if board.several_silos else {}
    weighted = {} if board.benchmark.by_patients else across
    return {
        "rank": str(known.get("rank", "")),
        "tie": "diverged" if known.get("diverged") else "tie" if known.get("tied") else "",
        "method": known["method"],
        "mean": fixed(100 * mean.estimate, 0) + bounds if published else score(mean.estimate),
        "joining": score(known.get("joining", math.nan)) if board.some_ride_free else "",
        "free-riding": score(known.get("free_riding", math.nan)),
        "vs local": difference("vs_local"),
        "vs centralized": difference("vs_centralized"),
        "vs pooled": difference("vs_pooled"),
        **{f"weighted vs {to}": difference(f"weighted_vs_{to}") for to in ("local", "pooled", "leader") if weighted},
        "vs fedavg": difference("vs_fedavg"),
        "vs leader": difference("vs_leader"),
        "LSO gap": difference("lso_gap"),
        "weighted mean": score(weighted.get("weighted_mean", math.nan)),
        "worst silo": score(across.get("worst_silo", math.nan)),
        "better than alone": f"{known['better_than_alone']} of {known['silos']}"
        if "better_than_alone" in across
        else "",
        **{
            key.replace("_", " "): f"{known[key]:,}" if key in known else ""
            for key in ("rounds", "bytes", "tuning_bytes")
        },
        "ε, δ": f"{known['epsilon']:g}, {known['delta']:g}" if "epsilon" in known else "",
        "status": status_text(known["status"], known.get("repeats_rerun"), board.benchmark.repeats),
    }


def board_text(board: Board, format: str = "table", *, status: bool = True) -> str:
    """The whole board. `csv` and `json` hold every figure as it is stored; the others are for reading."""
    if format in ("csv", "json"):
        return render(rounded(board.standings(), board.unit), format)
    title = board.benchmark.title
    if format == "latex":
        label = "synthetic data" if board.benchmark.synthetic else "real data"
        tables = text_tables(board, RANKING)
        mean = {"mean": f"{board.ranking.title} ({label})"}
        return "\n".join(f"% {name}\n{render(table.rename(columns=mean), format)}" for name, table in tables.items())
    markdown = format == "markdown"
    views = (
        [RANKING, WEIGHTED, SPREAD, other_metrics(board)]
        if markdown
        else [[c for c in BRIEF if status or c != "status"]]
    )
    tables_by_view = [text_tables(board, columns) for columns in views]
    opening = (verdict(board), f"{explanation(board)} {divisions_text(board)}")
    parts = [f"# {title}\n" if markdown else f"{title}\n", *map(wrapped, filter(None, opening))]
    for division in tables_by_view[0]:
        if len(tables_by_view[0]) > 1:
            parts.append(f"## {division}\n" if markdown else f"{division}:\n")
        parts += [render(view[division], format) for view in tables_by_view if len(view[division].columns) > 1]
    return "\n".join(parts)


def wrapped(text: str) -> str:
    return textwrap.fill(text, 110, break_on_hyphens=False) + "\n"


def rounded(frame: pd.DataFrame, unit: float = 1.0) -> pd.DataFrame:
    """Return the scores to six decimals, or more in a small `unit`, so that a table is the same on every machine."""
    decimals = 6 - 2 * min(round(math.log10(unit)), 0)
    scores = [name for name in frame.select_dtypes("float").columns if name not in ("epsilon", "delta")]
    return frame.assign(**{name: frame[name].round(decimals) + 0.0 for name in scores})

"""A board's standings as one table: each row's rank, its figures, and its differences from the references."""

from collections.abc import Iterator
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedbench.engine.scores import CENTRALIZED, CENTRALIZED_MIXED
from fedbench.leaderboard.rows import ADAPTERS, STANDARD, Row
from fedbench.metrics.averages import av_w
from fedbench.models.lora import LORA

if TYPE_CHECKING:
    from fedbench.leaderboard.board import Board


def standings_of(board: "Board") -> pd.DataFrame:
    records = [record for rows in board.divisions.values() for record in _division(board, rows)]
    for name, figures in board.benchmark.published.items():
        main = figures[board.metric]
        record = {"division": STANDARD, "method": name, "status": "published", "mean": main.estimate}
        others = {metric: figure.estimate for metric, figure in figures.items() if metric != board.metric}
        records.append(record | {"mean_low": main.low, "mean_high": main.high} | others)
    frame = pd.DataFrame(records)
    counts = ("rank", "diverged", "repeats_rerun", "better_than_alone", "silos", "rounds", "bytes", "tuning_bytes")
    frame = frame.astype({name: "Int64" for name in counts if name in frame})
    return frame.assign(data="synthetic" if board.benchmark.synthetic else "real")


def _division(board: "Board", rows: list[Row]) -> Iterator[dict[str, Any]]:
    """A row's rank counts the better means. The rows above the first that loses to the leader are `tied`."""
    leader = board.leader(rows) or rows[0]
    means = [board.mean_merit(row) for row in rows if row.ranked]
    steady = [row for row in rows if row.ranked and not board.diverged(row)]
    ties = list(takewhile(lambda row: _ties_with(board, row, leader), steady))
    for row in rows:
        own = board.mean_merit(row)
        ranked = row.ranked and not board.benchmark.unranked_because
        rank = 1 + sum(mean > own for mean in means) if ranked else None
        tied = ranked and row in ties and len(ties) > 1
        yield {
            "division": row.division,
            "rank": rank,
            "tied": tied,
            "diverged": board.diverged(row),
        } | _figures(board, row, leader)


def _ties_with(board: "Board", row: Row, leader: Row) -> bool:
    """A noisy row has a wide paired interval, so it also needs a mean within the leader's own interval."""
    own, theirs = (board.interval(board.merit(board.counted(one))) for one in (row, leader))
    return board.standing(row, row.series, leader, leader.series) == 0 and not own.estimate < theirs.low - 1e-7


def _fedavg(board: "Board", row: Row) -> Row | None:
    """The row that "vs fedavg" is against. Adapters have their own."""
    name = f"fedavg-{LORA}" if row.division == ADAPTERS else "fedavg"
    return next((other for other in board.rows if other.name == name), None)


def _figures(board: "Board", row: Row, leader: Row) -> dict[str, Any]:
    values, alone, uncertainty = board.counted(row), board.alone(row), board.benchmark.uncertainty
    pooled, fedavg = board.pooled(row), _fedavg(board, row)
    joining, free_riding = board.joining_and_free_riding(row)
    figures: dict[str, Any] = {"method": row.name, "status": row.entry.status}
    figures["repeats_rerun"] = row.entry.repeats_rerun
    compared = {
        "mean": values,
        "vs_local": values - board.counted(row, alone),
        "vs_pooled": values - (board.counted(pooled) if pooled else np.nan),
        "vs_centralized": values - board.counted(row, CENTRALIZED),
        "vs_mixed": values - board.counted(row, CENTRALIZED_MIXED),
        "vs_fedavg": values - (board.counted(fedavg) if fedavg else np.nan),
        "vs_leader": values - board.counted(leader),
        "lso_gap": values - free_riding,
    }
    intervals = {name: board.interval(by_silo) for name, by_silo in compared.items()}
    for name in ("mean", "vs_local", "vs_pooled", "vs_mixed", "vs_leader"):
        intervals[f"weighted_{name}"] = uncertainty.interval(av_w(compared[name], board.patients(row)))
    for name, found in intervals.items():
        figures |= {name: found.estimate, f"{name}_low": found.low, f"{name}_high": found.high}
    gains = board.per_silo(board.merit(compared["vs_local"]))
    figures |= {
        "local_reference": None if np.isnan(gains).all() else alone.method,
        "pooled_reference": pooled and pooled.name,
        "joining": uncertainty.estimate(board.over_silos(joining)),
        "free_riding": uncertainty.estimate(board.over_silos(free_riding)),
        "worst_silo": (np.fmin if board.ranking.sign > 0 else np.fmax).reduce(board.per_silo(values)),
        "better_than_alone": None if row.series == alone or np.isnan(gains).all() else int((gains > 1e-7).sum()),
        "silos": int((~np.isnan(gains)).sum()),
    }
    for metric in board.benchmark.metrics[1:]:
        figures[metric] = float(board.over_silos(board.per_silo(board.counted(row, metric=metric), metric)))
    costs = ("rounds", "bytes", "tuning_bytes", "epsilon", "delta")
    # Nothing is known of how imported predictions were made.
    known = row.method if row.method and row.method.runtime != "imported" else None
    return figures | {key: getattr(known, key, None) for key in costs}

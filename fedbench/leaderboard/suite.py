"""Methods ranked across the suite's boards. The benchmark is the unit (Demšar 2006)."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit
from scipy.stats import rankdata

from fedbench.benchmarks import suite
from fedbench.engine.evaluation import SITE_DIFFERENCES
from fedbench.engine.scores import CENTRALIZED, CENTRALIZED_MIXED, LOCAL, Series
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.rows import Row
from fedbench.metrics.intervals import Interval
from fedbench.running.manifest import REFERENCES

RIVALS = {"local": "local", "centralized": "centralized", "mixed": "centralized-mixed", "fedavg": "fedavg"}
"""What every row is compared with, by the ending of its columns."""
DIFFERENCES = ("outcome", "columns", "unshared")


@dataclass(frozen=True)
class Placing:
    """A method or a reference on one board."""

    board: Board
    row: Row
    series: Series

    @cached_property
    def values(self) -> np.ndarray:
        return self.board.counted(self.row, self.series)

    @cached_property
    def score(self) -> float:
        return self.board.interval(self.values).estimate

    def gain_over(self, other: "Placing") -> Interval:
        """Paired, as a share of the other's score, and above 0 where this one is better."""
        return self.board.interval(self.board.ranking.sign * (self.values - other.values) / abs(other.score))

    def standing_against(self, other: "Placing") -> int | None:
        return self.board.standing(self.row, self.series, other.row, other.series)


class SuiteBoard:
    def __init__(
        self, boards: Mapping[str, Board], differences: Mapping[str, Mapping[str, float]] | None = None
    ) -> None:
        self.boards = {name: boards[name] for name in suite.BOARDS if name in boards and boards[name].rows}
        self.differences = differences or {name: _stated_differences(board) for name, board in self.boards.items()}
        self.placings = _references(self.boards) | _methods(self.boards)
        self.whole = [
            name
            for name, own in self.placings.items()
            if len(own) == len(suite.BOARDS)
            and all(one.row.ranked for one in own.values() if not one.series.is_reference)
        ]

    def is_method(self, name: str) -> bool:
        return not next(iter(self.placings[name].values())).series.is_reference

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """Of the rows that are on every board, by board. Scores that agree to rounding share their ranks."""
        ranks = {}
        for name, board in self.boards.items():
            merits = board.merit(np.array([self.placings[row][name].score for row in self.whole]))
            ranks[name] = rankdata(-np.nan_to_num(merits, nan=-np.inf).round(6))
        return pd.DataFrame(ranks, self.whole)

    def standings(self) -> pd.DataFrame:
        """A row for each method and reference. One that is not on every board has no rank."""
        frame = pd.DataFrame([self._standing(name) for name in self.placings])
        frame = frame.sort_values(["mean_rank", "boards", "method"], ascending=[True, False, True], ignore_index=True)
        frame.insert(0, "rank", frame["mean_rank"].rank(method="min"))
        counts = [name for name in frame if name.startswith(("wins", "ties", "losses")) or name.endswith("bytes")]
        return frame.astype(dict.fromkeys(["rank", "rounds", "repeats_rerun", *counts], "Int64")).assign(data="real")

    def by_board(self) -> pd.DataFrame:
        """Every row's result on every board, beside how far that board's sites differ."""
        records = []
        for board in self.boards:
            for name, own in self.placings.items():
                if board in own:
                    record = {"benchmark": board, "method": name, "metric": self.boards[board].metric}
                    record |= {"score": own[board].score, "rank": self.ranks[board].get(name, math.nan)}  # type: ignore[dict-item]
                    record |= {"diverged": self.boards[board].diverged(own[board].row, own[board].series)}  # type: ignore[dict-item]
                    for ending, rival in RIVALS.items():
                        found = vars(self.gain(name, rival, board)).values()
                        record |= dict(
                            zip((f"gain_vs_{ending}{end}" for end in ("", "_low", "_high")), found, strict=True)
                        )
                    records.append(record | {f"differ_{key}": self.differences[board].get(key) for key in DIFFERENCES})
        return pd.DataFrame(records).assign(data="real")

    def gain(self, name: str, rival: str, board: str) -> Interval:
        one, other = (self.placings.get(row, {}).get(board) for row in (name, rival))
        return one.gain_over(other) if one and other else Interval(math.nan)

    def leader(self, board: str) -> str | None:
        """The federated method with the best mean there."""
        sign = self.boards[board].ranking.sign
        methods = [name for name, own in self.placings.items() if board in own and self.is_method(name)]
        return max(methods, key=lambda name: round(sign * self.placings[name][board].score, 6), default=None)

    def _standing(self, name: str) -> dict[str, Any]:
        own = self.placings[name]
        ranks = self.ranks.loc[name] if name in self.whole else pd.Series(math.nan, suite.BOARDS)
        reach = stdtrit(len(ranks) - 1, 0.975) * ranks.sem()
        figures = {
            "method": name,
            "boards": len(own),
            "mean_rank": ranks.mean(),
            "mean_rank_low": np.maximum(ranks.mean() - reach, 1),
            "mean_rank_high": np.minimum(ranks.mean() + reach, len(self.whole)),
            "development_rank": ranks[list(suite.DEVELOPMENT)].mean(),
            "held_back_rank": ranks[list(suite.HELD_BACK)].mean(),
        }
        for ending, rival in RIVALS.items():
            theirs = {} if name == rival else self.placings.get(rival, {})
            results = (own[board].standing_against(theirs[board]) for board in own if board in theirs)
            signs = Counter(result for result in results if result is not None)
            counts = {"wins": signs[1], "ties": signs[0], "losses": signs[-1]}
            figures |= {f"{word}_vs_{ending}": count if signs else None for word, count in counts.items()}
        runs = [placing.row.entry.run.manifest for placing in own.values() if self.is_method(name)]
        entries = [placing.row.entry for placing in own.values()]
        least = min(entries, key=lambda entry: (entry.repeats_rerun or 0) / entry.run.scores.repeats)
        statuses = {entry.status for entry in entries}
        rerun = statuses <= {"rerun", "approximate"}
        return figures | {
            "rounds": max((run.rounds for run in runs), default=None),
            "median_bytes": round(np.median([run.bytes for run in runs])) if runs else None,
            "most_bytes": max((run.bytes for run in runs), default=None),
            "diverged": sum(bool(one.board.diverged(one.row, one.series)) for one in own.values()),
            "status": "self-reported" if not rerun else "approximate" if "approximate" in statuses else "rerun",
            "repeats_rerun": least.repeats_rerun if rerun else None,
            "repeats": least.run.scores.repeats,
        }


def _model_of(board: Board, row: Row) -> str:
    model = row.entry.run.manifest.model
    return model.name if model else "linear" if "convex" in board.benchmark.offers else "mlp"


def _references(boards: Mapping[str, Board]) -> dict[str, dict[str, Placing]]:
    """Those of the linear model on the benchmark's own columns, wherever a board has them."""
    found: dict[str, dict[str, Placing]] = defaultdict(dict)
    for name, board in boards.items():
        rows = [row for row in board.rows if LOCAL in row.scores.values and CENTRALIZED_MIXED in row.scores.values]
        if rows:
            row = min(rows, key=lambda row: (row.entry.run.manifest.own_features, _model_of(board, row) != "linear"))
            for title, series in zip(RIVALS.values(), (board.alone(row), CENTRALIZED, CENTRALIZED_MIXED), strict=False):
                found[title][name] = Placing(board, row, series)
    return dict(found)


def _methods(boards: Mapping[str, Board]) -> dict[str, dict[str, Placing]]:
    """Entries of one name are one row if they ran the same code, settings and model. A bare name is linear."""
    versions: dict[str, dict[str, dict[str, Placing]]] = defaultdict(lambda: defaultdict(dict))
    for name, board in boards.items():
        for row in (row for row in board.rows if row.method):
            run, model = row.entry.run.manifest, _model_of(board, row)
            title = row.name.removesuffix(f"-{model}") + ("" if model == "linear" else f"-{model}")
            code = (run.method, run.built_in or run.hashes.get("method"), run.hashes.get("model"), run.settings)
            versions[title][repr(code)][name] = Placing(board, row, row.series)
    found = {title: max(own.values(), key=len) for title, own in versions.items()}
    # What is on one board alone was meant for that board.
    return {title: own for title, own in found.items() if len(own) > 1 or len(found) == 1}


def _stated_differences(board: Board) -> Mapping[str, float]:
    manifests = (row.entry.run.manifest for row in board.rows if row.entry.name == REFERENCES)
    return next((manifest.details.get(SITE_DIFFERENCES, {}) for manifest in manifests), {})

"""Methods ranked across a suite's boards. The benchmark is the unit (Demšar 2006)."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy

from fedbench.benchmarks.suites import Suite
from fedbench.engine.evaluation import SITE_DIFFERENCES
from fedbench.engine.scores import FILED, LOCAL, POOLED, Series
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.rows import Row, model_name
from fedbench.metrics.intervals import Interval
from fedbench.running.manifest import REFERENCES

RIVALS = {
    "local": "local",
    "pooled": "pooled",
    "centralized": "centralized",
    "mixed": "centralized-mixed",
    "fedavg": "fedavg",
}
"""What every row is compared with, by the ending of its columns. `pooled` is each board's best pooled reference."""
DIFFERENCES = ("outcome", "columns", "unshared")
THRIFTY = 2
"""A thrifty method sends at most this many times FedAvg's bytes, on every board."""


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

    def gain_over(self, other: "Placing | None") -> Interval:
        """Paired, as a share of the other's score, and above 0 where this one is better."""
        if other is None:
            return Interval(math.nan)
        return self.board.interval(self.board.ranking.sign * (self.values - other.values) / abs(other.score))

    def standing_against(self, other: "Placing") -> int | None:
        return self.board.standing(self.row, self.series, other.row, other.series)


Placings = dict[str, dict[str, Placing]]
"""By the row's name, and then by board."""


class SuiteBoard:
    def __init__(
        self, suite: Suite, boards: Mapping[str, Board], differences: Mapping[str, Mapping[str, float]] | None = None
    ) -> None:
        self.suite = suite
        self.boards = {name: boards[name] for name in suite.boards if name in boards and boards[name].rows}
        self.differences = differences or {name: _stated_differences(board) for name, board in self.boards.items()}
        self.placings = _references(self.boards, suite.model) | _methods(self.boards, suite.model)
        self._best_pooled = self.placings.pop("pooled", {})
        self.whole = [
            name
            for name, own in self.placings.items()
            if len(own) == len(suite.boards)
            and all(one.row.ranked for one in own.values() if not one.series.is_reference)
        ]

    @cached_property
    def with_encoders(self) -> "SuiteBoard | None":
        """The boards that have a pretrained encoder, ranked by themselves."""
        if not set(self.suite.with_encoders) & set(self.boards):
            return None
        return SuiteBoard(self.suite.only(self.suite.with_encoders), self.boards, self.differences)

    def is_method(self, name: str) -> bool:
        return not next(iter(self.placings[name].values())).series.is_reference

    def placing(self, name: str, board: str) -> Placing | None:
        return (self._best_pooled if name == "pooled" else self.placings.get(name, {})).get(board)

    def gain(self, name: str, rival: str, board: str) -> Interval:
        one = self.placing(name, board)
        return one.gain_over(self.placing(rival, board)) if one else Interval(math.nan)

    def results(self, name: str, rival: str) -> dict[str, int]:
        """Return the result on each board: 1 for a win over the rival, 0 for a tie, and -1 for a loss."""
        pairs = ((board, own, self.placing(rival, board)) for board, own in self.placings[name].items())
        found = {board: own.standing_against(theirs) for board, own, theirs in pairs if theirs and name != rival}
        return {board: result for board, result in found.items() if result is not None}

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """The ranks of the rows that are on every board, by board. Scores that agree to rounding share their ranks."""
        ranks = {}
        for name, board in self.boards.items():
            merits = board.merit(np.array([self.placings[row][name].score for row in self.whole]))
            ranks[name] = scipy.stats.rankdata(-np.nan_to_num(merits, nan=-np.inf).round(6))
        return pd.DataFrame(ranks, self.whole)

    def standings(self) -> pd.DataFrame:
        """A row for each method and reference. One that is not on every board has no rank."""
        return self._standings.copy()

    def ranked_methods(self) -> pd.DataFrame:
        """The standings of the federated methods that have a rank, from the best."""
        return self._standings.dropna(subset=["rank", "rounds"])

    @property
    def leading_method(self) -> str | None:
        """The federated method with the best mean rank, as every page and table names it."""
        return next(iter(self.ranked_methods()["method"]), None)

    def distinct_methods(self) -> list[str]:
        """The ranked methods from the best, each by the best of its settings and models."""
        best: dict[object, str] = {}
        for name in self.ranked_methods()["method"]:
            best.setdefault(self.any_row(name).family, name)
        return list(best.values())

    def close_rivals(self, name: str) -> list[str]:
        """The other methods that `name` does not clearly outrank, by a paired t interval over the benchmarks."""
        rivals = [one for one in self.distinct_methods() if self.any_row(one).family != self.any_row(name).family]
        gaps = {rival: self.ranks.loc[rival] - self.ranks.loc[name] for rival in rivals}
        return [rival for rival, gap in gaps.items() if not gap.mean() > _reach(gap)]

    def any_row(self, name: str) -> Row:
        return next(iter(self.placings[name].values())).row

    def best_thrifty(self) -> str | None:
        methods = self.ranked_methods()
        return next(iter(methods["method"][methods["most_bytes_ratio"] <= THRIFTY]), None)

    def by_board(self) -> pd.DataFrame:
        """Every row's result on every board, beside how far that board's sites differ."""
        records = []
        for board in self.boards:
            for name, own in self.placings.items():
                if placing := own.get(board):
                    record: dict[str, Any] = {"benchmark": board, "method": name, "metric": placing.board.metric}
                    record |= {"score": placing.score, "rank": self.ranks[board].get(name, math.nan)}
                    record |= {"diverged": placing.board.diverged(placing.row, placing.series)}
                    for ending, rival in RIVALS.items():
                        found = vars(self.gain(name, rival, board)).values()
                        record |= dict(
                            zip((f"gain_vs_{ending}{end}" for end in ("", "_low", "_high")), found, strict=True)
                        )
                    records.append(record | {f"differ_{key}": self.differences[board].get(key) for key in DIFFERENCES})
        return pd.DataFrame(records).assign(data="real")

    @cached_property
    def _standings(self) -> pd.DataFrame:
        frame = pd.DataFrame([self._ranking(name) | self._counts(name) | self._costs(name) for name in self.placings])
        frame = frame.sort_values(["mean_rank", "boards", "method"], ascending=[True, False, True], ignore_index=True)
        frame.insert(0, "rank", frame["mean_rank"].rank(method="min"))
        if apart := self.with_encoders:
            theirs = apart.standings().set_index("method")
            frame = frame.join(theirs[["rank", "mean_rank"]].add_prefix("encoder_"), on="method")
        counts = [name for name in frame if name.startswith(("wins", "ties", "losses")) or name.endswith("bytes")]
        return frame.astype(dict.fromkeys(["rank", "rounds", "repeats_rerun", *counts], "Int64")).assign(data="real")

    def _ranking(self, name: str) -> dict[str, Any]:
        ranks = self.ranks.loc[name] if name in self.whole else pd.Series(math.nan, self.suite.boards)
        reach = _reach(ranks)
        return {
            "method": name,
            "boards": len(self.placings[name]),
            "mean_rank": ranks.mean(),
            "mean_rank_low": np.maximum(ranks.mean() - reach, 1),
            "mean_rank_high": np.minimum(ranks.mean() + reach, len(self.whole)),
            "development_rank": ranks[list(self.suite.development)].mean(),
            "held_back_rank": ranks[list(self.suite.held_back)].mean(),
        }

    def _counts(self, name: str) -> dict[str, int | None]:
        counts: dict[str, int | None] = {}
        for ending, rival in RIVALS.items():
            signs = Counter(self.results(name, rival).values())
            words = {"wins": signs[1], "ties": signs[0], "losses": signs[-1]}
            counts |= {f"{word}_vs_{ending}": count if signs else None for word, count in words.items()}
        return counts

    def _costs(self, name: str) -> dict[str, Any]:
        """What the row sent, and how it was checked."""
        own, fedavg = self.placings[name], self.placings.get("fedavg", {})
        runs = {board: placing.row.entry.run.manifest for board, placing in own.items() if self.is_method(name)}
        ratios = [runs[board].bytes / fedavg[board].row.entry.run.manifest.bytes for board in runs.keys() & fedavg]
        entries = [placing.row.entry for placing in own.values()]
        least = min(entries, key=lambda entry: (entry.repeats_rerun or 0) / entry.run.scores.repeats)
        statuses = {entry.status for entry in entries}
        rerun = statuses <= {"rerun", "approximate"}
        return {
            "rounds": max((run.rounds for run in runs.values()), default=None),
            "median_bytes": round(np.median([run.bytes for run in runs.values()])) if runs else None,
            "most_bytes": max((run.bytes for run in runs.values()), default=None),
            "median_bytes_ratio": np.median(ratios) if ratios else math.nan,
            "most_bytes_ratio": max(ratios, default=math.nan),
            "diverged": sum(bool(one.board.diverged(one.row, one.series)) for one in own.values()),
            "status": "self-reported" if not rerun else "approximate" if "approximate" in statuses else "rerun",
            "repeats_rerun": least.repeats_rerun if rerun else None,
            "repeats": least.run.scores.repeats,
        }


def _reach(values: pd.Series) -> float:
    """Half the width of the 95% t interval of their mean."""
    return scipy.special.stdtrit(len(values) - 1, 0.975) * values.sem()


def _other_model(board: Board, row: Row, usual: str | None) -> str | None:
    """The name of the row's model, unless that is the suite's."""
    model = row.entry.run.manifest.model
    name = model_name(model) if model else board.benchmark.model.kind if usual else None
    return None if name == usual else name


def _references(boards: Mapping[str, Board], model: str | None) -> Placings:
    """Return the references of the suite's model on the benchmark's own columns, wherever a board has them."""
    found: Placings = defaultdict(dict)
    for name, board in boards.items():
        if rows := [row for row in board.rows if LOCAL in row.scores.values]:
            row = min(
                rows, key=lambda row: (row.entry.run.manifest.own_features, bool(_other_model(board, row, model)))
            )
            found["local"][name] = Placing(board, row, board.alone(row))
            for series in filter(row.scores.values.__contains__, POOLED):
                holder = next((own for own in rows if own.series == series and series in FILED), row)
                found[series.method][name] = Placing(board, holder, series)
            if best := board.pooled(row):
                found["pooled"][name] = Placing(board, best, best.series)
    return dict(found)


def _methods(boards: Mapping[str, Board], usual: str | None) -> Placings:
    """Entries of one name are one row if they ran the same code, settings and model. A bare name has the suite's."""
    versions: dict[str, Placings] = defaultdict(lambda: defaultdict(dict))
    for name, board in boards.items():
        for row in (row for row in board.rows if row.method):
            run, model = row.entry.run.manifest, _other_model(board, row, usual)
            title = row.name.removesuffix(f"-{ending}") if (ending := model or usual) else row.name
            title += f"-{model}" if model else ""
            code = (run.method, run.built_in or run.hashes.get("method"), run.hashes.get("model"), run.settings)
            versions[title][repr(code)][name] = Placing(board, row, row.series)
    found = {title: max(own.values(), key=len) for title, own in versions.items()}
    # What is on one board alone was meant for that board.
    return {title: own for title, own in found.items() if len(own) > 1 or len(found) == 1}


def _stated_differences(board: Board) -> Mapping[str, float]:
    manifests = (row.entry.run.manifest for row in board.rows if row.entry.name == REFERENCES)
    return next((manifest.details.get(SITE_DIFFERENCES, {}) for manifest in manifests), {})

"""Comparing runs of one benchmark, each against the first."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pandas as pd

from fedbench.engine.benchmark import Benchmark
from fedbench.leaderboard.board import Board
from fedbench.leaderboard.entries import Entry
from fedbench.running.run import Run
from fedbench.utils import keys
from fedbench.utils.errors import FedbenchError


def _pairing(run: Run) -> dict[str, object]:
    """What must be equal, from the plainest cause of a difference to the least plain."""
    manifest = run.manifest
    return {
        "benchmark": manifest.benchmark,
        "benchmark's version": manifest.benchmark_version,
        "seed": manifest.seed,
        "number of repeats": run.scores.repeats,
        "silos": sorted(set(run.scores.silos) - set(manifest.lost_silos)),
        **{f"{key} hash": str(manifest.hashes.get(key))[:12] for key in ("data", "splits")},
    }


class Comparison:
    def __init__(self, benchmark: Benchmark, runs: Mapping[str, Run]) -> None:
        (first, base), *others = runs.items()
        for name, run in others:
            for what, theirs in _pairing(run).items():
                if theirs != (ours := _pairing(base)[what]):
                    raise FedbenchError(
                        f"{first} and {name} cannot be paired: they differ in the {what}, {ours} and {theirs}."
                    )
        entries = []
        for name, run in runs.items():
            if not (own := [series for series in run.scores.values if not series.is_reference]):
                raise FedbenchError(f"{name} holds only references, and no method to compare.")
            entries.append(Entry(name, dataclasses.replace(run, scores=run.scores.only(own))))
        self.board, self.runs = Board(benchmark, entries), runs
        self.rows = sorted(self.board.rows, key=lambda row: list(runs).index(row.name))

    def differences(self) -> dict[str, str]:
        """Each run's settings that not all share."""
        stated = {name: self._settings(run) for name, run in self.runs.items()}
        varied = {
            key
            for own in stated.values()
            for key in own
            if any(other.get(key) != own[key] for other in stated.values())
        }
        return {
            name: ", ".join(f"{key}={own[key]}" for key in own if key in varied and own[key] is not None)
            for name, own in stated.items()
        }

    def _settings(self, run: Run) -> dict[str, Any]:
        manifest = run.manifest
        parts = {
            "method": manifest.method,
            "model": manifest.model and manifest.model.name,
            "runtime": manifest.runtime,
        }
        parts["source"] = None if manifest.built_in else str(manifest.hashes.get("method"))[:8]
        return parts | manifest.settings | keys.defaults(self.board.benchmark.budget) | manifest.budget

    def figures(self) -> pd.DataFrame:
        """Scores are as they are stored."""
        board, differences, records = self.board, self.differences(), []
        for row in self.rows:
            values, manifest = board.counted(row), row.entry.run.manifest
            gap = board.interval(values - board.counted(self.rows[0]))
            record = {"run": row.name, "settings": differences[row.name], "metric": board.metric}
            joining, free_riding = board.joining_and_free_riding(row)
            figures = {
                "mean": board.interval(values).estimate,
                **dict(zip(("difference", "low", "high"), vars(gap).values(), strict=True)),
                "diverged": board.diverged(row),
                "joining": board.interval(joining).estimate,
                "free_riding": board.interval(free_riding).estimate,
            }
            records.append(record | figures | {"rounds": manifest.rounds, "bytes": manifest.bytes})
        return pd.DataFrame(records).assign(data="synthetic" if board.benchmark.synthetic else "real")

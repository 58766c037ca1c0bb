"""A run's scores in all silos' test rows together, and in each level of a column, with the calibration error."""

from collections.abc import Mapping
from itertools import groupby, pairwise

import numpy as np
import pandas as pd

from fedbench.engine.benchmark import Benchmark
from fedbench.metrics.calibration_error import calibration_error
from fedbench.metrics.metric import Metric
from fedbench.outcomes.of_datasets import base_of
from fedbench.running.predictions import Predictions
from fedbench.utils.errors import FedbenchError, unknown_name

ALL, UNKNOWN, PATIENTS, CALIBRATION_ERROR = "all", "unknown", "rows", "calibration_error"
MOST_LEVELS, _MOST_NUMBERS = 50, 10

Levels = Mapping[str, pd.Categorical]
"""Each row's level, by silo. All have the same categories."""


def levels_of(benchmark: Benchmark, column: str) -> Levels:
    """Return the rows' levels of a column. One with many numbers is cut at the quartiles of all silos' rows."""
    if benchmark.data.kind != "tables":
        raise FedbenchError(f"--by takes a column, and {benchmark.name} is no table. Give --predictions instead.")
    frames = benchmark.dataset
    known = [one.name for one in (*frames.all_columns, *benchmark.outcome.columns)]
    if column not in known:
        raise unknown_name("column", column, known)
    values = pd.concat(
        [frame[column] for frame in frames.values() if column in frame],
        keys=[silo for silo, frame in frames.items() if column in frame],
    )
    if pd.api.types.is_numeric_dtype(values):
        cuts = np.unique(values.quantile([0.25, 0.5, 0.75], interpolation="lower"))
        names = [
            f"up to {cuts[0]:.12g}",
            *(f"over {a:.12g} to {b:.12g}" for a, b in pairwise(cuts)),
            f"over {cuts[-1]:.12g}",
        ]
        if values.nunique() > _MOST_NUMBERS:
            values = pd.cut(values, [-np.inf, *cuts, np.inf], labels=names)
        else:
            values = values.astype("category").cat.rename_categories(lambda value: f"{value:.12g}")
    values = values.astype("category").cat.remove_unused_categories()
    if len(names := list(map(str, values.cat.categories))) > MOST_LEVELS:
        raise FedbenchError(
            f"--by takes up to {MOST_LEVELS} levels, and {column} has {len(names)}. Take another column."
        )
    levels, values = [f"{column} = {name}" for name in names] + [f"{column} {UNKNOWN}"], values.cat.codes
    return {
        silo: pd.Categorical.from_codes(
            values[silo] % len(levels) if column in frame else [len(names)] * len(frame), levels
        )
        for silo, frame in frames.items()
    }


def metrics_of(benchmark: Benchmark) -> dict[str, Metric]:
    """Return the benchmark's main metrics, and the calibration error where there are risks."""
    outcome = base_of(benchmark.outcome)
    scorer = benchmark.outcome if benchmark.data.kind == "tables" else outcome
    names = [
        name
        for name in benchmark.metrics
        if name in outcome.metrics or (name == benchmark.metrics[0] and scorer is benchmark.outcome)
    ]
    found = {name: metric for name in names if (metric := scorer.metric(name)).better}
    if outcome.name in ("binary", "classes"):
        found[CALIBRATION_ERROR] = Metric(calibration_error, "calibration error", "lower")
    return found


@np.errstate(all="ignore")
def scores_by_level(predictions: Predictions, benchmark: Benchmark, levels: Levels | None) -> pd.DataFrame:
    """Return the rows of `subgroups.parquet`. The metric `rows` is the level's number of test rows."""
    outcome, metrics, found = base_of(benchmark.outcome), metrics_of(benchmark), []
    names = [ALL, *(next(iter(levels.values())).categories if levels else ())]
    for (series, repeat), keys in groupby(sorted(predictions), lambda key: key[:2]):
        parts = {key[2]: predictions[key] for key in keys}
        outputs = np.concatenate([one.outputs for one in parts.values()])
        targets = outcome.pooled([one.targets[None] for one in parts.values()])[0]
        codes = (
            np.concatenate([levels[silo].codes[one.rows] for silo, one in parts.items()])
            if levels
            else np.zeros(len(outputs))
        )
        for code, name in enumerate(names, -1):
            if (rows := (codes == code) | (code < 0)).any():
                scores = {key: one.compute(outputs[rows][None], targets[rows][None])[0] for key, one in metrics.items()}
                found += [(*series, repeat, name, *pair) for pair in ({PATIENTS: rows.sum()} | scores).items()]
    frame = pd.DataFrame(found, columns=["method", "arm", "repeat", "level", "metric", "value"])
    return frame.assign(level=pd.Categorical(frame["level"], names).remove_unused_categories())

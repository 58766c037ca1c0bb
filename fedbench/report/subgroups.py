"""A run's scores by the levels of a column, as a table and a page's section."""

from collections.abc import Iterator

import pandas as pd

from fedbench.engine.benchmark import Benchmark
from fedbench.report.numbers import digits, fixed
from fedbench.report.page import Block, Heading, Table
from fedbench.running.subgroups import PATIENTS, metrics_of

_CAPTION = "Means over repeats, of scores in all silos' test rows together. `subgroups.parquet` has each repeat's."


def table_of(scores: pd.DataFrame, benchmark: Benchmark) -> pd.DataFrame:
    """Return a row of text for each level and each method or reference."""
    means = scores.groupby(["level", "arm", "method", "metric"], observed=True)["value"].mean().unstack()
    levels, arms, methods = (means.index.get_level_values(key) for key in ("level", "arm", "method"))
    names = [
        method if arm in ("federated", "untrained") or arm in method else f"{method}, {arm}"
        for method, arm in zip(methods, arms, strict=True)
    ]
    table = pd.DataFrame(
        {"level": levels.astype(str), "method": names, "rows": [f"{one:,.0f}" for one in means[PATIENTS]]}
    )
    for name, metric in metrics_of(benchmark).items():
        shown = (
            digits(one, 4) if metric.scale == "units" else fixed(one * metric.factor, 2 if metric.factor > 1 else 4)
            for one in means[name]
        )
        table[metric.title] = list(shown)
    return table


def blocks(scores: pd.DataFrame, benchmark: Benchmark) -> Iterator[Block]:
    yield Heading("By subgroup" if scores["level"].nunique() > 1 else "All test rows together")
    yield Table(table_of(scores, benchmark), _CAPTION)

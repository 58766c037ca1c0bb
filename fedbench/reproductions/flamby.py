"""What the reproductions of FLamby share: its cyclic method, and setting means over seeds beside its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from fedbench.core import Federation
from fedbench.reading.report import counted
from fedbench.report.figures import COLOURS, figure
from fedbench.report.numbers import fixed
from fedbench.report.page import Picture
from fedbench.reproductions.base import COMPARISON_COLUMNS, Reproduction, ReproductionRequest
from fedbench.strategies.fedavg import FedAvg

SEEDS = 5
LEAST_TOLERANCE = 0.03
POOLED, BASE_RATE = "pooled", "base-rate"
POOLED_TEST = "pooled test set"

BySeed = dict[tuple[str, str], np.ndarray]
"""Each seed's score, by method and column."""


@dataclass(frozen=True)
class FlambyCyclic(FedAvg):
    """What FLamby's class computes: in each round one hospital trains its own copy, and the `first` copy is scored."""

    first: str = ""

    def federate(self, fed: Federation) -> Iterator[Tensor]:
        copies = dict.fromkeys(fed.sizes, fed.initial_weights)
        for round in range(fed.rounds):
            cycle, turn = divmod(round, len(copies))
            silo = fed.shuffled(cycle)[turn]
            copies[silo] = fed.ask(self.local, copies[silo], silos=[silo])[silo]
            yield copies[self.first]


class PublishedScores(NamedTuple):
    mean: float = np.nan
    sd: float = np.nan

    @property
    def tolerance(self) -> float:
        return max(LEAST_TOLERANCE, 2 * self.sd)


Figures = Mapping[tuple[str, str], PublishedScores]


def figures_of(table: Mapping[str, tuple[tuple[float, float], ...]], columns: tuple[str, ...]) -> Figures:
    return {
        (method, column): PublishedScores(*pair)
        for method, pairs in table.items()
        for column, pair in zip(columns, pairs, strict=True)
    }


def compared(
    request: ReproductionRequest, folder: Path, metric: str, found: BySeed, published: Figures, notes: tuple[str, str]
) -> Reproduction:
    """The first note follows the verdict, and the second the picture."""
    cells = [(metric, *key, published.get(key, PublishedScores()).mean, seeds.mean()) for key, seeds in found.items()]
    title = f"{request.benchmark.title}: {metric} over {counted(len(request.options(SEEDS).repeats), 'seed')}"
    reason = request.why_no_verdict(SEEDS)
    _draw(path := folder / f"{metric.lower()}.png", title, metric, found, published, judged=not reason)
    picture = Picture(
        path, "Means, with bars of one SD over seeds." + " The grey band is the tolerance." * (not reason)
    )
    matches, verdict = (None, reason) if reason else judge(found, published)
    comparison, summary = pd.DataFrame(cells, columns=COMPARISON_COLUMNS), _summary(found, published)
    return Reproduction(title, comparison, summary, matches, f"{verdict} {notes[0]}", [picture, notes[1]])


def judge(found: BySeed, published: Figures) -> tuple[bool, str]:
    misses = {key: abs(found[key].mean() - known.mean) for key, known in published.items()}
    rule = f"{LEAST_TOLERANCE}, or two published SDs if that is more"
    if failed := [", ".join(key) for key, miss in misses.items() if not miss <= published[key].tolerance]:
        return False, f"Not reproduced. These differ by more than {rule}: {'; '.join(failed)}."
    largest = f"The largest difference is {max(misses.values()):.3f}."
    return True, f"Reproduced: all {len(misses)} published figures are within {rule}. {largest}"


def _summary(found: BySeed, published: Figures) -> pd.DataFrame:
    rows: dict[str, dict[str, str]] = {}
    for (method, column), seeds in found.items():
        known = published.get((method, column))
        row = rows.setdefault(method, {"method": method})
        row[f"{column}: published"] = f"{known.mean:.3f} ± {known.sd:.3f}" if known else ""
        row[f"{column}: obtained"] = fixed(seeds.mean(), 3) + (f" ± {seeds.std(ddof=1):.3f}" if len(seeds) > 1 else "")
    return pd.DataFrame(rows.values())


def _draw(path: Path, title: str, metric: str, found: BySeed, published: Figures, *, judged: bool) -> None:
    methods, columns = (list(dict.fromkeys(part)) for part in zip(*published, strict=True))
    with figure(path, title, (8, 1.5 + 0.3 * len(methods)), synthetic=False) as canvas:
        for plot, column in zip(canvas.subplots(1, 2, sharex=True, sharey=True), columns, strict=True):
            rows = np.arange(len(methods))
            known = [published[method, column] for method in methods]
            (means, sds), reach = np.array(known).T, np.array([one.tolerance for one in known])
            ours = np.array([found[method, column] for method in methods])
            spread = ours.std(1, ddof=1) if ours.shape[1] > 1 else None
            if judged:
                plot.barh(rows, 2 * reach, 0.7, means - reach, color="#eeeeee")
            plot.errorbar(means, rows - 0.14, xerr=sds, fmt="s", color=COLOURS[6], label="published")
            plot.errorbar(ours.mean(1), rows + 0.14, xerr=spread, fmt="o", color=COLOURS[0], label="obtained")
            if (BASE_RATE, column) in found:
                plot.axvline(found[BASE_RATE, column].mean(), color=COLOURS[1], linestyle=":", label=BASE_RATE)
            plot.set_yticks(rows, methods)
            plot.use_sticky_edges = False
            plot.set(title=column, xlabel=metric, ylim=(len(rows) - 0.5, -0.5))
        canvas.legend(*plot.get_legend_handles_labels(), loc="outside lower center", ncols=3)

"""Runtimes side by side, in result and in time per round."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import Scored
from fedbench.engine.timing import PARTS
from fedbench.metrics.averages import mean_of_defined
from fedbench.report.figures import figure
from fedbench.report.numbers import fixed
from fedbench.report.page import Block, Picture, Table, write_page
from fedbench.report.tables import render
from fedbench.utils.files import write_text

TOLERANCE = 1e-9
_METHOD = (
    "All silos ran on one machine, in Flower's simulation or NVFlare's simulator, so no time here is a real network's. "
    "Computing is at a silo. Transfer is a message's way there and back, with the framework's polling. Waiting is for "
    "slower silos and for the server. Each is a mean over silos and the rounds after the first. A round carries "
    "every repeat, arm and tuning candidate that runs at the time. In process, the whole run is divided by its "
    "rounds, and the bytes are those of one federation's tensors. The total leaves out the framework's start."
)


@dataclass(frozen=True, repr=False)
class RuntimeComparison:
    benchmark: Benchmark
    results: Mapping[str, Sequence[Scored]]
    """Each runtime's scores of each method. `local` is what the others are held to."""

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each method and runtime. `difference` is the largest over all scores, from those in process."""
        metric, rows = self.benchmark.metrics[0], []
        for position, local in enumerate(self.results["local"]):
            federated = next(iter(local.scores.values))
            for runtime, results in self.results.items():
                result = results[position]
                timing = result.details["timing"]
                score = mean_of_defined(result.scores.of(federated, metric).ravel())
                row = {"method": federated.method, "runtime": runtime, metric: float(score)}
                row["difference"] = largest_difference(result, local)
                rows.append(row | timing["per_round"] | {"seconds": timing["seconds"]})
        return pd.DataFrame(rows).assign(data="synthetic" if self.benchmark.synthetic else "real")

    @property
    def agree(self) -> bool:
        return bool((self.table["difference"] <= TOLERANCE).all())

    def write(self, folder: Path) -> None:
        synthetic, plot = self.benchmark.synthetic, folder / "time-per-round.png"
        write_text(folder / "runtimes.csv", render(self.table, "csv"))
        labels = [f"{row.method}, {row.runtime}" for row in self.table.itertuples()]
        with figure(plot, "Time per round", (7.5, 1.5 + 0.35 * len(labels)), synthetic=synthetic) as canvas:
            axes, left = canvas.subplots(), np.zeros(len(labels))
            for part in PARTS:
                bars = axes.barh(labels, self.table[part], left=left, label=part)
                left = left + self.table[part].to_numpy()
            axes.bar_label(bars, [f"{total:.3g} s" for total in left], padding=3)
            axes.set(xlabel="seconds", xlim=(0, 1.15 * left.max() or 1))
            axes.invert_yaxis()
            canvas.legend(loc="outside lower center", ncols=len(PARTS))
        blocks: list[Block] = [self._verdict, Table(self._shown()), Picture(plot, _METHOD)]
        write_page(folder / "report.html", f"Runtimes: {self.benchmark.title}", blocks, synthetic=synthetic)

    def __repr__(self) -> str:
        title = f"{self.benchmark.name}{' (synthetic data)' if self.benchmark.synthetic else ''}"
        return f"{title}\n{render(self._shown())}{self._verdict}"

    @property
    def _verdict(self) -> str:
        if self.agree:
            return f"Every runtime gave the in-process scores, to {TOLERANCE:g}."
        return f"Scores differ from those in process by up to {self.table['difference'].max():.3g}."

    def _shown(self) -> pd.DataFrame:
        table, metric = self.table, self.benchmark.metrics[0]
        return pd.DataFrame(
            {
                "method": table["method"],
                "runtime": table["runtime"],
                metric: [fixed(value, 4) for value in table[metric]],
                "largest difference": [f"{value:.2g}" for value in table["difference"]],
                **{f"{part}, s/round": [fixed(value, 3) for value in table[part]] for part in PARTS},
                "kB/round": [f"{value / 1000:,.1f}" for value in table["bytes"]],
                "total, s": [fixed(value, 1) for value in table["seconds"]],
            }
        )


def largest_difference(result: Scored, reference: Scored) -> float:
    """A score that is undefined in only one of the two differs without bound."""
    ours, theirs = (
        np.stack([one.scores.values[key] for key in reference.scores.values]) for one in (result, reference)
    )
    differing = ~((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))
    return float(np.nan_to_num(np.abs(ours[differing] - theirs[differing]), nan=np.inf, posinf=np.inf).max(initial=0))

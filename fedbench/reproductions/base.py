"""What every reproduction is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from fedbench.engine.benchmark import Benchmark
from fedbench.engine.options import Options
from fedbench.report.notebook import fragment
from fedbench.report.page import Block, Heading
from fedbench.report.tables import render

COMPARISON_COLUMNS = ["table", "row", "column", "published", "obtained"]


@dataclass(frozen=True)
class ReproductionRequest:
    benchmark: Benchmark
    figure: int | None = None
    repeats: int | None = None
    seed: int | None = None
    jobs: int = 1
    ray_address: str | None = None

    def options(self, published_repeats: int) -> Options:
        repeats = published_repeats if self.repeats is None else self.repeats
        seed = self.benchmark.seed if self.seed is None else self.seed
        return Options(range(repeats), seed, self.jobs, ray_address=self.ray_address)

    def why_no_verdict(self, published_repeats: int) -> str | None:
        """How this run departs from the published protocol, if it does."""
        repeats = len(self.options(published_repeats).repeats)
        if repeats < published_repeats:
            return f"Shortened run: {repeats:,} of the published {published_repeats:,} repeats. No verdict."
        if repeats > published_repeats or self.seed not in (None, self.benchmark.seed):
            return "These are not the published splits, because the seed or the repeats differ. No verdict."
        return None


@dataclass(frozen=True, repr=False)
class Reproduction:
    title: str
    comparison: pd.DataFrame
    """With `COMPARISON_COLUMNS`. `published` is NaN where the package has no figure."""
    summary: pd.DataFrame
    """The headline figures, as text."""
    matches: bool | None
    """Whether every figure is within its tolerance. None if the run allows no verdict."""
    verdict: str
    blocks: Sequence[Block] = field(default=())
    """The rest of the page."""
    page: Path | None = None

    def __repr__(self) -> str:
        return f"{self.title}\n\n{render(self.summary)}\n{self.verdict}"

    def _repr_html_(self) -> str:
        return fragment(Heading(self.title), self.summary, self.verdict)


def judge(comparison: pd.DataFrame, tolerance: float) -> tuple[bool, str]:
    """Whether all published figures in `comparison` were obtained within `tolerance`, and a sentence saying so."""
    judged = comparison.dropna(subset="published")
    misses = (judged["obtained"] - judged["published"]).abs().fillna(float("inf"))
    worst = judged.loc[misses.idxmax()]
    where = f"The largest difference is {misses.max():.3f}, at {worst['table']} {worst['row']}/{worst['column']}."
    if (failed := int((misses > tolerance).sum())) > 0:
        return False, f"Not reproduced: {failed} of {len(judged)} figures differ by more than {tolerance}. {where}"
    return True, f"Reproduced: all {len(judged)} published figures are within {tolerance}. {where}"

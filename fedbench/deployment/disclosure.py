"""A site's own rules on what may leave it. They lie in its folder, and the server has no say in them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logit

from fedbench import schema
from fedbench.benchmarks.own import OwnBenchmark
from fedbench.columns import Column, as_numbers
from fedbench.deployment.study import Study
from fedbench.engine.tables.features import Features, apply_features
from fedbench.engine.tables.indicators import Indicators
from fedbench.errors import FedbenchError, listed
from fedbench.files import write_json
from fedbench.outcomes.base import Outcome
from fedbench.scalars import number, whole

RULES = "disclosure.json"
FORMAT_VERSION = 1
_MOST_LISTED = 12


@dataclass(frozen=True)
class Rules:
    """The defaults are DataSHIELD's."""

    min_count: int = 3
    """No cell may hold fewer patients, unless it holds none."""
    max_terms: float = 0.33
    """The most coefficients that a model may have for each row."""

    def __post_init__(self) -> None:
        if whole("min_count", self.min_count) < 1 or not 0 < number("max_terms", self.max_terms) < float("inf"):
            raise FedbenchError("min_count must be 1 or more, and max_terms above 0.")

    def __str__(self) -> str:
        return f"cells of {self.min_count} or more patients, and at most {self.max_terms:g} terms for each row"

    def is_small(self, counts: np.ndarray) -> np.ndarray:
        return (counts > 0) & (counts < self.min_count)

    def write(self, folder: Path) -> None:
        content = {"min_count": int(self.min_count), "max_terms": float(self.max_terms)}
        write_json(folder / RULES, {"format_version": FORMAT_VERSION, **content})


def rules_in(folder: Path, study: Study) -> Rules | None:
    """Without its own file, a deployed site has the defaults, unless it holds one of fedbench's public tables."""
    if (folder / RULES).exists():
        return schema.read(folder / RULES, Rules, "a site's disclosure rules", FORMAT_VERSION)
    public = not isinstance(study.benchmark, OwnBenchmark) and study.benchmark.name != "spc"
    return None if study.simulated or public else Rules()


class Refused(FedbenchError):
    """Its message is for the hospital. The server may hear only `public`."""

    public = "Its disclosure rules refuse this study. `fedbench site`, run there, says what to merge or drop."


@dataclass(frozen=True)
class Inspection:
    """Of one site's table, as one of the study's methods would see it."""

    rules: Rules
    frame: pd.DataFrame
    columns: tuple[Column, ...]
    outcome: Outcome
    features: Features | None

    def require_safe(self, trainings: Sequence[np.ndarray]) -> None:
        """`trainings` are the rows of each split that the site would train on."""
        everything = (*self.columns, *self.outcome.columns)
        values, design = as_numbers(self.frame, everything), self._design()
        for rows in (np.arange(len(values)), *(one for one in trainings if len(one) < len(values))):
            faults = list(self._small_cells(values[rows], everything)) or list(self._model_faults(design.iloc[rows]))
            if faults:
                where = "" if len(rows) == len(values) else f" In a split that trains on {len(rows)} of its rows:"
                more = [f"And {len(faults) - _MOST_LISTED} more."] if len(faults) > _MOST_LISTED else []
                lines = "".join(f"\n  - {fault}" for fault in (*faults[:_MOST_LISTED], *more))
                raise Refused(
                    f"This site allows {self.rules}, so it has sent nothing.{where}{lines}\n"
                    'To merge, write "rare" = "common" below [values.COLUMN] in a file for --mapping, and give --data '
                    "again. --min-count and --max-terms change the rules."
                )

    def _design(self) -> pd.DataFrame:
        return apply_features(self.features or Indicators(self.columns), self.frame, self.columns)

    def _small_cells(self, values: np.ndarray, columns: Sequence[Column]) -> Iterator[str]:
        small = self.rules.is_small
        for column, own in zip(columns, values.T, strict=True):
            known, name = own[~np.isnan(own)], column.name
            if small(np.array(len(known))):
                yield f"{name} is known for only {len(known)}. Empty those cells, or drop the column."
            elif small(np.array(unknown := len(own) - len(known))):
                yield f"{name} is missing for only {unknown}. Fill those cells, or drop those rows."
            if column.levels:
                counts = np.bincount(known.astype(int), minlength=len(column.levels))
                for level in np.flatnonzero(small(counts)):
                    far = np.abs(np.arange(len(counts)) - level) if column.kind == "ordinal" else -counts
                    common = column.levels[np.where(counts >= self.rules.min_count, far, np.inf).argmin()]
                    yield (
                        f"{name} is {column.levels[level]!r} for only {counts[level]}. Merge that level with another, "
                        f"such as {common!r}, or drop those rows."
                    )
            elif small(np.array(odd := _off_the_mode(known))):
                yield f"{name} differs from its usual value for only {odd}. Drop those rows, or the column."

    def _model_faults(self, design: pd.DataFrame) -> Iterator[str]:
        for name in design:
            if self.rules.is_small(np.array(odd := _off_the_mode(design[name].to_numpy()))):
                yield f"The term {name} sets apart only {odd}. Merge them with a neighbour, or drop those rows."
        varying = design.loc[:, design.nunique() > 1]
        terms, allowed = (1 + varying.shape[1]) * self.outcome.outputs, int(self.rules.max_terms * len(design))
        if terms > allowed:
            yield (
                f"The model has {terms} terms here, and {len(design)} rows allow {allowed}. Drop columns from the "
                "study, or merge levels."
            )
        elif self.rules.min_count > 1 and (names := _isolating(varying)):
            yield f"Together, {listed(names, 6)} set one patient apart. Drop that row, or one of those columns."


def _off_the_mode(values: np.ndarray) -> int:
    return len(values) - int(np.unique(values, return_counts=True)[1].max(initial=0))


def _isolating(design: pd.DataFrame) -> list[str]:
    """The terms of a combination that is 1 for one patient and 0 for all others: a row of leverage 1."""
    if design.empty:
        return []
    centred = ((design - design.mean()) / design.std()).to_numpy()
    left, sizes, right = np.linalg.svd(centred, full_matrices=False)
    kept = sizes > 1e-10 * sizes[0]
    leverage = np.square(left[:, kept]).sum(1) + 1 / len(design)
    if leverage.max() < 1 - 1e-9:
        return []
    combination = np.abs((left[leverage.argmax(), kept] / sizes[kept]) @ right[kept])
    return list(design.columns[combination > 1e-3 * combination.max()])


def withheld(
    rules: Rules, outcome: Outcome, metrics: Sequence[str], outputs: np.ndarray, truth: np.ndarray
) -> np.ndarray:
    """Which metrics of these test patients would rest on a small cell."""
    flags = [outcome.columns.index(column) for column in outcome.columns if column in outcome.flags or column.levels]
    columns = truth.reshape(len(truth), -1).T[flags or ([0] if outcome.name == "binary" else [])].astype(float)
    counts = [
        len(truth),
        *(count for one in columns for count in np.unique(one[~np.isnan(one)], return_counts=True)[1]),
    ]
    held = np.full(len(metrics), rules.is_small(np.array(counts)).any())
    for position, name in enumerate(metrics if outcome.name == "binary" else ()):
        if threshold := re.fullmatch(r".*_(\d+)", name):
            cells = np.bincount(2 * (outputs >= logit(int(threshold[1]) / 100)) + truth.astype(int))
            held[position] |= rules.is_small(cells).any()
    return held

"""The two ways to score a scan: as lesions to detect, or as labels to outline."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedbench.datasets.picai import Study
from fedbench.imaging.detections import Detections
from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.lesion import Cohort, read_metrics, score_cases, write_metrics
from fedbench.metrics.lesion.metrics_file import strict
from fedbench.metrics.overlap import mean_over_labels
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.contours import Contours
from fedbench.outcomes.segmentation import EXTRACTION
from fedbench.utils.files import read_json, write_json
from fedbench.utils.progress import log

Predicted = Iterable[tuple[str, np.ndarray, np.ndarray]]
"""Each study's name, its maps as `Scorer.mean` gives them, and its mask."""


class Results(Protocol):
    """Of some studies, one by one."""

    @property
    def cases(self) -> Mapping[str, Any]: ...

    @property
    def score(self) -> float: ...

    def subset(self, names: Iterable[str]) -> "Results": ...


class Scorer(Protocol):
    def mean(self, outputs: Iterable[Tensor]) -> np.ndarray:
        """An ensemble's maps of one study, from its members' logits."""

    def marked(self, maps: np.ndarray) -> np.ndarray:
        """What a file of predictions keeps of them: a value for each voxel."""

    def judged(self, predicted: Predicted) -> Results: ...

    def pooled(self, cases: Mapping[str, Any]) -> Results: ...

    def write(self, path: Path, results: Any, synthetic: bool) -> None: ...

    def read(self, path: Path) -> Results: ...

    def draws(
        self, file: Detections, studies: Sequence[Study], copies: np.ndarray, patient_of: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Each metric, in each (draws, patients) row of `copies`."""


def scorer_of(outcome: Outcome) -> Scorer:
    return Outlines(outcome) if isinstance(outcome, Contours) else LESIONS


class Lesions:
    def mean(self, outputs: Iterable[Tensor]) -> np.ndarray:
        return np.mean([logits.sigmoid().numpy() for logits in outputs], axis=0)

    def marked(self, maps: np.ndarray) -> np.ndarray:
        return EXTRACTION(maps)

    def judged(self, predicted: Predicted) -> Cohort:
        # A network that has hardly trained marks whole volumes, and the scorer would warn of each.
        def quiet(record: logging.LogRecord) -> bool:
            return record.module != "matching"

        log.addFilter(quiet)
        try:
            return score_cases(predicted, EXTRACTION)
        finally:
            log.removeFilter(quiet)

    def pooled(self, cases: Mapping[str, Any]) -> Cohort:
        return Cohort(cases)

    def write(self, path: Path, results: Cohort, synthetic: bool) -> None:
        write_metrics(path, results, {"synthetic": synthetic})

    def read(self, path: Path) -> Cohort:
        return read_metrics(path)

    def draws(
        self, file: Detections, studies: Sequence[Study], copies: np.ndarray, patient_of: np.ndarray
    ) -> dict[str, np.ndarray]:
        dice = mean_of_defined(file.dice(studies), weights=copies[:, patient_of])
        return self.resampled(file.score(studies), studies, copies, patient_of) | {"dice": dice}

    def resampled(
        self, cohort: Cohort, studies: Sequence[Study], copies: np.ndarray, patient_of: np.ndarray
    ) -> dict[str, np.ndarray]:
        figures = cohort.subset(study.case for study in studies).resampled(copies, patient_of)
        return dict(zip(("auroc", "ap", "score"), figures, strict=True))


LESIONS = Lesions()


@dataclass(frozen=True)
class Overlaps:
    cases: Mapping[str, Sequence[float | None]]
    """Each study's Dice by label, or None for a label that is neither there nor predicted."""

    @property
    def score(self) -> float:
        return float(mean_over_labels(np.array(list(self.cases.values()), float)))

    def subset(self, names: Iterable[str]) -> "Overlaps":
        return Overlaps({name: self.cases[name] for name in names if name in self.cases})


@dataclass(frozen=True)
class Outlines:
    outcome: Contours

    def mean(self, outputs: Iterable[Tensor]) -> np.ndarray:
        """Of the logits, as nnU-Net takes it."""
        total, count = torch.tensor(0.0), 0
        for logits in outputs:
            total, count = total + logits, count + 1
        return (total / count).numpy()

    def marked(self, maps: np.ndarray) -> np.ndarray:
        return maps.argmax(0).astype(np.uint8)

    def judged(self, predicted: Predicted) -> Overlaps:
        dice = {name: self.outcome.overlaps(self.marked(maps), mask).tolist() for name, maps, mask in predicted}
        return Overlaps(strict(dice))

    def pooled(self, cases: Mapping[str, Any]) -> Overlaps:
        return Overlaps(cases)

    def write(self, path: Path, results: Overlaps, synthetic: bool) -> None:
        write_json(path, {"format_version": 2, "synthetic": synthetic, "dice": dict(results.cases)})

    def read(self, path: Path) -> Overlaps:
        return Overlaps(read_json(path)["dice"])

    def draws(
        self, file: Detections, studies: Sequence[Study], copies: np.ndarray, patient_of: np.ndarray
    ) -> dict[str, np.ndarray]:
        file.require_exactly(studies)
        rows = []
        for study in studies:
            labels, grid = study.read_mask()
            rows.append(self.outcome.of_image(file.of(study.case, labels.shape), labels, grid.spacing[::-1]))
        weights = copies[:, patient_of]
        return {name: mean_over_labels(np.array([row[name] for row in rows]), weights) for name in rows[0]}

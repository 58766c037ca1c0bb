"""The two ways to score a scan: as lesions to detect, or as labels to outline."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbench.datasets.scans.studies import Study
from fedbench.imaging.detections import Detections
from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.lesion import Cohort, read_metrics, score_cases, write_metrics
from fedbench.metrics.lesion.metrics_file import strict
from fedbench.metrics.overlap import dice_of, mean_over_labels
from fedbench.outcomes.segmentation import EXTRACTION, Segmentation
from fedbench.utils.files import read_json, write_json
from fedbench.utils.progress import log

Predicted = Iterable[tuple[str, np.ndarray, np.ndarray]]
"""Each study's name, its maps as a scorer's `mean` gives them, and its mask."""


class Lesions:
    def mean(self, outputs: Iterable[Tensor]) -> np.ndarray:
        """Return an ensemble's maps of one study, from its members' logits."""
        return np.mean([logits.sigmoid().numpy() for logits in outputs], axis=0)

    def marked(self, maps: np.ndarray) -> np.ndarray:
        """Return what a file of predictions keeps of the maps: a value for each voxel."""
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

    def write(self, path: Path, results: Any, synthetic: bool) -> None:
        write_metrics(path, results, {"synthetic": synthetic})

    def read(self, path: Path) -> Cohort:
        return read_metrics(path)

    def draws(
        self, file: Detections, studies: Sequence[Study], copies: np.ndarray, patient_of: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return each metric in each (draws, patients) row of `copies`. Dice takes confidences of a half or more."""
        each = np.array([dice_of(found >= 0.5, mask) for _, found, mask, _ in file.with_masks(studies)])
        dice = mean_of_defined(each, weights=copies[:, patient_of])
        return self.resampled(file.score(studies), studies, copies, patient_of) | {"dice": dice}

    def resampled(
        self, cohort: Cohort, studies: Sequence[Study], copies: np.ndarray, patient_of: np.ndarray
    ) -> dict[str, np.ndarray]:
        figures = cohort.subset(study.case for study in studies).resampled(copies, patient_of)
        return dict(zip(("auroc", "ap", "score"), figures, strict=True))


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
    outcome: Segmentation

    def mean(self, outputs: Iterable[Tensor]) -> np.ndarray:
        """Return the mean of the logits, as nnU-Net takes it."""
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

    def write(self, path: Path, results: Any, synthetic: bool) -> None:
        write_json(path, {"format_version": 2, "synthetic": synthetic, "dice": dict(results.cases)})

    def read(self, path: Path) -> Overlaps:
        return Overlaps(read_json(path)["dice"])

    def draws(
        self, file: Detections, studies: Sequence[Study], copies: np.ndarray, patient_of: np.ndarray
    ) -> dict[str, np.ndarray]:
        rows = [
            self.outcome.of_image(found, mask, grid.spacing[::-1]) for _, found, mask, grid in file.with_masks(studies)
        ]
        weights = copies[:, patient_of]
        return {name: mean_over_labels(np.array([row[name] for row in rows]), weights) for name in rows[0]}


Scorer = Lesions | Outlines
Results = Cohort | Overlaps
"""Some studies' results, one by one."""
LESIONS = Lesions()


def scorer_of(outcome: Segmentation) -> Scorer:
    return Outlines(outcome) if outcome.classes else LESIONS

"""Scans as a `Holding`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedbench.core import Predictor
from fedbench.datasets.picai import Prepared, Study
from fedbench.engine.arms import Member, Target
from fedbench.engine.methods import blamed_on_method
from fedbench.learners.imaging import Cases
from fedbench.metrics.lesion import CaseResult, Cohort, score_cases
from fedbench.outcomes.segmentation import EXTRACTION
from fedbench.progress import log


@dataclass(frozen=True)
class ScanHolding:
    """One fold. A centre is scored on the studies that this fold holds out."""

    prepared: Prepared
    fold: int
    held_out: dict[str, CaseResult] = field(default_factory=dict)
    """Each study's result under its centre's final model. The folds' together make a centre's cohort."""

    def training(self, member: Member) -> Cases:
        studies = self.prepared.studies.select(*member.hospitals, fold=self.fold, part="train")
        return Cases(self.prepared, tuple(study.case for study in studies), self.prepared.settings.spacing)

    def score(self, target: Target, predict: Predictor, final: bool) -> np.ndarray:
        cohort = validate(self.prepared, self.prepared.studies.select(target.hospital, fold=self.fold), predict)
        if final:
            self.held_out.update(cohort.cases)
        return np.array([[cohort.score]])


def probabilities(predictor: Predictor, image: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    with blamed_on_method():
        return predictor(Cases.unlabelled(image, spacing))[0].sigmoid().numpy()


def validate(prepared: Prepared, studies: Sequence[Study], predictor: Predictor) -> Cohort:
    """On the preprocessed grid, which spares every round the resampling."""

    def predicted(study: Study) -> tuple[str, np.ndarray, np.ndarray]:
        volume = prepared[study.case]
        return study.case, probabilities(predictor, volume.image, prepared.settings.spacing), volume.mask

    # A network that has hardly trained marks whole volumes, and the scorer would warn of each.
    def quiet(record: logging.LogRecord) -> bool:
        return record.module != "matching"

    log.addFilter(quiet)
    try:
        return score_cases(map(predicted, studies), EXTRACTION)
    finally:
        log.removeFilter(quiet)

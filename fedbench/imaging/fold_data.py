"""The scans of one fold, as a trial trains on them and is scored."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from fedbench.core import Predictor
from fedbench.data.scans import Volumes
from fedbench.datasets.scans.studies import Study
from fedbench.engine.arms import Member, Target
from fedbench.imaging.scoring import LESIONS, Results, Scorer
from fedbench.learners.imaging import Cases
from fedbench.user_code.blame import blamed_on_user


@dataclass(frozen=True)
class FoldData:
    """Implements `TrialData`. A centre is scored on the studies that this fold holds out."""

    prepared: Volumes
    fold: int
    scorer: Scorer = LESIONS
    held_out: dict[str, Any] = field(default_factory=dict)
    """Each study's result under its centre's final model. The folds' together make a centre's cohort."""

    def training(self, member: Member) -> Cases:
        studies = self.prepared.studies.select(*member.hospitals, fold=self.fold, part="train")
        return Cases(self.prepared.__getitem__, tuple(study.case for study in studies), self.prepared.spacing)

    def score(self, target: Target, predict: Predictor, final: bool) -> np.ndarray:
        studies = self.prepared.studies.select(target.hospital, fold=self.fold)
        results = validate(self.prepared, studies, predict, self.scorer)
        if final:
            self.held_out.update(results.cases)
        return np.array([[results.score]])


def outputs_of(predictor: Predictor, image: np.ndarray, spacing: tuple[float, ...]) -> Tensor:
    with blamed_on_user():
        return predictor(Cases.unlabelled(image, spacing))[0]


def validate(prepared: Volumes, studies: Sequence[Study], predictor: Predictor, scorer: Scorer = LESIONS) -> Results:
    """Return the predictor's results on the preprocessed grid, which spares every round the resampling."""

    def predicted(study: Study) -> tuple[str, np.ndarray, np.ndarray]:
        volume = prepared[study.case]
        return study.case, scorer.mean([outputs_of(predictor, volume.image, prepared.spacing)]), volume.mask.clip(0)

    return scorer.judged(map(predicted, studies))

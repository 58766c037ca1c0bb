"""The five folds of an arm, and the ensemble of the round that they chose."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path

import numpy as np

from fedbench.core import Predictor
from fedbench.datasets.picai import Prepared, Study
from fedbench.engine.arms import Arm
from fedbench.engine.images.design import History
from fedbench.engine.images.detections import write_detections
from fedbench.engine.images.holding import probabilities
from fedbench.engine.images.jobs import JOURNAL, FoldJob
from fedbench.engine.trials import Cost
from fedbench.metrics.lesion import Cohort
from fedbench.outcomes.segmentation import EXTRACTION
from fedbench.progress import progress_bar
from fedbench.runtimes.site import global_predictor


@dataclass(frozen=True, eq=False)
class Ensemble:
    """All but `arm`, `folder`, `done` and `prune` need the five jobs to have ended."""

    arm: Arm
    jobs: tuple[FoldJob, ...]
    folder: Path
    external: str

    @property
    def done(self) -> bool:
        return all(job.done for job in self.jobs)

    @property
    def cost(self) -> Cost:
        return reduce(Cost.maximum, (job.cost for job in self.jobs))

    @cached_property
    def history(self) -> History:
        return History([job.rounds() for job in self.jobs])

    @property
    def chosen_round(self) -> int:
        return self.history.chosen_round

    def seconds_per_round(self, clock: str = "seconds") -> float:
        """The median, of `seconds` or `cpu_seconds`. A round that was resumed is timed only in part."""
        return float(np.median([round[clock] for rounds in self.history.rounds for round in rounds]))

    def timing(self) -> dict[str, object]:
        """For a manifest. It is of the training itself, which an earlier command may have done."""
        seconds = sum(round["seconds"] for rounds in self.history.rounds for round in rounds)
        parts = {"computing": round(self.seconds_per_round(), 5), "transfer": 0.0, "waiting": 0.0}
        return {
            "seconds": round(seconds, 5),
            "per_round": parts | {"bytes": self.cost.bytes // max(self.cost.rounds, 1)},
        }

    def held_out(self) -> Cohort:
        """Every study, scored by the last round of the fold that did not train on it."""
        return Cohort({name: case for job in self.jobs for name, case in job.held_out().cases.items()})

    def prune(self) -> None:
        """Keep the chosen round and the last. Until all five folds have ended, any round may yet be chosen."""
        for job in self.jobs if self.done else ():
            shutil.rmtree(job.folder / JOURNAL, ignore_errors=True)
            for round in set(range(1, len(job.rounds()))) - {self.chosen_round}:
                job.checkpoint(round).unlink(missing_ok=True)

    def detections(self) -> Path:
        """The file of the ensemble's detection maps at the external centre."""
        if not (path := self.folder / "detections.parquet").exists():
            prepared = self.jobs[0].prepared
            folds = [global_predictor(job.strategy, *job.load(self.chosen_round)) for job in self.jobs]
            detect_at(self.external, path, prepared, mean_of(folds, prepared.settings.spacing))
        return path


def mean_of(predictors: Sequence[Predictor], spacing: tuple[float, ...]) -> Callable[[np.ndarray], np.ndarray]:
    """From an image to the mean of the predictors' probability maps."""
    return lambda image: np.mean([probabilities(predictor, image, spacing) for predictor in predictors], axis=0)


def detect_at(centre: str, path: Path, prepared: Prepared, predict: Callable[[np.ndarray], np.ndarray]) -> None:
    """Probabilities go back to each mask's own grid before lesions are extracted, as a submitter's would."""

    def detect(study: Study) -> tuple[str, np.ndarray]:
        volume = prepared[study.case]
        return study.case, EXTRACTION(volume.restore(predict(volume.image), study.read_mask()[1]))

    studies = prepared.studies[centre]
    maps = progress_bar("predicting", len(studies), "case", iterable=map(detect, studies))
    write_detections(path, maps, synthetic=prepared.studies.card.synthetic)

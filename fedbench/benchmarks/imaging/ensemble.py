"""The five folds of an arm, the round that their validation scores choose, and the ensemble of that round."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path

import numpy as np

from fedbench.benchmarks.base import Cost
from fedbench.benchmarks.imaging.arms import EXTERNAL, Arm
from fedbench.benchmarks.imaging.detections import write_detections
from fedbench.benchmarks.imaging.fold import EXTRACTION, FoldJob, probabilities
from fedbench.core import Predictor
from fedbench.datasets.picai import Prepared, Study
from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.lesion import Cohort
from fedbench.progress import progress_bar
from fedbench.runtimes.site import global_predictor


@dataclass(frozen=True, eq=False)
class Ensemble:
    """All but `arm`, `folder`, `done` and `prune` need the five jobs to have ended."""

    arm: Arm
    jobs: tuple[FoldJob, ...]
    folder: Path

    @property
    def done(self) -> bool:
        return all(job.done for job in self.jobs)

    @property
    def cost(self) -> Cost:
        return reduce(Cost.or_more, (job.cost for job in self.jobs))

    @cached_property
    def validation(self) -> np.ndarray:
        """(folds, rounds, the arm's centres): the global model's PI-CAI score, or NaN where it is undefined."""
        return np.array([[list(round["validation"].values()) for round in rounds] for rounds in self._rounds], float)

    @property
    def curve(self) -> np.ndarray:
        """Each round's mean over folds and centres."""
        return np.array([mean_of_defined(scores.ravel()) for scores in self.validation.swapaxes(0, 1)])

    @property
    def chosen_round(self) -> int:
        return best_round(self.curve)

    def seconds_per_round(self, clock: str = "seconds") -> float:
        """The median, of `seconds` or `cpu_seconds`. A round that was resumed is timed only in part."""
        return float(np.median([round[clock] for rounds in self._rounds for round in rounds]))

    def timing(self) -> dict[str, object]:
        """For a manifest. It is of the training itself, which an earlier command may have done."""
        seconds = sum(round["seconds"] for rounds in self._rounds for round in rounds)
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
            shutil.rmtree(job.folder / "journal", ignore_errors=True)
            for round in set(range(1, len(job.rounds()))) - {self.chosen_round}:
                job.checkpoint(round).unlink(missing_ok=True)

    def detections(self) -> Path:
        """The file of the ensemble's detection maps at the external centre."""
        if not (path := self.folder / "detections.parquet").exists():
            prepared = self.jobs[0].prepared
            folds = [global_predictor(job.strategy, *job.load(self.chosen_round)) for job in self.jobs]
            detect_at_external(path, prepared, mean_of(folds, prepared.settings.spacing))
        return path

    @cached_property
    def _rounds(self) -> list[list[dict]]:
        # A method may stop early, and sooner in one fold than in another.
        rounds = [job.rounds() for job in self.jobs]
        return [own[: min(map(len, rounds))] for own in rounds]


def best_round(curve: np.ndarray) -> int:
    """The round with the best validation score, counting from 1. Of equals, the last."""
    return len(curve) - int(np.nan_to_num(curve[::-1], nan=-1).argmax())


def mean_of(predictors: Sequence[Predictor], spacing: tuple[float, ...]) -> Callable[[np.ndarray], np.ndarray]:
    """From an image to the mean of the predictors' probability maps."""
    return lambda image: np.mean([probabilities(predictor, image, spacing) for predictor in predictors], axis=0)


def detect_at_external(path: Path, prepared: Prepared, predict: Callable[[np.ndarray], np.ndarray]) -> None:
    """Probabilities go back to each mask's own grid before lesions are extracted, as a submitter's would."""

    def detect(study: Study) -> tuple[str, np.ndarray]:
        volume = prepared[study.case]
        return study.case, EXTRACTION(volume.restore(predict(volume.image), study.read_mask()[1]))

    studies = prepared.studies[EXTERNAL]
    maps = progress_bar("predicting", len(studies), "case", iterable=map(detect, studies))
    write_detections(path, maps, synthetic=prepared.studies.card.synthetic)

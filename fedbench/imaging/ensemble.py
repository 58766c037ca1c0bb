"""The five folds of an arm, and the ensemble of the round that they chose."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path

import numpy as np

from fedbench.core import Predictor
from fedbench.data.scans import Volumes
from fedbench.datasets.scans.studies import Study
from fedbench.engine.arms import Arm
from fedbench.engine.trials import Cost
from fedbench.imaging.design import Folds, History
from fedbench.imaging.detections import write_detections
from fedbench.imaging.fold_data import outputs_of
from fedbench.imaging.jobs import JOURNAL, FoldJob
from fedbench.imaging.scoring import LESIONS, Results, Scorer
from fedbench.runtimes.site import global_predictor
from fedbench.utils.progress import progress_bar


@dataclass(frozen=True, eq=False)
class FoldEnsemble:
    """All but `arm`, `folder`, `done` and `prune` need the five jobs to have ended."""

    arm: Arm
    jobs: tuple[FoldJob, ...]
    folder: Path
    design: Folds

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
        """The timing for a manifest. It is of the training itself, which an earlier command may have done."""
        seconds = sum(round["seconds"] for rounds in self.history.rounds for round in rounds)
        parts = {"computing": round(self.seconds_per_round(), 5), "transfer": 0.0, "waiting": 0.0}
        return {
            "seconds": round(seconds, 5),
            "per_round": parts | {"bytes": self.cost.bytes // max(self.cost.rounds, 1)},
        }

    def held_out(self) -> Results:
        """Return each study's result under the last round of the fold that did not train on it."""
        cases = {name: case for job in self.jobs for name, case in job.held_out().cases.items()}
        return self.jobs[0].scorer.pooled(cases)

    def prune(self) -> None:
        """Keep the chosen round and the last. Until all five folds have ended, any round may yet be chosen."""
        for job in self.jobs if self.done else ():
            shutil.rmtree(job.folder / JOURNAL, ignore_errors=True)
            for round in set(range(1, len(job.rounds()))) - {self.chosen_round}:
                job.checkpoint(round).unlink(missing_ok=True)

    def detections(self, centre: str | None = None) -> Path:
        """The file of the ensemble's predictions for a centre's test studies. By default, the external centre's."""
        centre, first = centre or self.design.testers[0], self.jobs[0]
        path = self.folder / ("detections.parquet" if self.design.external else f"detections-{centre}.parquet")
        if not path.exists():
            folds = [global_predictor(job.strategy, *job.load(self.chosen_round)) for job in self.jobs]
            predict = mean_of(folds, first.prepared.spacing, first.scorer)
            detect(self.design.tested(first.prepared.studies, centre), path, first.prepared, predict, first.scorer)
        return path


def mean_of(
    predictors: Sequence[Predictor], spacing: tuple[float, ...], scorer: Scorer = LESIONS
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from an image to the ensemble's maps."""
    return lambda image: scorer.mean(outputs_of(predictor, image, spacing) for predictor in predictors)


def detect(
    studies: Sequence[Study], path: Path, prepared: Volumes, predict: Callable[[np.ndarray], np.ndarray], scorer: Scorer
) -> None:
    """Maps go back to each mask's own grid before anything is marked in them, as a submitter's would."""

    def marked(study: Study) -> tuple[str, np.ndarray]:
        volume = prepared[study.case]
        return study.case, scorer.marked(volume.restore(predict(volume.image), study.read_mask()[1]))

    maps = progress_bar("predicting", len(studies), "case", iterable=map(marked, studies))
    write_detections(path, maps, synthetic=prepared.studies.card.synthetic)

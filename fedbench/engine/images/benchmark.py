"""The imaging protocol as a `Benchmark`. A repeat is a bootstrap draw of the external centre's patients."""

import dataclasses
import hashlib
import itertools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from fedbench.core import Budget, Strategy
from fedbench.datasets.fetch import cache_folder, check_free_space
from fedbench.datasets.picai import Prepared, Preprocessing, Studies, Study, preprocess
from fedbench.datasets.picai.studies import FOLDS
from fedbench.engine.arms import Arm, Member
from fedbench.engine.benchmark import Benchmark, Scored
from fedbench.engine.images.baselines import best_threshold
from fedbench.engine.images.design import Folds, conditions_of
from fedbench.engine.images.detections import Detections
from fedbench.engine.images.ensemble import Ensemble, detect_at
from fedbench.engine.images.estimate import duration, estimate
from fedbench.engine.images.folders import threshold_key, training_keys
from fedbench.engine.images.holding import ScanHolding
from fedbench.engine.images.jobs import FoldJob, is_done, train_fold
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.scores import CENTRALIZED, FEDERATED, LOCAL, Scores, Series
from fedbench.engine.workers import map_calls
from fedbench.errors import FedbenchError
from fedbench.learners.imaging import Cases, MonaiUNet, NnUNet
from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.intervals import Bootstrap, Uncertainty
from fedbench.metrics.lesion import Cohort
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.segmentation import Segmentation
from fedbench.progress import log, progress_bar
from fedbench.strategies.fedavg import FedAvg

# Raise it whenever a job's folder changes its layout, or the same job would give other weights.
TRAINING_FORMAT = 1
MAX_CPU_JOB_SECONDS = 30 * 86400
THRESHOLD = Series("threshold", "untrained")
# Three channels of float32, and a mask.
_BYTES_PER_VOXEL = 13
_BOOTSTRAP = Bootstrap(whole=1)


@dataclass(frozen=True, kw_only=True)
class ImagingBenchmark(Benchmark):
    load: Callable[[], Studies]
    grid: Preprocessing
    learner: NnUNet | MonaiUNet
    design: Folds
    outcome: Outcome = field(default_factory=Segmentation)
    offers: frozenset[str] = frozenset({"imaging"})
    metrics: tuple[str, ...] = ("score", "auroc", "ap", "dice")
    uncertainty: Uncertainty = _BOOTSTRAP
    repeats: int = 1000

    @cached_property
    def studies(self) -> Studies:
        return self.load()

    @cached_property
    def prepared(self) -> Prepared:
        return preprocess(self.studies, self.grid)

    def rows(self, centre: str, fold: int) -> Cases:
        """One centre's training rows. Only that centre's images are needed."""
        own = preprocess(self.studies.only(self.studies[centre]), self.grid)
        return ScanHolding(own, fold).training(Member((centre,)))

    @property
    def external(self) -> str:
        return self.design.external

    @property
    def reference_series(self) -> tuple[Series, ...]:
        return (*(Series(arm.name, "local") for arm in self.design.locals), CENTRALIZED, THRESHOLD)

    def patients(self) -> Mapping[str, int]:
        return {self.external: len({study.patient for study in self.studies[self.external]})}

    def fingerprint(self, options: Options) -> Mapping[str, str]:
        copies, _ = _draw_patients(self.studies[self.external], options)
        return {"data": self.studies.digest(), "splits": hashlib.sha256(copies.astype("<i4").tobytes()).hexdigest()}

    def run_method(self, method: Method, options: Options) -> Scored:
        with self.workspace(method, options) as root:
            (ensemble,) = self.train([self.design.federated], method, options, root)
            scores = self.score({Series(method.name, FEDERATED): ensemble.detections()}, options)
            held_out = ensemble.held_out()
            own = {
                centre: held_out.subset(study.case for study in self.studies[centre]).score
                for centre in self.design.clients
            }
            details = ensemble.history.details(own) | {"timing": ensemble.timing()}
            curves = ensemble.history.curves(method.name, self.outcome.criterion) if options.curves else None
            return Scored(scores, ensemble.cost, details, curves)

    def run_references(self, method: Method | None, options: Options) -> Scores:
        with self.workspace(None, options) as root:
            return self.score(self._reference_files(options, root), options)

    def write_predictions(self, method: Method | None, options: Options, folder: Path) -> None:
        """Fill a run's `predictions` folder for a method, or for the references. Finished folds are reused."""
        with self.workspace(method, options) as root:
            if method is None:
                files = self._reference_files(options, root)
            else:
                (ensemble,) = self.train([self.design.federated], method, options, root)
                files = {Series(method.name, FEDERATED): ensemble.detections()}
            folder.mkdir(parents=True, exist_ok=True)
            for series, path in files.items():
                shutil.copyfile(path, prediction_file(folder, series))

    def rescore(self, predictions: Path, method: str, options: Options) -> Scores:
        wanted = list(self.reference_series) if method == "references" else [Series(method, FEDERATED)]
        # A method's run may have its references beside it.
        wanted += [series for series in self.reference_series if prediction_file(predictions, series).exists()]
        return self.score({series: prediction_file(predictions, series) for series in wanted}, options)

    def score(self, files: Mapping[Series, Path], options: Options) -> Scores:
        """Score files of detection maps. With both local arms comes their mean, as `local`."""
        values = {series: self.at_external(path, options)[:, None] for series, path in files.items()}
        if len(local := [part for series, part in values.items() if series.arm == "local"]) == len(self.design.locals):
            values[LOCAL] = np.mean(local, axis=0)
        return Scores((self.external,), self.metrics, values, self.undefined_when)

    def at_external(self, path: Path, options: Options) -> np.ndarray:
        """(repeats, metrics) of a file of detection maps."""
        detections, studies = Detections(path), self.studies[self.external]
        cohort = detections.score(studies)
        return self.resampled(
            cohort, self.external, options, detections.dice(studies) if "dice" in self.metrics else None
        )

    def resampled(self, cohort: Cohort, centre: str, options: Options, dice: np.ndarray | None = None) -> np.ndarray:
        """(repeats, metrics) of a centre's studies. Every cohort gets the same draws, so differences are paired."""
        studies = self.studies[centre]
        copies, patient_of = _draw_patients(studies, options)
        auroc, ap, score = cohort.subset(study.case for study in studies).resampled(copies, patient_of)
        overlap = mean_of_defined(
            np.full(len(studies), np.nan) if dice is None else dice, weights=copies[:, patient_of]
        )
        found = {"score": score, "auroc": auroc, "ap": ap, "dice": overlap}
        return np.stack([found[metric] for metric in self.metrics], axis=1)

    @contextmanager
    def workspace(self, method: Method | None, options: Options) -> Iterator[Path]:
        """Where jobs keep their results. It is a passing folder for a rerun, and for a method that has no file."""
        root = cache_folder() / self.name / f"training-v{TRAINING_FORMAT}"
        root.mkdir(parents=True, exist_ok=True)
        if options.resume and (method is None or method.sha256):
            yield root
        else:
            with tempfile.TemporaryDirectory(prefix="once-", dir=root) as passing:
                yield Path(passing)

    def ensemble(self, arm: Arm, method: Method | None, seed: int, root: Path) -> Ensemble:
        """An arm's five jobs, trained or not."""
        strategy, learner, folder = self._set_up(arm, method, seed, root)
        conditions = conditions_of(learner, self._budget_of(arm), seed)
        jobs = (
            FoldJob(self.prepared, arm, fold, strategy, conditions, folder / f"fold-{fold}") for fold in range(FOLDS)
        )
        return Ensemble(arm, tuple(jobs), folder, self.external)

    def train(
        self,
        wanted: Sequence[Arm],
        method: Method | None,
        options: Options,
        root: Path,
        folds: Sequence[int] = range(FOLDS),
    ) -> list[Ensemble]:
        """Run those of the arms' `folds` that have not ended yet."""
        if options.runtime != "local":
            raise FedbenchError(f"The whole protocol of {self.name} runs on the local runtime only.")
        folders = {arm: self._set_up(arm, method, options.seed, root)[2] for arm in wanted}
        if due := [arm for arm in wanted for fold in folds if not is_done(folders[arm] / f"fold-{fold}")]:
            self._announce(due, root)
        ensembles = [self.ensemble(arm, method, options.seed, root) for arm in wanted]
        pending = [own.jobs[fold] for own in ensembles for fold in folds if not own.jobs[fold].done]
        ended = map_calls(train_fold, [(job,) for job in pending], options, gpus=self._gpus())
        # Pruning comes first too, since an earlier attempt may have been killed just before it.
        for _ in itertools.chain([None], progress_bar("training", len(pending), "fold", iterable=ended)):
            for ensemble in ensembles:
                ensemble.prune()
        return ensembles

    def threshold_detections(self, root: Path) -> Path:
        key = threshold_key(self.version, self.studies.digest(), self.grid)
        if not (path := root / f"threshold-{key}.parquet").exists():
            detect_at(self.external, path, self.prepared, best_threshold(self.prepared, self.design.clients))
        return path

    def _budget_of(self, arm: Arm) -> Budget:
        return (self.for_references() if len(arm.members) == 1 else self).budget

    def _gpus(self) -> int:
        """What a job asks of a cluster. A patch of this size is out of a CPU's reach."""
        return int(math.prod(self.grid.shape) > 2**18)

    def _set_up(
        self, arm: Arm, method: Method | None, seed: int, root: Path
    ) -> tuple[Strategy, NnUNet | MonaiUNet, Path]:
        """An arm of one silo ignores `method`, and never restarts its schedule. Its folder is named after all this."""
        learner, alone, budget = self.learner, len(arm.members) == 1, self._budget_of(arm)
        if alone or method is None:
            method = Method(FedAvg())
        if alone:
            learner = dataclasses.replace(learner, recipe=dataclasses.replace(learner.recipe, schedule="continuous"))
        names = training_keys(self.version, method, learner, self.studies.digest(), self.grid, budget, seed)
        folder, older = (root / f"{arm.name}-{key}" for key in names)
        return method.strategy, learner, older if older.exists() and not folder.exists() else folder

    def _announce(self, jobs: Sequence[Arm], root: Path) -> None:
        needs = estimate(self.learner, self.budget, self.grid, jobs)
        log.info("%d %s to train: %s, in %s.", len(jobs), "fold" if len(jobs) == 1 else "folds", needs, root)
        if not self.synthetic:
            volumes = len(self.studies.studies) * math.prod(self.grid.shape) * _BYTES_PER_VOXEL
            log.info("The preprocessed studies take another %.0f GB, beside the downloaded images.", volumes / 1e9)
        if needs.hardware.startswith("CPU") and needs.longest_job_seconds > MAX_CPU_JOB_SECONDS:
            raise FedbenchError(
                f"One fold would take this CPU about {duration(needs.longest_job_seconds)}, and the limit is "
                f"{duration(MAX_CPU_JOB_SECONDS)}. Use a GPU, fewer steps, or the benchmark picai-phantom."
            )
        # Jobs that were begun already hold part of what they need.
        held = sum(path.stat().st_size for path in root.glob("*/fold-*/journal/[0-9]*"))
        check_free_space(root, needs.bytes - held)

    def _reference_files(self, options: Options, root: Path) -> dict[Series, Path]:
        files = [ensemble.detections() for ensemble in self.train(self.design.references, None, options, root)]
        return dict(zip(self.reference_series, [*files, self.threshold_detections(root)], strict=True))


def prediction_file(folder: Path, series: Series) -> Path:
    """It is named after the arm, not the method, so that a submitter's text never becomes a path."""
    return folder / f"{'federated' if series.arm == 'federated' else series.method}.parquet"


def _draw_patients(studies: Sequence[Study], options: Options) -> tuple[np.ndarray, np.ndarray]:
    """How often each repeat draws each patient, and each study's patient. Repeat 0 takes all of them once."""
    patients, patient_of = np.unique([study.patient for study in studies], return_inverse=True)
    copies = np.ones((len(options.repeats), len(patients)), np.int64)
    for row, repeat in enumerate(options.repeats):
        if repeat:
            drawn = np.random.default_rng([options.seed, repeat]).integers(len(patients), size=len(patients))
            copies[row] = np.bincount(drawn, minlength=len(patients))
    return copies, patient_of

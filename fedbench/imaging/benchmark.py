"""The imaging protocol as a `Benchmark`: five folds of each arm, and their ensemble on the test studies."""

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
from typing import NamedTuple

import numpy as np
import torch

from fedbench.core import Budget, Strategy
from fedbench.datasets.fetch import cache_folder, check_free_space
from fedbench.datasets.picai import Prepared, Preprocessing, Studies, Study, preprocess
from fedbench.datasets.picai.studies import FOLDS
from fedbench.engine import arms
from fedbench.engine.arms import Arm, Member
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import Scored
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.scores import CENTRALIZED, FEDERATED, FREE_RIDING, LOCAL, Scores, Series
from fedbench.engine.trials import Conditions
from fedbench.engine.workers import map_calls
from fedbench.imaging import folders
from fedbench.imaging.baselines import best_threshold
from fedbench.imaging.design import Folds
from fedbench.imaging.detections import Detections
from fedbench.imaging.draws import draw_patients
from fedbench.imaging.ensemble import Ensemble, detect
from fedbench.imaging.estimate import duration, estimate
from fedbench.imaging.gpus import jobs_for, threads_for
from fedbench.imaging.holding import ScanHolding, Volumes
from fedbench.imaging.jobs import FoldJob, is_done, train_fold
from fedbench.imaging.scoring import LESIONS, Scorer, scorer_of
from fedbench.learners.imaging import Cases, MonaiUNet, NnUNet
from fedbench.learners.imaging.hardware import Hardware
from fedbench.metrics.intervals import Bootstrap, over_seeds
from fedbench.metrics.lesion import Cohort
from fedbench.migrations import checkpoints
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.segmentation import Segmentation
from fedbench.strategies.fedavg import FedAvg
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import writable
from fedbench.utils.progress import log, progress_bar

# Raise it whenever a job's folder changes its layout, or the same job would give other weights.
TRAINING_FORMAT = 2
MAX_CPU_JOB_SECONDS = 30 * 86400
THRESHOLD = Series("threshold", "untrained")
# Three channels of float32, and a mask.
_BYTES_PER_VOXEL = 13


class Part(NamedTuple):
    """One file of predictions."""

    series: Series
    centre: str | None = None
    """None for the external one."""
    seed: int = 0
    """Counts the training seeds."""

    def file_in(self, folder: Path) -> Path:
        """It is named after the arm, not the method, so that a submitter's text never becomes a path."""
        name = self.series.method if self.series.is_reference else self.series.arm
        return (
            folder / f"{name}{f'-at-{self.centre}' * bool(self.centre)}{f'-seed{self.seed}' * bool(self.seed)}.parquet"
        )


@dataclass(frozen=True, kw_only=True)
class ImagingBenchmark(Benchmark):
    load: Callable[[], Studies]
    grid: Preprocessing | None
    """None where each arm's plan decides it."""
    learner: NnUNet | MonaiUNet
    design: Folds
    outcome: Outcome = field(default_factory=Segmentation)
    offers: frozenset[str] = frozenset({"imaging"})
    metrics: tuple[str, ...] = ("score", "auroc", "ap", "dice")
    uncertainty: Bootstrap = field(default_factory=lambda: over_seeds(1))
    repeats: int = 1000

    @cached_property
    def studies(self) -> Studies:
        return self.load()

    @cached_property
    def prepared(self) -> Prepared:
        return preprocess(self.studies, self.grid)

    def learner_of(self, arm: Arm) -> NnUNet | MonaiUNet:
        """This needs no images, unless the plan follows from them."""
        return self.learner

    def volumes_for(self, learner: NnUNet | MonaiUNet) -> Volumes:
        return self.prepared

    def orientation(self) -> str | None:
        """Return the orientation of the training images, where no fixed grid gives it."""
        return None

    def rows(self, centre: str, fold: int) -> Cases:
        """One centre's training rows. Only that centre's images are needed."""
        own = preprocess(self.studies.only(self.studies[centre]), self.grid)
        return ScanHolding(own, fold).training(Member((centre,)))

    @property
    def external(self) -> str:
        if self.design.external is None:
            raise FedbenchError(f"This takes a benchmark with an external centre, and {self.name} has none.")
        return self.design.external

    @property
    def scorer(self) -> Scorer:
        return scorer_of(self.outcome)

    @property
    def seeds(self) -> int:
        return self.uncertainty.n_seeds

    @property
    def reference_series(self) -> tuple[Series, ...]:
        each = [Series(arm.name, "local") for arm in self.design.locals]
        return (*(each if self.design.external else [LOCAL]), CENTRALIZED, THRESHOLD)

    def tested(self, centre: str) -> tuple[Study, ...]:
        return self.design.tested(self.studies, centre)

    def patients(self) -> Mapping[str, int]:
        return {centre: len({study.patient for study in self.studies[centre]}) for centre in self.design.testers}

    def fingerprint(self, options: Options) -> Mapping[str, str]:
        present = [centre for centre in self.design.testers if centre in self.studies]
        copies = (self._draws(self.tested(centre), options.repeats, options)[0] for centre in present)
        splits = hashlib.sha256(b"".join(part.astype("<i4").tobytes() for part in copies))
        return {"data": self.studies.digest(), "splits": splits.hexdigest()}

    def run_method(self, method: Method, options: Options) -> Scored:
        with self.workspace(method, options) as root:
            scores = self.score(self._files(method, options, root), options)
            (ensemble,) = self.train([self.design.federated], method, options, root)
            held_out, clients = ensemble.held_out(), self.design.clients
            own = {one: held_out.subset(study.case for study in self.studies[one]).score for one in clients}
            details = ensemble.history.details(own) | {"timing": ensemble.timing()}
            curves = ensemble.history.curves(method.name, self.outcome.criterion) if options.curves else None
            return Scored(scores, ensemble.cost, details, curves)

    def run_references(self, method: Method | None, options: Options) -> Scores:
        with self.workspace(None, options) as root:
            return self.score(self._files(None, options, root), options)

    def write_predictions(self, method: Method | None, options: Options, folder: Path) -> None:
        """Fill a run's `predictions` folder for a method, or for the references. Finished folds are reused."""
        with self.workspace(method, options) as root:
            folder.mkdir(parents=True, exist_ok=True)
            for part, path in self._files(method, options, root).items():
                shutil.copyfile(path, part.file_in(folder))

    def rescore(self, predictions: Path, method: str, options: Options) -> Scores:
        name = None if method == "references" else method
        everyone = dataclasses.replace(options, free_riders=len(self.design.clients))
        needed = self.parts(name, dataclasses.replace(options, free_riders=0))
        # A method's run may have free-riders, and its references beside it.
        others = [
            one for one in self.parts(name, everyone) | self.parts(None, options) if one.file_in(predictions).exists()
        ]
        return self.score({part: part.file_in(predictions) for part in (*needed, *others)}, options)

    def parts(self, method: str | None, options: Options) -> dict[Part, Arm | None]:
        """Those of a method or of the references, each with the arm that predicts it. The threshold has none."""
        design, found = self.design, dict[Part, Arm | None]()
        riders = () if design.external else arms.free_riders(design.clients, options.free_riders, options.seed)
        for centre, seed in itertools.product((None,) if design.external else design.clients, range(self.seeds)):
            if method is not None:
                found[Part(Series(method, FEDERATED), centre, seed)] = design.federated
                if centre in riders:
                    found[Part(Series(method, FREE_RIDING), centre, seed)] = design.without[centre or ""]
                continue
            local = [design.locals[design.clients.index(centre)]] if centre else design.locals
            for series, arm in zip(self.reference_series, (*local, design.references[-1]), strict=False):
                found[Part(series, centre, seed)] = arm
            found[Part(THRESHOLD, centre)] = None
        return found

    def score(self, files: Mapping[Part, Path], options: Options) -> Scores:
        """At an external centre, the mean of the local arms is added as `local`."""
        testers, values = self.design.testers, dict[Series, np.ndarray]()
        for series, centre in dict.fromkeys((part.series, part.centre) for part in files):
            seeds = [path for part, path in files.items() if (part.series, part.centre) == (series, centre)]
            values.setdefault(series, np.full((len(options.repeats), len(testers), len(self.metrics)), np.nan))
            values[series][:, testers.index(centre) if centre else 0] = self.at_centre(
                centre or self.external, seeds, options
            )
        local = [part for series, part in values.items() if series.arm == "local"]
        if self.design.external and len(local) == len(self.design.locals):
            values[LOCAL] = np.mean(local, axis=0)
        return Scores(testers, self.metrics, values, self.undefined_when)

    def at_centre(self, centre: str, paths: Sequence[Path], options: Options) -> np.ndarray:
        """(repeats, metrics), from a file of predictions for each training seed."""
        studies = self.tested(centre)
        draws = self._draws(studies, options.repeats, options)
        found = (self.scorer.draws(Detections(path), studies, *draws) for path in paths)
        values = np.array([np.stack([own[metric] for metric in self.metrics], 1) for own in found])
        return values[np.asarray(options.repeats) % len(paths), np.arange(len(options.repeats))]

    def resampled(self, cohort: Cohort, centre: str, options: Options) -> np.ndarray:
        """(repeats, metrics) of lesions in all of a centre's studies. All cohorts get the same draws."""
        studies = self.studies[centre]
        found = LESIONS.resampled(cohort, studies, *self._draws(studies, options.repeats, options))
        return np.stack([found.get(metric, np.nan * found["score"]) for metric in self.metrics], axis=1)

    def _draws(
        self, studies: Sequence[Study], repeats: Sequence[int], options: Options
    ) -> tuple[np.ndarray, np.ndarray]:
        return draw_patients(studies, repeats, options.seed, self.seeds)

    @contextmanager
    def workspace(self, method: Method | None, options: Options) -> Iterator[Path]:
        """Where jobs keep their results. It is a passing folder for a rerun, and for a method that has no file."""
        root = writable(cache_folder() / self.name / f"training-v{TRAINING_FORMAT}")
        if options.resume and (method is None or method.sha256):
            yield root
        else:
            with tempfile.TemporaryDirectory(prefix="once-", dir=root) as passing:
                yield Path(passing)

    def ensemble(self, arm: Arm, method: Method | None, seed: int, root: Path, threads: int | None = None) -> Ensemble:
        """An arm's five jobs, trained or not."""
        strategy, learner, folder = self._set_up(arm, method, seed, root, threads := threads or torch.get_num_threads())
        shared = (strategy, Conditions(learner, self._budget_of(arm), seed))
        volumes = self.volumes_for(learner)
        jobs = (
            FoldJob(volumes, arm, fold, *shared, folder / f"fold-{fold}", self.scorer, threads) for fold in range(FOLDS)
        )
        return Ensemble(arm, tuple(jobs), folder, self.design)

    def train(
        self,
        wanted: Sequence[Arm],
        method: Method | None,
        options: Options,
        root: Path,
        folds: Sequence[int] = range(FOLDS),
    ) -> list[Ensemble]:
        """Run those of the arms' `folds` that have not ended yet, on all the GPUs that there are."""
        if options.runtime != "local":
            raise FedbenchError(f"The whole protocol of {self.name} runs on the local runtime only.")
        options, threads = dataclasses.replace(options, jobs=jobs_for(options)), threads_for(options)
        set_ups = {arm: self._set_up(arm, method, options.seed, root, threads) for arm in wanted}
        if due := [arm for arm, own in set_ups.items() for fold in folds if not is_done(own[2] / f"fold-{fold}")]:
            self._announce(due, root)
        for _, learner, folder in set_ups.values():
            folders.claim(folder, Hardware.find(learner.recipe).arithmetic(threads))
        ensembles = {arm: self.ensemble(arm, method, options.seed, root, threads) for arm in set_ups}
        pending = [own.jobs[fold] for own in ensembles.values() for fold in folds if not own.jobs[fold].done]
        ended = map_calls(train_fold, [(job,) for job in pending], options, gpus=self._gpus())
        # Pruning comes first too, since an earlier attempt may have been killed just before it.
        for _ in itertools.chain([None], progress_bar("training", len(pending), "fold", iterable=ended)):
            for ensemble in ensembles.values():
                ensemble.prune()
        return list(ensembles.values())

    def threshold_detections(self, root: Path, centre: str | None = None) -> Path:
        key = folders.threshold_key(self.version, self.studies.digest(), self.grid)
        if not (path := root / f"threshold-{key}{f'-{centre}' * bool(centre)}.parquet").exists():
            volumes = self.volumes_for(self.learner_of(self.design.federated))
            threshold = best_threshold(volumes, self.design.clients, self.scorer)
            detect(self.tested(centre or self.external), path, volumes, threshold, self.scorer)
        return path

    def _files(self, method: Method | None, options: Options, root: Path) -> dict[Part, Path]:
        parts, trained = self.parts(method.name if method else None, options), {}
        for seed in range(self.seeds):
            wanted = list(dict.fromkeys(arm for part, arm in parts.items() if arm and part.seed == seed))
            own = dataclasses.replace(options, seed=options.seed + seed)
            trained[seed] = dict(zip(wanted, self.train(wanted, method, own, root), strict=True))
        return {
            part: trained[part.seed][arm].detections(part.centre)
            if arm
            else self.threshold_detections(root, part.centre)
            for part, arm in parts.items()
        }

    def _budget_of(self, arm: Arm) -> Budget:
        return (self.for_references() if len(arm.members) == 1 else self).budget

    def _gpus(self) -> int:
        """What a job asks of a cluster. A patch of this size is out of a CPU's reach."""
        return int(self.grid is None or math.prod(self.grid.shape) > 2**18)

    def _set_up(
        self, arm: Arm, method: Method | None, seed: int, root: Path, threads: int | None = None
    ) -> tuple[Strategy, NnUNet | MonaiUNet, Path]:
        """An arm of one silo ignores `method`, and never restarts its schedule. Its folder is named after all this."""
        learner, alone, budget = self.learner_of(arm), len(arm.members) == 1, self._budget_of(arm)
        if alone or method is None:
            method = Method(FedAvg())
        if alone:
            learner = dataclasses.replace(learner, recipe=dataclasses.replace(learner.recipe, schedule="continuous"))
        parts = folders.key_parts(method, learner, self.studies.digest(), self.grid, budget, seed)
        folder = root / f"{arm.name}-{folders.training_key(parts)}"
        checkpoints.adopt(folder, parts, method.as_given, chosen_by_dice=self.scorer is not LESIONS)
        if isinstance(learner, NnUNet) and (folder / checkpoints.BATCH_DICE).exists():
            learner = dataclasses.replace(learner, batch_dice=True)
        arithmetic = Hardware.find(learner.recipe).arithmetic(threads or torch.get_num_threads())
        return method.strategy, learner, folders.for_arithmetic(folder, arithmetic)

    def _announce(self, jobs: Sequence[Arm], root: Path) -> None:
        needs = estimate(self.learner_of(jobs[0]), self.budget, self.grid, jobs)
        log.info("%d %s to train: %s, in %s.", len(jobs), "fold" if len(jobs) == 1 else "folds", needs, root)
        if self.grid and not self.synthetic:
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

"""Running a benchmark of scans: five folds of each arm, and their ensemble on the test studies."""

import dataclasses
import hashlib
import itertools
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from fedbench.core import Budget, Strategy
from fedbench.data.scans import Scans
from fedbench.datasets.fetch import cache_folder, check_free_space
from fedbench.datasets.scans.studies import FOLDS, Studies, Study
from fedbench.engine import arms
from fedbench.engine.arms import Arm
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import Evaluator, Scored
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.scores import CENTRALIZED, FEDERATED, FREE_RIDING, LOCAL, Scores, Series
from fedbench.engine.trials import Conditions
from fedbench.engine.workers import map_calls
from fedbench.imaging import folders
from fedbench.imaging.baselines import best_threshold
from fedbench.imaging.design import Folds
from fedbench.imaging.detections import Detections
from fedbench.imaging.ensemble import FoldEnsemble, detect
from fedbench.imaging.estimate import duration, estimate
from fedbench.imaging.gpus import jobs_for, threads_for
from fedbench.imaging.jobs import FoldJob, is_done, train_fold
from fedbench.imaging.scoring import LESIONS, scorer_of
from fedbench.learners.imaging import MonaiUNet, NnUNet
from fedbench.learners.imaging.hardware import Hardware
from fedbench.migrations import checkpoints
from fedbench.outcomes.segmentation import Segmentation
from fedbench.strategies.fedavg import FedAvg
from fedbench.utils import keys
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import writable, write_text
from fedbench.utils.progress import log, progress_bar

# Raise it whenever a job's folder changes its layout, or the same job would give other weights.
TRAINING_FORMAT = 2
MAX_CPU_JOB_SECONDS = 30 * 86400
THRESHOLD = Series("threshold", "untrained")
# Three channels of float32, and a mask.
_BYTES_PER_VOXEL = 13


class Predictions(NamedTuple):
    """One file of predictions."""

    series: Series
    centre: str | None = None
    """None for the external one."""
    seed: int = 0
    """Counts the training seeds."""

    def file_in(self, folder: Path) -> Path:
        """Return its path, named after the arm and not the method, so that a submitter's text never becomes one."""
        name = self.series.method if self.series.is_reference else self.series.arm
        return (
            folder / f"{name}{f'-at-{self.centre}' * bool(self.centre)}{f'-seed{self.seed}' * bool(self.seed)}.parquet"
        )


class ScanEvaluator(Evaluator):
    """An evaluator that trains each fold as a job with checkpoints, and scores files of predictions."""

    def __init__(self, benchmark: Benchmark) -> None:
        if not isinstance(benchmark.data, Scans):
            raise FedbenchError(f"{benchmark.name} has no images for nnU-Net, as picai and its phantoms do.")
        super().__init__(benchmark)
        self.data, self.design = benchmark.data, cast(Folds, benchmark.design)
        self.learner = cast(NnUNet | MonaiUNet, benchmark.learner_for())
        self.scorer = scorer_of(cast(Segmentation, benchmark.outcome))

    @property
    def details(self) -> dict[str, Any]:
        """Return no facts of the hardware, since a run is verified from its predictions."""
        return {}

    @property
    def studies(self) -> Studies:
        return self.data.studies

    def learner_of(self, arm: Arm) -> NnUNet | MonaiUNet:
        """Return an arm's learner. This needs no images, unless the plan follows from them."""
        if self.data.grid:
            return self.learner
        return dataclasses.replace(cast(NnUNet, self.learner), blueprint=self.data.blueprint_for(arm.hospitals))

    @property
    def external(self) -> str:
        if self.design.external is None:
            raise FedbenchError(f"This takes a benchmark with an external centre, and {self.benchmark.name} has none.")
        return self.design.external

    @property
    def reference_series(self) -> tuple[Series, ...]:
        each = [Series(arm.name, "local") for arm in self.design.locals]
        return (*(each if self.design.external else [LOCAL]), CENTRALIZED, THRESHOLD)

    def tested(self, centre: str) -> tuple[Study, ...]:
        return self.design.tested(self.studies, centre)

    def fingerprint(self, options: Options) -> Mapping[str, str]:
        present = [centre for centre in self.design.testers if centre in self.studies]
        copies = (self.design.draws(self.tested(centre), options.seed, options.repeats)[0] for centre in present)
        splits = hashlib.sha256(b"".join(part.astype("<i4").tobytes() for part in copies))
        return {"data": self.studies.digest(), "splits": splits.hexdigest()}

    def run_method(self, method: Method, options: Options) -> Scored:
        with self.workspace(method, options) as root:
            scores = self.score(self.predictions(method, options, root), options)
            (ensemble,) = self.train([self.design.federated], method, options, root)
            held_out, clients = ensemble.held_out(), self.design.clients
            own = {one: held_out.subset(study.case for study in self.studies[one]).score for one in clients}
            details = ensemble.history.details(own) | {"timing": ensemble.timing()}
            curves = ensemble.history.curves(method.name, self.benchmark.outcome.criterion) if options.curves else None
            return Scored(scores, ensemble.cost, details, curves)

    def write_predictions(self, method: Method | None, options: Options, folder: Path) -> None:
        """Fill a run's `predictions` folder for a method, or for the references. Finished folds are reused."""
        with self.workspace(method, options) as root:
            folder.mkdir(parents=True, exist_ok=True)
            for part, path in self.predictions(method, options, root).items():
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

    def parts(self, method: str | None, options: Options) -> dict[Predictions, Arm | None]:
        """Return a method's or the references' files, each with the arm that predicts it. The threshold has none."""
        design, found = self.design, dict[Predictions, Arm | None]()
        riders = () if design.external else arms.free_riders(design.clients, options.free_riders, options.seed)
        for centre, seed in itertools.product((None,) if design.external else design.clients, range(self.design.seeds)):
            if method is not None:
                found[Predictions(Series(method, FEDERATED), centre, seed)] = design.federated
                if centre in riders:
                    found[Predictions(Series(method, FREE_RIDING), centre, seed)] = design.without[centre or ""]
                continue
            local = [design.locals[design.clients.index(centre)]] if centre else design.locals
            for series, arm in zip(self.reference_series, (*local, design.references[-1]), strict=False):
                found[Predictions(series, centre, seed)] = arm
            found[Predictions(THRESHOLD, centre)] = None
        return found

    def score(self, files: Mapping[Predictions, Path], options: Options) -> Scores:
        """Return the files' scores. At an external centre, the mean of the local arms is added as `local`."""
        testers, metrics, values = self.design.testers, self.benchmark.metrics, dict[Series, np.ndarray]()
        for series, centre in dict.fromkeys((part.series, part.centre) for part in files):
            seeds = [path for part, path in files.items() if (part.series, part.centre) == (series, centre)]
            own = values.setdefault(series, np.full((len(options.repeats), len(testers), len(metrics)), np.nan))
            own[:, testers.index(centre) if centre else 0] = self.at_centre(centre or self.external, seeds, options)
        local = [part for series, part in values.items() if series.arm == "local"]
        if self.design.external and len(local) == len(self.design.locals):
            values[LOCAL] = np.mean(local, axis=0)
        return Scores(testers, metrics, values, self.benchmark.undefined_when)

    def at_centre(self, centre: str, paths: Sequence[Path], options: Options, secret: int | None = None) -> np.ndarray:
        """Return a centre's (repeats, metrics) scores, from a file of predictions for each training seed.

        A deployed site draws its patients with a `secret` in the place of the seed.
        """
        studies = self.tested(centre)
        draws = self.design.draws(studies, options.seed if secret is None else secret, options.repeats)
        found = (self.scorer.draws(Detections(path), studies, *draws) for path in paths)
        values = np.array([np.stack([own[metric] for metric in self.benchmark.metrics], 1) for own in found])
        return values[np.asarray(options.repeats) % len(paths), np.arange(len(options.repeats))]

    @contextmanager
    def workspace(self, method: Method | None, options: Options) -> Iterator[Path]:
        """Yield the folder of the jobs' results. It is temporary for a rerun, and for a method that has no file."""
        root = writable(cache_folder() / self.benchmark.name / f"training-v{TRAINING_FORMAT}")
        if options.resume and (method is None or method.sha256):
            yield root
        else:
            with tempfile.TemporaryDirectory(prefix="once-", dir=root) as passing:
                yield Path(passing)

    def ensemble(
        self, arm: Arm, method: Method | None, seed: int, root: Path, threads: int | None = None
    ) -> FoldEnsemble:
        """Return an arm's five jobs, trained or not."""
        strategy, learner, folder = self._set_up(arm, method, seed, root, threads := threads or torch.get_num_threads())
        shared = (strategy, Conditions(learner, self._budget_of(arm), seed))
        volumes = self.data.volumes_for(learner)
        jobs = (
            FoldJob(volumes, arm, fold, *shared, folder / f"fold-{fold}", self.scorer, threads) for fold in range(FOLDS)
        )
        return FoldEnsemble(arm, tuple(jobs), folder, self.design)

    def train(
        self,
        wanted: Sequence[Arm],
        method: Method | None,
        options: Options,
        root: Path,
        folds: Sequence[int] = range(FOLDS),
    ) -> list[FoldEnsemble]:
        """Run those of the arms' `folds` that have not ended yet, on all the GPUs that there are."""
        if options.runtime != "local":
            raise FedbenchError(f"The whole protocol of {self.benchmark.name} runs on the local runtime only.")
        options, threads = dataclasses.replace(options, jobs=jobs_for(options)), threads_for(options)
        set_ups = {arm: self._set_up(arm, method, options.seed, root, threads) for arm in wanted}
        if due := [arm for arm, own in set_ups.items() for fold in folds if not is_done(own[2] / f"fold-{fold}")]:
            self._announce(due, root)
        for _, learner, folder in set_ups.values():
            write_text(folder / folders.ARITHMETIC, Hardware.find(learner.recipe).arithmetic(threads) + "\n")
        ensembles = {arm: self.ensemble(arm, method, options.seed, root, threads) for arm in set_ups}
        pending = [own.jobs[fold] for own in ensembles.values() for fold in folds if not own.jobs[fold].done]
        ended = map_calls(train_fold, [(job,) for job in pending], options, gpus=self._gpus())
        # Pruning comes first too, since an earlier attempt may have been killed just before it.
        for _ in itertools.chain([None], progress_bar("training", len(pending), "fold", iterable=ended)):
            for ensemble in ensembles.values():
                ensemble.prune()
        return list(ensembles.values())

    def threshold_detections(self, root: Path, centre: str | None = None) -> Path:
        key = keys.digest(self.benchmark.version, self.studies.digest(), self.data.grid)[:16]
        if not (path := root / f"threshold-{key}{f'-{centre}' * bool(centre)}.parquet").exists():
            volumes = self.data.volumes_for(self.learner_of(self.design.federated))
            threshold = best_threshold(volumes, self.design.clients, self.scorer)
            detect(self.tested(centre or self.external), path, volumes, threshold, self.scorer)
        return path

    def predictions(self, method: Method | None, options: Options, root: Path) -> dict[Predictions, Path]:
        """Return the files of a method or of the references, after training what they still need."""
        parts, trained = self.parts(method.name if method else None, options), {}
        for seed in range(self.design.seeds):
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
        return (self.benchmark.for_references() if len(arm.members) == 1 else self.benchmark).budget

    def _gpus(self) -> int:
        """What a job asks of a cluster. A patch of this size is out of a CPU's reach."""
        return int(self.data.grid is None or math.prod(self.data.grid.shape) > 2**18)

    def _set_up(
        self, arm: Arm, method: Method | None, seed: int, root: Path, threads: int | None = None
    ) -> tuple[Strategy, NnUNet | MonaiUNet, Path]:
        """An arm of one silo ignores `method`, and never restarts its schedule. Its folder is named after all this."""
        learner, alone, budget = self.learner_of(arm), len(arm.members) == 1, self._budget_of(arm)
        if alone or method is None:
            method = Method(FedAvg())
        if alone:
            learner = dataclasses.replace(learner, recipe=dataclasses.replace(learner.recipe, schedule="continuous"))
        parts = folders.key_parts(method, learner, self.studies.digest(), self.data.grid, budget, seed)
        folder = root / f"{arm.name}-{folders.training_key(parts)}"
        checkpoints.adopt(folder, parts, method.as_given, chosen_by_dice=self.scorer is not LESIONS)
        if isinstance(learner, NnUNet) and (folder / checkpoints.BATCH_DICE).exists():
            learner = dataclasses.replace(learner, batch_dice=True)
        arithmetic = Hardware.find(learner.recipe).arithmetic(threads or torch.get_num_threads())
        return method.strategy, learner, folders.for_arithmetic(folder, arithmetic)

    def _announce(self, jobs: Sequence[Arm], root: Path) -> None:
        needs = estimate(self.learner_of(jobs[0]), self.benchmark.budget, self.data.grid, jobs)
        log.info("%d %s to train: %s, in %s.", len(jobs), "fold" if len(jobs) == 1 else "folds", needs, root)
        if self.data.grid and not self.benchmark.synthetic:
            volumes = len(self.studies.studies) * math.prod(self.data.grid.shape) * _BYTES_PER_VOXEL
            log.info("The preprocessed studies take another %.0f GB, beside the downloaded images.", volumes / 1e9)
        if needs.hardware.startswith("CPU") and needs.longest_job_seconds > MAX_CPU_JOB_SECONDS:
            raise FedbenchError(
                f"One fold would take this CPU about {duration(needs.longest_job_seconds)}, and the limit is "
                f"{duration(MAX_CPU_JOB_SECONDS)}. Use a GPU, fewer steps, or the benchmark picai-phantom."
            )
        # Jobs that were begun already hold part of what they need.
        held = sum(path.stat().st_size for path in root.glob("*/fold-*/journal/[0-9]*"))
        check_free_space(root, needs.bytes - held)

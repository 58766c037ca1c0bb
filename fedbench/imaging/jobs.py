"""One fold of one arm: a job that needs no other, keeps its progress on disk, and is safe to run again."""

import functools
import multiprocessing
import os
import shutil
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedbench.core import Model, Strategy
from fedbench.data.scans import Volumes
from fedbench.engine.arms import Arm
from fedbench.engine.in_process import LocalSilos
from fedbench.engine.overruns import OverrunWatch
from fedbench.engine.trials import Conditions, Cost, Round, run_trial, scored_round
from fedbench.imaging.design import record_of, trial_of
from fedbench.imaging.fold_data import FoldData, validate
from fedbench.imaging.gpus import on_a_free_gpu
from fedbench.imaging.scoring import LESIONS, Results, Scorer
from fedbench.metrics.lesion.metrics_file import strict
from fedbench.migrations.checkpoints import STALE
from fedbench.runtimes.journal import JournalLink
from fedbench.runtimes.link import VALIDATE, Setup
from fedbench.runtimes.site import global_predictor
from fedbench.runtimes.store import Store, saving
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils.batching import with_threads
from fedbench.utils.errors import FedbenchError
from fedbench.utils.files import atomic_file, read_json, sweep, write_json
from fedbench.utils.progress import log

DONE, HELD_OUT, JOURNAL = "done.json", "held-out.json", "journal"


@dataclass(frozen=True, eq=False)
class FoldJob:
    prepared: Volumes
    arm: Arm
    fold: int
    strategy: Strategy
    conditions: Conditions
    folder: Path
    scorer: Scorer = LESIONS
    threads: int = field(default_factory=torch.get_num_threads)
    """The number of threads that a worker takes, since the weights depend on it."""

    @property
    def done(self) -> bool:
        return is_done(self.folder) and not (self.folder / STALE).exists()

    @property
    def cost(self) -> Cost:
        return Cost(**read_json(self.folder / DONE)["cost"])

    def rounds(self) -> list[dict[str, Any]]:
        """Each round's `validation` score by centre, its bytes, and the `seconds` and `cpu_seconds` of its training."""
        return read_json(self.folder / DONE)["rounds"]

    def held_out(self) -> Results:
        """The last round on the fold's validation cases of all centres. Members use their personalized models."""
        return self.scorer.read(self.folder / HELD_OUT)

    def checkpoint(self, round: int) -> Path:
        return self.folder / f"round-{round:03}.safetensors"

    def load(self, round: int) -> tuple[Model, Tensor]:
        """The global model after `round`, which counts from 1."""
        if (stored := _checkpoint_at(self.checkpoint(round))) is None:
            raise FedbenchError(f"{self.checkpoint(round)} is damaged. Delete {self.folder} to train that fold again.")
        setup = Setup(int(stored["patients"]), stored.get("survey"))
        return setup.model(self.conditions.learner, self.strategy), stored["weights"]


def is_done(folder: Path) -> bool:
    return _json_at(folder / DONE) is not None


def train_fold(job: FoldJob) -> None:
    _end_with_parent()
    job.folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(job.folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        log.info("Waiting for another process, which is training %s, fold %d.", job.arm.name, job.fold)
        lock.acquire()
    try:
        if not job.done:
            for folder in (job.folder, job.folder / JOURNAL):
                sweep(folder)
            with with_threads(job.threads), on_a_free_gpu():
                if not is_done(job.folder):
                    _train(job)
                if (job.folder / STALE).exists():
                    _validate_again(job)
        shutil.rmtree(job.folder / JOURNAL, ignore_errors=True)
    finally:
        lock.release()


@functools.cache
def _end_with_parent() -> None:
    """A worker whose command was killed would train on for days, and hold the GPU and the job's lock."""

    def watch(parent: int | None) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if (parent := multiprocessing.parent_process()) and parent.pid == os.getppid():
        threading.Thread(target=watch, args=(parent.pid,), daemon=True).start()


def _train(job: FoldJob) -> None:
    if finished := len(list(job.folder.glob("round-*.json"))):
        log.info("Resuming %s, fold %d, after round %d.", job.arm.name, job.fold, finished)
    trial, fold = trial_of(job.strategy, job.arm, job.fold), torch.tensor(job.fold)
    data = FoldData(job.prepared, job.fold, job.scorer)
    journal = functools.partial(JournalLink, store=Store(job.folder / JOURNAL))
    silos = LocalSilos(trial, job.conditions, fold, data, journal)
    checkpoints = _Checkpoints(job, silos)
    with blamed_on_user():
        cost = run_trial(trial, job.conditions, fold, silos, checkpoints).cost
    checkpoints.watch(cost)
    with saving(job.folder / DONE):
        job.scorer.write(job.folder / HELD_OUT, job.scorer.pooled(data.held_out), job.prepared.studies.card.synthetic)
        write_json(job.folder / DONE, {"cost": vars(cost), "rounds": checkpoints.records})


def _validate_again(job: FoldJob) -> None:
    """Score a finished fold's checkpoints anew. A round that was pruned gets no score, so it cannot be chosen."""

    def scored(round: int, *centres: str) -> Results:
        studies = job.prepared.studies.select(*centres, fold=job.fold)
        return validate(job.prepared, studies, global_predictor(job.strategy, *job.load(round)), job.scorer)

    done = read_json(job.folder / DONE)
    for round, record in enumerate(done["rounds"], 1):
        kept = job.checkpoint(round).exists()
        record["validation"] = {one: scored(round, one).score if kept else None for one in record["validation"]}
    if not (job.folder / HELD_OUT).exists():
        # The members' own models ended with the journal, so a method that personalizes has no such scores.
        shared = type(job.strategy).personalize is Strategy.personalize
        results = scored(len(done["rounds"])) if shared else job.scorer.pooled({})
        job.scorer.write(job.folder / HELD_OUT, results, job.prepared.studies.card.synthetic)
    write_json(job.folder / DONE, strict(done))
    # They are of the round that the old scores chose.
    for path in job.folder.parent.glob("detections*.parquet"):
        path.unlink(missing_ok=True)
    (job.folder / STALE).unlink()


class _Checkpoints:
    """A checkpoint that keeps and validates each round's model, unless an earlier attempt did."""

    def __init__(self, job: FoldJob, silos: LocalSilos) -> None:
        self.records: list[dict[str, Any]] = []
        self.watch = OverrunWatch(job.strategy.name, job.conditions.budget)
        self._job, self._silos, self._since = job, silos, _clocks()

    def __call__(self, round: Round, weights: Tensor, setup: Setup) -> Round:
        job, timing = self._job, {name: now - self._since[name] for name, now in _clocks().items()}
        checkpoint = job.checkpoint(round.number)
        self.watch(Cost(rounds=round.number - 1))
        if _checkpoint_at(checkpoint) is None:
            _save_checkpoint(checkpoint, weights, setup)
        if (record := _json_at(path := checkpoint.with_suffix(".json"))) is None:
            scored = scored_round(round, VALIDATE, weights, setup, self._silos)
            record = record_of(scored, job.arm.hospitals) | timing
            with saving(path):
                write_json(path, record)
            shown = ", ".join(f"{target.hospital} {score.item():.3f}" for target, score in scored.scores.items())
            log.info("%s, fold %d, round %d: validation score %s", job.arm.name, job.fold, round.number, shown)
        self.records.append(record)
        self._since = _clocks()
        return round


def _clocks() -> dict[str, float]:
    return {"seconds": time.perf_counter(), "cpu_seconds": time.process_time()}


def _json_at(path: Path) -> dict[str, Any] | None:
    try:
        return read_json(path)
    except (FileNotFoundError, FedbenchError):
        return None


def _checkpoint_at(path: Path) -> dict[str, Tensor] | None:
    try:
        return load_file(path)
    except (FileNotFoundError, SafetensorError):
        return None


def _save_checkpoint(path: Path, weights: Tensor, setup: Setup) -> None:
    tensors = {"weights": weights.cpu().contiguous(), "patients": torch.tensor(setup.patients)}
    with saving(path), atomic_file(path) as scratch:
        save_file(tensors if setup.survey is None else {**tensors, "survey": setup.survey}, scratch)

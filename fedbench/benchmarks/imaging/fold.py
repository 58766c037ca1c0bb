"""One fold of one arm: a job that needs no other, keeps its progress on disk, and is safe to run again."""

import functools
import logging
import multiprocessing
import os
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedbench.benchmarks.base import Cost
from fedbench.benchmarks.imaging.arms import Arm
from fedbench.benchmarks.methods import blamed_on_method
from fedbench.core import Budget, Learner, Model, Predictor, Strategy
from fedbench.datasets.picai import Prepared, Study
from fedbench.files import atomic_file, read_json, write_json
from fedbench.learners.imaging import Cases
from fedbench.metrics.lesion import CaseResult, Cohort, Extraction, read_metrics, score_cases, write_metrics
from fedbench.metrics.lesion.metrics_file import strict
from fedbench.progress import log
from fedbench.randomness import Random
from fedbench.runtimes.journal import JournalLink, saving
from fedbench.runtimes.link import Setup
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site, global_predictor

EXTRACTION = Extraction("dynamic")
DONE = "done.json"


def training_rows(prepared: Prepared, centres: Sequence[str], fold: int) -> Cases:
    """The cases of these centres, pooled, that are not in the fold's validation part."""
    studies = prepared.studies.select(*centres, fold=fold, part="train")
    return Cases(prepared, tuple(study.case for study in studies), prepared.settings.spacing)


def probabilities(predictor: Predictor, image: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    with blamed_on_method():
        return predictor(Cases.unlabelled(image, spacing))[0].sigmoid().numpy()


@dataclass(frozen=True, eq=False)
class FoldJob:
    prepared: Prepared
    arm: Arm
    fold: int
    strategy: Strategy
    learner: Learner
    budget: Budget
    seed: int
    folder: Path

    @property
    def random(self) -> Random:
        """The same in every arm, so that all start from the same weights."""
        return Random(torch.tensor(self.fold), (self.seed,))

    def sites(self) -> list[Site]:
        rows = {"+".join(member): training_rows(self.prepared, member, self.fold) for member in self.arm.members}
        return [Site(name, own, self.strategy, self.learner, self.budget, self.random) for name, own in rows.items()]

    @property
    def done(self) -> bool:
        return (self.folder / DONE).exists()

    @property
    def cost(self) -> Cost:
        return Cost(**read_json(self.folder / DONE)["cost"])

    def rounds(self) -> list[dict[str, Any]]:
        """Each round's `validation` score by centre, and the `seconds` and `cpu_seconds` of its training."""
        return read_json(self.folder / DONE)["rounds"]

    def held_out(self) -> Cohort:
        """The last round on the fold's validation cases of all centres. Members use their personalized models."""
        return read_metrics(self.folder / "held-out.json")

    def checkpoint(self, round: int) -> Path:
        return self.folder / f"round-{round:03}.safetensors"

    def load(self, round: int) -> tuple[Model, Tensor]:
        """The global model after `round`, which counts from 1."""
        stored = load_file(self.checkpoint(round))
        return Setup(int(stored["patients"]), stored.get("survey")).model(self.learner, self.strategy), stored[
            "weights"
        ]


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
            for leftover in job.folder.glob("**/.partial-*"):
                leftover.unlink()
            _train(job)
        shutil.rmtree(job.folder / "journal", ignore_errors=True)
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
    link = JournalLink(job.sites(), job.folder / "journal")
    server = Server(job.strategy, job.learner, job.budget, link, job.random)
    rounds = []
    for round, (weights, timing) in enumerate(_timed(server.checkpoints()), 1):
        record = job.checkpoint(round).with_suffix(".json")
        if not record.exists():
            _save_checkpoint(job.checkpoint(round), weights, server.setup)
            shared = global_predictor(job.strategy, server.setup.model(job.learner, job.strategy), weights)
            scores = {centre: _validate(job, centre, shared).score for centre in job.arm.centres}
            with saving(record):
                write_json(record, strict({"validation": scores, **timing}))
            shown = ", ".join(f"{centre} {score:.3f}" for centre, score in scores.items())
            log.info("%s, fold %d, round %d: validation score %s", job.arm.name, job.fold, round, shown)
        rounds.append(read_json(record))

    results: dict[str, CaseResult] = {}
    trainings = 0
    shared = global_predictor(job.strategy, server.setup.model(job.learner, job.strategy), weights)
    for centre in set(job.prepared.studies) - set(job.arm.centres):
        results |= _validate(job, centre, shared).cases
    for member in job.arm.members:
        with link.site("+".join(member)) as site, blamed_on_method():
            own = site.predictor(server.setup, weights)
            trainings = max(trainings, site.memory.trainings)
        for centre in member:
            results |= _validate(job, centre, own).cases
    cost = Cost(server.rounds_used, server.bytes_sent, trainings)
    with saving(job.folder / DONE):
        write_metrics(
            job.folder / "held-out.json", Cohort(dict(results)), {"synthetic": job.prepared.studies.card.synthetic}
        )
        write_json(job.folder / DONE, {"cost": vars(cost), "rounds": rounds})


def _timed(checkpoints: Iterator[Tensor]) -> Iterator[tuple[Tensor, dict[str, float]]]:
    while True:
        start, cpu_start = time.perf_counter(), time.process_time()
        with blamed_on_method():
            weights = next(checkpoints, None)
        if weights is None:
            return
        yield weights, {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}


def _save_checkpoint(path: Path, weights: Tensor, setup: Setup) -> None:
    tensors = {"weights": weights.contiguous(), "patients": torch.tensor(setup.patients)}
    with saving(path), atomic_file(path) as scratch:
        save_file(tensors if setup.survey is None else {**tensors, "survey": setup.survey}, scratch)


def _validate(job: FoldJob, centre: str, predictor: Predictor) -> Cohort:
    return validate(job.prepared, job.prepared.studies.select(centre, fold=job.fold), predictor)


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

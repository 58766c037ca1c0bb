"""Cuts repeats into chunks, spreads them over workers, and keeps finished ones so that a killed run resumes."""

import dataclasses
import itertools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedbench import keys
from fedbench.benchmarks.arms import Arm, Member, Target
from fedbench.benchmarks.base import Cost, Options
from fedbench.benchmarks.evaluation import Evaluation
from fedbench.benchmarks.experiment import Draw, Experiment
from fedbench.benchmarks.tuning import Task
from fedbench.benchmarks.workers import map_calls
from fedbench.datasets.fetch import cache_folder
from fedbench.errors import FedbenchError
from fedbench.files import atomic_file
from fedbench.progress import log, progress_bar
from fedbench.version import __version__

PROGRESS_VERSION = 1

keys.freeze(Task, "Task", "candidates", "arms")
keys.freeze(Arm, "Arm", "members", "targets")
keys.freeze(Member, "Member", "hospitals", "size")
keys.freeze(Target, "Target", "hospital", "all_rows")


def run_tasks(
    experiment: Experiment,
    tasks: Sequence[Task],
    metrics: Sequence[str],
    options: Options,
    chunk: int,
    identity: object = None,
) -> list[Evaluation]:
    """Each task's evaluation over all repeats.

    `chunk` is the default for `options.chunk`. A run can resume if `identity` is given: it must tell this run's
    data, splits and code from any other's.
    """
    if options.runtime != "local":
        raise FedbenchError(f"This runs only in process, not on {options.runtime}.")
    repeats, size = np.asarray(options.repeats), options.chunk or chunk
    starts = range(0, len(repeats), size)
    folder = None
    if identity is not None and options.resume and len(starts) > 1:
        key = (identity, __version__, tasks, metrics, experiment.budget, experiment.seed, repeats.tobytes(), size)
        folder = cache_folder() / f"progress-v{PROGRESS_VERSION}" / keys.digest(*key)[:24]
        if done := len(list(folder.glob("[0-9]*.npz"))):
            log.info("Resuming: %d of %d chunks of repeats were already done.", done, len(starts))
    # Chunks are kept by this process, because a cluster's workers do not share its disk.
    kept = {at: _load(folder / f"{at}.npz") for at in starts if folder and (folder / f"{at}.npz").exists()}
    calls = [(experiment, tasks, metrics, repeats[at : at + size]) for at in starts if at not in kept]
    fresh = zip((at for at in starts if at not in kept), map_calls(_run_chunk, calls, options), strict=True)
    totals = [_Total(len(repeats), task, len(metrics)) for task in tasks]
    with progress_bar(tasks[0].candidates[0].name, len(repeats), "repeat") as bar:
        for start, parts in itertools.chain(kept.items(), fresh):
            if folder and start not in kept:
                _save(folder / f"{start}.npz", parts)
            for total, part in zip(totals, parts, strict=True):
                total.add(start, part)
            bar.update(len(parts[0].values))
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    return [total.evaluation for total in totals]


class _Total:
    def __init__(self, repeats: int, task: Task, metrics: int) -> None:
        self._name = task.candidates[0].name
        self._choices = np.zeros(repeats, int)
        values = np.empty((repeats, sum(len(arm.targets) for arm in task.arms), metrics))
        self.evaluation = Evaluation(values, Cost(), None, self._choices)

    def add(self, start: int, part: Evaluation) -> None:
        total, rows = self.evaluation, slice(start, start + len(part.values))
        total.values[rows] = part.values
        self._choices[rows] = 0 if part.choices is None else part.choices
        if part.looped_because and not total.looped_because:
            log.info(
                "%s cannot be batched, so repeats run one by one, to the same result (%s).",
                self._name,
                part.looped_because,
            )
        self.evaluation = dataclasses.replace(
            total, cost=total.cost.or_more(part.cost), looped_because=total.looped_because or part.looped_because
        )


def _run_chunk(
    experiment: Experiment, tasks: Sequence[Task], metrics: Sequence[str], repeats: np.ndarray
) -> list[Evaluation]:
    draw = Draw(experiment, repeats)
    return [task.evaluate(draw, metrics) for task in tasks]


def _save(path: Path, parts: Sequence[Evaluation]) -> None:
    arrays = {"notes": np.array(json.dumps([(vars(part.cost), part.looped_because) for part in parts]))}
    for number, part in enumerate(parts):
        arrays[f"values{number}"] = part.values
        if part.choices is not None:
            arrays[f"choices{number}"] = part.choices
    with atomic_file(path) as scratch:
        np.savez(scratch, allow_pickle=False, **arrays)


def _load(path: Path) -> list[Evaluation]:
    with np.load(path) as arrays:
        return [
            Evaluation(arrays[f"values{number}"], Cost(**cost), looped_because, arrays.get(f"choices{number}"))
            for number, (cost, looped_because) in enumerate(json.loads(str(arrays["notes"])))
        ]

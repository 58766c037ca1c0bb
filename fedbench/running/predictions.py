"""Every scored row's prediction in a run, for each method and reference.

A metric sees all outputs that are scored, in whatever worker and arm. So one more metric keeps what it sees in a file,
and returns that record's number as its score, which the run then files by arm, repeat and silo.
"""

import dataclasses
import hashlib
import os
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, softmax

from fedbench.engine.arms import Target
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.experiment import Draw
from fedbench.engine.options import Options
from fedbench.engine.scores import Series
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.of_datasets import DatasetOutcome, base_of
from fedbench.outcomes.own_metrics import with_own_metrics
from fedbench.running.run import Run
from fedbench.running.stated import protocol_of
from fedbench.utils.errors import FedbenchError

MAX_ROWS = 5_000_000
"""The test rows of all repeats, which each method and reference predicts."""
_RECORD = "<record>"


class Predicted(NamedTuple):
    """One silo's test rows in one repeat."""

    rows: np.ndarray
    """Positions in its table or its dataset, or in its test set if it has one."""
    outputs: np.ndarray
    targets: np.ndarray


Predictions = Mapping[tuple[Series, int, str], Predicted]
"""By repeat and silo."""


@dataclass(frozen=True)
class _Recorder:
    folder: Path

    def __call__(self, targets: np.ndarray, outputs: np.ndarray) -> int:
        record = pickle.dumps((outputs, targets))
        number = int.from_bytes(hashlib.sha256(record).digest()[:6])
        with (self.folder / str(os.getpid())).open("ab") as file:
            file.write(pickle.dumps((number, record)))
        return number

    def records(self) -> Iterator[tuple[int, bytes]]:
        for path in self.folder.iterdir():
            with path.open("rb") as file:
                while file.peek(1):
                    yield pickle.load(file)


def recording(benchmark: Benchmark, options: Options, folder: Path) -> tuple[Benchmark, Options]:
    """Return the benchmark and the options of a run that keeps its outputs in a private folder."""
    if benchmark.data.kind == "scans" or benchmark.outcome.name in ("segmentation", "own"):
        raise FedbenchError("--predictions and --by need an outcome with one target for each patient. Leave them out.")
    if options.runtime != "local" or options.ray_address:
        raise FedbenchError("Predictions stay where they are made. For --predictions and --by, run in process.")
    tested = sum(benchmark.split(silo, options.seed, np.arange(1)).test.shape[1] for silo in benchmark.silos)
    if tested * len(options.repeats) > MAX_ROWS:
        raise FedbenchError(
            f"--predictions and --by take up to {MAX_ROWS:,} test rows over all repeats. Give --repeats "
            f"{max(MAX_ROWS // tested, 1)}."
        )
    outcome = with_own_metrics(benchmark.outcome, {_RECORD: _Recorder(folder)})
    recorded = dataclasses.replace(benchmark, outcome=outcome, metrics=(*benchmark.metrics, _RECORD))
    # Work that an earlier run kept has no records.
    return recorded, dataclasses.replace(options, resume=False)


def separated(run: Run, benchmark: Benchmark, options: Options, folder: Path) -> tuple[Run, Predictions]:
    """Return a recorded run as it would be without the records, and its predictions. `benchmark` is the plain one."""
    records, experiment, found = dict(_Recorder(folder).records()), benchmark.experiment(options.seed), {}
    repeats, design = np.asarray(options.repeats), experiment.design
    for column, silo in enumerate(run.scores.silos):
        draw, index = Draw(experiment, design.trainings(repeats)), experiment.silos[silo].index
        scored = np.broadcast_to(rows := draw.scored(Target(silo)), (len(repeats), rows.shape[1]))
        first = 0 if index.tested is None or benchmark.data.kind == "tables" else int((~index.tested).sum())
        for place, (repeat, rows) in enumerate(zip(repeats.tolist(), scored, strict=True)):
            if design.resamples and len(rows):
                (drawn,) = Draw(experiment, draw.repeats[place : place + 1]).resamples(Target(silo), [repeat])
                rows = rows if drawn is None else rows[drawn]
            for series, values in run.scores.values.items():
                if not np.isnan(number := values[place, column, run.scores.metrics.index(_RECORD)]):
                    outputs, targets = _plain(experiment.outcome, *pickle.loads(records[int(number)]))
                    found[series, repeat, silo] = Predicted(rows - first, outputs, targets)
    curves = None if run.curves is None else run.curves[run.curves["metric"] != _RECORD].reset_index(drop=True)
    manifest = dataclasses.replace(run.manifest, protocol=protocol_of(benchmark.with_synthetic_flag()))
    scores = run.scores.arranged(run.scores.silos, benchmark.metrics)
    return dataclasses.replace(run, manifest=manifest, scores=scores, curves=curves), found


def _plain(outcome: Outcome, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(outcome, DatasetOutcome):
        return outputs, targets
    return outcome.as_arrays(torch.from_numpy(outputs), torch.from_numpy(targets))


def frame_of(predictions: Predictions, outcome: Outcome) -> pd.DataFrame:
    """Return the rows of `predictions.parquet`."""
    keys = sorted(predictions, key=lambda key: key[:2])
    sizes = [len(predictions[key].rows) for key in keys]
    heads = pd.DataFrame(
        [(*series, repeat, silo) for series, repeat, silo in keys], columns=["method", "arm", "repeat", "silo"]
    )
    heads = heads.astype({"method": "category", "arm": "category", "repeat": "int32", "silo": "category"})
    rows, outputs = (np.concatenate([predictions[key][part] for key in keys]) for part in range(2))
    frame = heads.take(np.repeat(np.arange(len(keys)), sizes)).reset_index(drop=True)
    return frame.assign(row=rows.astype(np.int32), **_columns(base_of(outcome), outputs))


def _columns(outcome: Any, outputs: np.ndarray) -> dict[str, Any]:
    if outcome.name == "classes":
        chances = {f"p_{name}": own for name, own in zip(outcome.classes, softmax(outputs, 1).T, strict=True)}
        return {"prediction": pd.Categorical.from_codes(outputs.argmax(1), outcome.classes), **chances}
    if outcome.name == "labels":
        patterns, codes = np.unique(outputs > 0, axis=0, return_inverse=True)
        texts = np.array(["; ".join(np.compress(own, outcome.labels)) for own in patterns], object)
        chances = {f"p_{name}": own for name, own in zip(outcome.labels, expit(outputs).T, strict=True)}
        return {"prediction": texts[codes.ravel()], **chances}
    values = {"binary": expit, "counts": np.exp}.get(outcome.name, np.asarray)(outputs)
    return {"prediction": list(values) if outcome.shape else values}

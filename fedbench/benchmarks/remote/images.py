"""Imaging benchmarks across processes: two centres train five folds, and the third tests the ensemble.

Images, masks and detection maps stay at their centre.
"""

import dataclasses
import functools
import itertools
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedbench.benchmarks.base import Cost, Outcome
from fedbench.benchmarks.imaging.arms import CENTRES, CLIENTS, EXTERNAL
from fedbench.benchmarks.imaging.benchmark import UNDEFINED_WHEN, ImagingBenchmark
from fedbench.benchmarks.imaging.detections import Detections
from fedbench.benchmarks.imaging.ensemble import best_round, detect_at_external, mean_of
from fedbench.benchmarks.imaging.fold import training_rows, validate
from fedbench.benchmarks.methods import blamed_on_method
from fedbench.benchmarks.remote.study import STATE, Study
from fedbench.benchmarks.scores import Scores, Series
from fedbench.datasets import picai
from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.picai.studies import FOLDS
from fedbench.errors import FedbenchError
from fedbench.files import read_json, write_json
from fedbench.metrics.averages import mean_of_defined
from fedbench.metrics.lesion import Cohort, read_metrics, write_metrics
from fedbench.metrics.lesion.metrics_file import strict
from fedbench.progress import log
from fedbench.randomness import Random
from fedbench.runtimes import wire
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.link import Request, Setup
from fedbench.runtimes.lockstep import Ask, Finished, RemoteLink, in_lockstep
from fedbench.runtimes.site import Site, global_predictor

PATIENCE = 6 * 3600.0
CASES, FORMAT_VERSION = "cases.json", 1


def silos(benchmark: ImagingBenchmark) -> Sequence[str]:
    return CENTRES


def schema(benchmark: ImagingBenchmark, silos: Sequence[str]) -> Mapping[str, Any]:
    if tuple(silos) != CENTRES:
        raise FedbenchError(f"{benchmark.name} has the silos {', '.join(CENTRES)}, and no others. Leave out --silos.")
    return {"shape": list(benchmark.grid.shape), "spacing": list(benchmark.grid.spacing)}


def write_data(benchmark: ImagingBenchmark, silo: str, folder: Path) -> None:
    """Files are linked where the disk allows it, and otherwise copied."""

    def bring(path: Path, kind: str) -> str:
        target = folder / kind / path.name
        target.parent.mkdir(exist_ok=True)
        target.unlink(missing_ok=True)
        try:
            os.link(path, target)
        except OSError:
            shutil.copy2(path, target)
        return f"{kind}/{path.name}"

    cases = [
        vars(one) | {"mask": bring(one.mask, "masks"), "scans": [bring(scan, "images") for scan in one.scans]}
        for one in benchmark.prepared.studies[silo]
    ]
    data = "synthetic" if benchmark.synthetic else "real"
    notes = {"format_version": FORMAT_VERSION, "data": data, "origin": benchmark.studies.origin}
    write_json(folder / CASES, notes | {"cases": cases})


def _read_cases(folder: Path, silo: str, benchmark: ImagingBenchmark) -> picai.Studies:
    found = read_json(folder / CASES)
    if not isinstance(found, dict) or found.get("format_version") != FORMAT_VERSION:
        raise FedbenchError(f"{folder / CASES} is not a list of cases of format {FORMAT_VERSION}.")
    card = Card(benchmark.name, benchmark.title, "", "", "", {silo: SiloCard(silo)}, synthetic=benchmark.synthetic)
    try:
        cases = [
            picai.Study(**one | {"mask": folder / one["mask"], "scans": tuple(folder / scan for scan in one["scans"])})
            for one in found["cases"]
        ]
        if {one.silo for one in cases} != {silo} or not all(one.fold in range(FOLDS) for one in cases):
            raise FedbenchError(f"Every case in {folder / CASES} needs silo {silo!r} and a fold from 0 to {FOLDS - 1}.")
        return picai.Studies(card, (), found["origin"]).only(cases)
    except (KeyError, TypeError) as error:
        raise FedbenchError(f"{folder / CASES} is damaged ({error!r}).") from error


def open_hospital(study: Study, silo: str, folder: Path) -> "Centre":
    return Centre(study, silo, folder)


class Centre:
    """Implements `Hospital`. A federation is a method's position and a fold, or no fold for the ensemble."""

    ledger = None

    def __init__(self, study: Study, silo: str, folder: Path) -> None:
        benchmark = cast(ImagingBenchmark, study.benchmark)
        own = _read_cases(folder, silo, benchmark)
        self._benchmark = dataclasses.replace(benchmark, load=lambda: own)
        self._study, self._name, self._state = study, silo, folder / STATE
        self._prepared = self._benchmark.prepared
        self.facts = {
            "silo": silo,
            "terms": study.terms,
            "hashes": self._benchmark.fingerprint(study.options) if silo == EXTERNAL else {"data": own.digest()},
            "patients": len({one.patient for one in own.studies}),
            "training": [len(own.select(fold=fold, part="train")) for fold in range(FOLDS)],
        }

    def working(self) -> AbstractContextManager[None]:
        return blamed_on_method()

    def site(self, federation: Mapping[str, Any]) -> Site:
        fold, benchmark = federation["fold"], self._benchmark
        rows = None if fold is None else training_rows(self._prepared, [self._name], fold)
        strategy = self._study.methods[federation["method"]].strategy
        return Site(self._name, rows, strategy, benchmark.learner, benchmark.budget, _random(self._study, fold or 0))

    def score(self, federation: Mapping[str, Any], site: Site, request: Request) -> Tensor:
        if (fold := federation["fold"]) is None:
            return self._test(site, federation["patients"], request.tensors)
        (weights,), cases = request.tensors, self._prepared.studies.select(fold=fold)
        if request.step == wire.VALIDATE:
            shared = global_predictor(site.strategy, request.setup.model(site.learner, site.strategy), weights)
            return torch.tensor(validate(self._prepared, cases, shared).score, dtype=torch.float64)
        # The score of this centre's own models is pooled over the folds so far, from results that stay here.
        paths = [self._state / f"{site.strategy.name}-held-out-{number}.json" for number in range(fold + 1)]
        own = validate(self._prepared, cases, site.predictor(request.setup, weights))
        write_metrics(paths[-1], own, {"synthetic": self._benchmark.synthetic})
        pooled = Cohort({name: case for path in paths for name, case in read_metrics(path).cases.items()})
        return torch.tensor(pooled.subset(sorted(pooled.cases)).score, dtype=torch.float64)

    def _test(self, site: Site, patients: Sequence[int], tensors: Sequence[Tensor]) -> Tensor:
        """`tensors` are the folds' weights, and then their surveys if there are any."""
        setups = itertools.starmap(Setup, itertools.zip_longest(patients, tensors[FOLDS:]))
        models = [setup.model(site.learner, site.strategy) for setup in setups]
        folds = [global_predictor(site.strategy, *pair) for pair in zip(models, tensors[:FOLDS], strict=True)]
        path = self._state / f"{site.strategy.name}-detections.parquet"
        detect_at_external(path, self._prepared, mean_of(folds, self._prepared.settings.spacing))
        cohort = Detections(path).score(self._prepared.studies[EXTERNAL])
        return torch.from_numpy(self._benchmark.resampled(cohort, EXTERNAL, self._study.options))


def _random(study: Study, fold: int) -> Random:
    return Random(torch.tensor(fold), (study.options.seed,))


def conduct(study: Study, position: int, hub: Hub) -> Outcome:
    """Folds run one after another, so that one network's weights are in flight at a time."""
    method, benchmark = study.methods[position], cast(ImagingBenchmark, study.benchmark)
    validation: list[list[list[float]]] = [[] for _ in range(FOLDS)]

    def checkpoint(fold: int, round: int) -> Path:
        return hub.folder / "checkpoints" / f"{fold}-{round}.safetensors"

    def train(fold: int, ask: Ask) -> Finished:
        sizes = {silo: hub.facts[silo]["training"][fold] for silo in CLIENTS if silo not in hub.lost}
        link = RemoteLink(ask, {"method": position, "fold": fold}, sizes)

        def each_round(weights: Tensor, setup: Setup) -> None:
            scores = link.score([*sizes], wire.VALIDATE, (weights,), setup)
            validation[fold].append([float(scores.get(silo, np.nan)) for silo in CLIENTS])
            kept = {"weights": weights, "patients": setup.patients, "survey": setup.survey}
            wire.keep(checkpoint(fold, len(validation[fold])), wire.encode(kept))
            log.info("%s: fold %d, round %d done.", method.name, fold, len(validation[fold]))

        parts = (method.strategy, benchmark.learner, benchmark.budget, _random(study, fold))
        return link.run(*parts, [*sizes], each_round)

    def test(ask: Ask) -> Mapping[str, Any]:
        kept = [wire.decode(checkpoint(fold, chosen)) for fold in range(FOLDS)]
        link = RemoteLink(ask, {"method": position, "fold": None, "patients": [one["patients"] for one in kept]}, {})
        tensors = tuple(one[key] for key in ("weights", "survey") for one in kept if one[key] is not None)
        return link.score([EXTERNAL], wire.FINISH, tensors, Setup(0))

    with blamed_on_method():
        folds = [in_lockstep(hub, [functools.partial(train, fold)])[0] for fold in range(FOLDS)]
    curve = np.array([mean_of_defined(np.ravel(scores)) for scores in zip(*validation, strict=False)])
    chosen = best_round(np.asarray(curve))
    (tested,) = in_lockstep(hub, [test])
    if EXTERNAL not in tested:
        raise FedbenchError(f"Nothing can be scored without silo {EXTERNAL!r}, even with a quorum.")
    values = {Series(method.name, "federated"): tested[EXTERNAL][0].numpy()[:, None]}
    details = {
        "chosen_round": chosen,
        "validation_by_round": curve.tolist(),
        "members_own_models": {silo: float(score) for silo, score in folds[-1].scores.items()},
    }
    cost = functools.reduce(Cost.or_more, (Cost(fold.rounds, fold.bytes, fold.trainings) for fold in folds))
    scores = Scores((EXTERNAL,), benchmark.metrics, values, dict.fromkeys(benchmark.metrics, UNDEFINED_WHEN))
    return Outcome(scores, cost, strict(details))

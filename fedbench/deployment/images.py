"""Imaging benchmarks across processes: the clients train five folds, and then the ensemble is tested.

Images, masks and detection maps stay at their centre.
"""

import dataclasses
import functools
import itertools
import os
import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedbench.benchmarks.own_images import OwnImages
from fedbench.data.scans import Volumes
from fedbench.datasets import picai
from fedbench.datasets.base import Card, SiloCard
from fedbench.datasets.scans.studies import FOLDS, TEST_FOLD
from fedbench.deployment.study import STATE, Study
from fedbench.engine import arms
from fedbench.engine.arms import Member, Target
from fedbench.engine.evaluation import Scored
from fedbench.engine.remote import RemoteEngine, RemoteSilos, call_of
from fedbench.engine.scores import FEDERATED, Scores, Series
from fedbench.engine.trials import Checkpoint, Conditions, Cost, Round, Trial, scored_round
from fedbench.imaging.benchmark import ImagingBenchmark
from fedbench.imaging.design import History, record_of, trial_of
from fedbench.imaging.ensemble import detect, mean_of
from fedbench.imaging.fold_data import FoldData
from fedbench.imaging.saving import save_model
from fedbench.importing.images import definition, folders, raw
from fedbench.importing.images.formats import spacing_file
from fedbench.learners.imaging import MonaiUNet, NnUNet
from fedbench.reading.table import read_table
from fedbench.runtimes.hub import Hub
from fedbench.runtimes.link import FINISH, VALIDATE, Request, Setup, parts_of
from fedbench.runtimes.site import Site, global_predictor
from fedbench.runtimes.store import Store
from fedbench.small_cells import Rules
from fedbench.user_code.blame import blamed_on_user
from fedbench.utils import schema as stored
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.files import write_json
from fedbench.utils.progress import log
from fedbench.utils.randomness import Random

PATIENCE = 6 * 3600.0
CASES, FORMAT_VERSION = "cases.json", 1
MODELS, BLUEPRINT = "models", "plan"
BY_PATIENT = "by patient"
"""In the schema of a study whose definition says which cases belong to one patient."""


def silos(benchmark: ImagingBenchmark) -> Sequence[str]:
    return benchmark.design.centres


def schema(benchmark: ImagingBenchmark, silos: Sequence[str]) -> Mapping[str, Any]:
    if tuple(silos) != (centres := benchmark.design.centres):
        raise FedbenchError(f"{benchmark.name} has the silos {', '.join(centres)}, and no others. Leave out --silos.")
    if benchmark.seeds > 1:
        raise FedbenchError(f"{benchmark.name} trains with {benchmark.seeds} seeds, and a deployment with one.")
    if benchmark.grid:
        return {"shape": list(benchmark.grid.shape), "spacing": list(benchmark.grid.spacing)}
    return {BY_PATIENT: True} if any(one.patient != one.case for one in benchmark.studies.studies) else {}


def write_data(benchmark: ImagingBenchmark, silo: str, folder: Path) -> None:
    """Files are linked where the disk allows it, and otherwise copied."""

    def bring(path: Path, kind: str) -> str:
        if beside := spacing_file(path):
            bring(beside, kind)
        target = folder / kind / path.name
        target.parent.mkdir(exist_ok=True)
        target.unlink(missing_ok=True)
        try:
            os.link(path, target)
        except OSError:
            shutil.copy2(path, target)
        return f"{kind}/{path.name}"

    studies = benchmark.prepared.studies if benchmark.grid else benchmark.studies
    _write_cases(folder, studies.only(studies[silo]), benchmark.synthetic, bring)


def bring_in(dataset: Path, study: Study, folder: Path, synthetic: bool, listing: Path | None = None) -> None:
    """List a hospital's own images in its folder, and leave them in place. `listing` has each case's patient."""
    benchmark = cast(OwnImages, study.benchmark)
    recipe, description = benchmark.recipe, folders.description_of(dataset)
    if description.meaning != recipe.description.meaning:
        raise FedbenchError(f"{dataset} differs from the study in its channels or labels.")
    if listing is None and study.schema.get(BY_PATIENT):
        raise FedbenchError(
            "This study keeps each patient's cases on one side of a split. Give --mapping a table with the columns "
            "case and patient."
        )
    files = folders.find_cases(dataset, description)
    patients = _patients_of(list(files), listing) if listing else {case: case for case in files}
    if len(set(patients.values())) < definition.MIN_PATIENTS:
        raise FedbenchError(f"{dataset} has fewer than {definition.MIN_PATIENTS} patients.")
    cases = {case: (patients[case], own) for case, own in files.items()}
    studies = definition.studies_of(benchmark.name, recipe.protocol, recipe.description, {folder.name: cases})
    _write_cases(folder, studies, synthetic, lambda path, kind: str(path.resolve()))


def _patients_of(cases: Sequence[str], listing: Path) -> dict[str, str]:
    table = read_table(listing)
    headers = [table.headers_like(name) for name in ("case", "patient")]
    if list(map(len, headers)) != [1, 1]:
        raise FedbenchError(f"{listing} needs one column named case and one named patient.")
    pairs = table.frame(text=table.headers)[[own[0] for own in headers]].dropna().drop_duplicates()
    rows = Counter(pairs.iloc[:, 0])
    if faulty := [case for case in cases if rows[case] != 1]:
        raise FedbenchError(f"{listing} names no patient, or more than one, for {listed(faulty)}.")
    patients = dict(pairs.itertuples(index=False))
    return {case: patients[case] for case in cases}


def holds_synthetic(folder: Path) -> bool:
    if not (folder / CASES).is_file():
        raise FedbenchError(
            f"{folder} holds no patients yet. Bring in the hospital's images with: fedbench site {folder} --data FOLDER"
        )
    return stored.read(folder / CASES, _Cases, "a list of cases", FORMAT_VERSION).data == "synthetic"


def _write_cases(folder: Path, studies: picai.Studies, synthetic: bool, place: Callable[[Path, str], str]) -> None:
    cases = [
        {key: getattr(one, key) for key in ("case", "patient", "silo", "positive", "fold")}
        | {"mask": place(one.mask, "masks"), "scans": [place(scan, "images") for scan in one.scans]}
        for one in studies.studies
    ]
    notes = {"format_version": FORMAT_VERSION, "data": "synthetic" if synthetic else "real", "origin": studies.origin}
    write_json(folder / CASES, notes | {"cases": cases})


@dataclasses.dataclass(frozen=True)
class _Cases:
    origin: str
    cases: list[dict[str, Any]]
    data: str = "real"


def _read_cases(folder: Path, silo: str, benchmark: ImagingBenchmark) -> picai.Studies:
    found = stored.read(folder / CASES, _Cases, "a list of cases", FORMAT_VERSION)
    cases = stored.parse(found.cases, list[picai.Study], folder / CASES, folder)
    if isinstance(benchmark, OwnImages):
        cases = [raw.RawStudy(**vars(one), description=benchmark.recipe.description) for one in cases]
    folds = range(0 if benchmark.design.external else TEST_FOLD, FOLDS)
    if {one.silo for one in cases} != {silo} or not all(one.fold in folds for one in cases):
        raise FedbenchError(f"Every case in {folder / CASES} needs silo {silo!r} and a fold from 0 to {FOLDS - 1}.")
    card = Card(benchmark.name, benchmark.title, "", "", "", {silo: SiloCard(silo)}, synthetic=benchmark.synthetic)
    return picai.Studies(card, (), found.origin).only(cases)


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
        self._scorer, tests = benchmark.scorer, silo in benchmark.design.testers
        self.facts: dict[str, Any] = {
            "silo": silo,
            "terms": study.terms,
            "hashes": self._benchmark.fingerprint(study.options) if tests else {"data": own.digest()},
            "patients": len({one.patient for one in own.studies}),
            "training": [len(own.select(fold=fold, part="train")) for fold in range(FOLDS)],
        }
        if benchmark.grid:
            self._benchmark.volumes_for(benchmark.learner)
        elif silo in benchmark.design.clients:
            fingerprint = definition.fingerprint_of(own, silo)
            self.facts["fingerprint"] = fingerprint if study.simulated else _of_groups(fingerprint, own, Rules())

    def _set_up(self, federation: Mapping[str, Any]) -> tuple[NnUNet | MonaiUNet, Volumes]:
        learner = _learner(self._benchmark, federation.get(BLUEPRINT))
        return learner, self._benchmark.volumes_for(learner)

    def working(self) -> AbstractContextManager[None]:
        return blamed_on_user()

    def site(self, federation: Mapping[str, Any]) -> Site:
        fold, benchmark = federation["fold"], self._benchmark
        learner, volumes = self._set_up(federation)
        rows = None if fold is None else FoldData(volumes, fold).training(Member((self._name,)))
        strategy = self._study.methods[federation["method"]].strategy
        random = Random(torch.tensor(fold or 0), (self._study.options.seed,))
        return Site(self._name, rows, strategy, learner, benchmark.budget, random)

    def score(self, federation: Mapping[str, Any], site: Site, request: Request) -> Tensor:
        volumes, scorer = self._set_up(federation)[1], self._scorer
        if (fold := federation["fold"]) is None:
            return self._test(site, volumes, federation["patients"], request.tensors)
        holding, final = FoldData(volumes, fold, scorer), request.step == FINISH
        score = holding.score(Target(self._name), site.scored_model(request), final).item()
        if not final:
            return torch.tensor(score, dtype=torch.float64)
        # The score of this centre's own models is pooled over the folds so far, from results that stay here.
        paths = [self._state / f"{site.strategy.name}-held-out-{number}.json" for number in range(fold + 1)]
        scorer.write(paths[-1], scorer.pooled(holding.held_out), self._benchmark.synthetic)
        pooled = scorer.pooled({name: case for path in paths for name, case in scorer.read(path).cases.items()})
        return torch.tensor(pooled.subset(sorted(pooled.cases)).score, dtype=torch.float64)

    def _test(self, site: Site, volumes: Volumes, patients: Sequence[int], tensors: Sequence[Tensor]) -> Tensor:
        """`tensors` are the folds' weights, and then their surveys if there are any."""
        setups = itertools.starmap(Setup, itertools.zip_longest(patients, tensors[FOLDS:]))
        models = [setup.model(site.learner, site.strategy) for setup in setups]
        folds = [global_predictor(site.strategy, *pair) for pair in zip(models, tensors[:FOLDS], strict=True)]
        path = self._state / f"{site.strategy.name}-detections.parquet"
        ensemble = mean_of(folds, volumes.spacing, self._scorer)
        detect(self._benchmark.tested(self._name), path, volumes, ensemble, self._scorer)
        return torch.from_numpy(self._benchmark.at_centre(self._name, [path], self._study.options))


def _of_groups(fingerprint: Mapping[str, Any], studies: picai.Studies, rules: Rules) -> dict[str, Any]:
    """Return a site's fingerprint, in which no size is one case's and no intensities are a few patients'.

    Cases of like spacing and shape are grouped, and each gets its group's means. The planner takes only medians.
    """
    trained = [one for one in studies.studies if one.fold != TEST_FOLD]
    # A group of this many cases has enough patients, whoever they are.
    least = 1 + sum(count for _, count in Counter(one.patient for one in trained).most_common(rules.min_count - 1))
    cases, sizes = sorted(fingerprint["sizes"], key=lambda size: (size[1], size[0])), []
    for group in np.array_split(np.arange(len(cases)), max(len(cases) // least, 1)):
        shape, spacing, kept = (np.mean([cases[case][part] for case in group], 0) for part in range(3))
        sizes += [[np.rint(shape).astype(int).tolist(), spacing.round(12).tolist(), float(kept)]] * len(group)
    few = rules.is_small(len({one.patient for one in trained if one.positive}))
    return {**fingerprint, "sizes": sizes} | ({"labelled": 0, "quantiles": []} if few else {})


def _learner(benchmark: ImagingBenchmark, blueprint: str | None) -> NnUNet | MonaiUNet:
    return benchmark.planned(blueprint) if isinstance(benchmark, OwnImages) and blueprint else benchmark.learner


def conduct(study: Study, position: int, hub: Hub) -> Scored:
    """Folds run one after another, so that one network's weights are in flight at a time."""
    method, benchmark = study.methods[position], cast(ImagingBenchmark, study.benchmark)
    clients, testers, store = benchmark.design.clients, benchmark.design.testers, Store(hub.folder / "checkpoints")
    common: dict[str, Any] = {"method": position}
    if isinstance(benchmark, OwnImages):
        common[BLUEPRINT] = benchmark.blueprint(
            [hub.facts[one]["fingerprint"] for one in sorted(clients) if one in hub.facts]
        )
    learner = _learner(benchmark, common.get(BLUEPRINT))

    def checkpoints(trial: Trial, silos: RemoteSilos) -> Checkpoint:
        def keep(round: Round, weights: Tensor, setup: Setup) -> Round:
            scored = scored_round(round, VALIDATE, weights, setup, silos)
            kept = {"weights": weights, "patients": setup.patients, "survey": setup.survey}
            store.put(f"{trial.repeats[0]}-{round.number}", kept)
            log.info("%s: fold %d, round %d done.", method.name, trial.repeats[0], round.number)
            return scored

        return keep

    conditions = Conditions(learner, benchmark.budget, study.options.seed)
    engine = RemoteEngine(conditions, hub, _Agreement(common, hub), checkpoints)
    trials = [trial_of(method.strategy, arms.federated(clients), fold) for fold in range(FOLDS)]
    folds = [finished for trial in trials for finished in engine.run([trial])]
    if len(folds) < FOLDS:
        raise FedbenchError(f"The method cannot go on without {', '.join(map(repr, clients))}, even with a quorum.")
    history = History([[record_of(round, clients) for round in fold.rounds] for fold in folds])
    kept = [store.get(f"{fold}-{history.chosen_round}") or {} for fold in range(FOLDS)]
    if isinstance(learner, NnUNet):
        models = (
            (Setup(one["patients"], one["survey"]).model(learner, method.strategy), one["weights"]) for one in kept
        )
        folder = hub.folder.with_name("results") / method.name / MODELS / FEDERATED
        save_model(folder, benchmark, benchmark.design.federated, history.chosen_round, models)
    ensemble = common | {"fold": None, "patients": [one["patients"] for one in kept]}
    tensors = tuple(one[key] for key in ("weights", "survey") for one in kept if one[key] is not None)
    if not (tested := hub.call(dict.fromkeys(testers, (call_of(ensemble, Request(-1, FINISH, tensors, Setup(0))),)))):
        raise FedbenchError(f"Nothing can be scored without silo {', '.join(map(repr, testers))}, even with a quorum.")
    lost = np.full((len(study.options.repeats), len(benchmark.metrics)), np.nan)
    columns = [parts_of(tested[silo][0])[0].numpy() if silo in tested else lost for silo in testers]
    values = {Series(method.name, FEDERATED): np.stack(columns, 1)}
    return Scored(
        Scores(testers, benchmark.metrics, values, benchmark.undefined_when),
        functools.reduce(Cost.maximum, (fold.cost for fold in folds)),
        history.details({target.hospital: score.item() for target, score in folds[-1].scores.items()}),
        history.curves(method.name, benchmark.outcome.criterion) if study.options.curves else None,
    )


@dataclasses.dataclass(frozen=True)
class _Agreement:
    common: Mapping[str, Any]
    hub: Hub

    def described(self, trial: Trial) -> Mapping[str, Any]:
        return {**self.common, "fold": int(trial.repeats[0])}

    def training_size(self, silo: str, trial: Trial) -> int:
        return self.hub.facts[silo]["training"][trial.repeats[0]]

    def scores_in(self, sent: Tensor, silo: str, trial: Trial) -> np.ndarray:
        return np.array([float(sent)])

import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import fedbench
from fedbench.api.score_lesions import score_lesions
from fedbench.api.train import train
from fedbench.api.train_scans import chosen_learner
from fedbench.benchmarks import picai as definitions
from fedbench.benchmarks.picai import DESIGN
from fedbench.datasets.picai import write_volume
from fedbench.engine.methods import resolve
from fedbench.engine.options import Options
from fedbench.engine.scores import Series
from fedbench.imaging.baselines import untrained_cohort
from fedbench.imaging.benchmark import with_learner
from fedbench.imaging.detections import Detections, write_detections
from fedbench.imaging.fold_data import FoldData, validate
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.learners.imaging import Cases
from fedbench.metrics.intervals import Interval
from fedbench.reproductions.picai import _leave_centre_out, judge
from fedbench.running.run import Run
from fedbench.utils.errors import FedbenchError


def ensemble_of(benchmark, arm=DESIGN.federated):
    evaluator = ScanEvaluator(benchmark)
    with evaluator.workspace(None, Options(range(1), benchmark.seed)) as root:
        return evaluator.ensemble(arm, None, benchmark.seed, root)


@pytest.fixture(scope="module")
def tiny(tiny):
    """A narrow network that predicts a scan in one window, as nothing here needs it to learn."""
    learner = tiny.learner_for()
    plan = dataclasses.replace(learner.plan, features=(4, 4, 4), patch=(16, 32, 32))
    return with_learner(tiny, dataclasses.replace(learner, plan=plan))


@pytest.fixture(scope="module")
def saved(quick, tmp_path_factory):
    train(quick, out=(out := tmp_path_factory.mktemp("trained") / "run"))
    return out


@pytest.fixture
def as_phantom(monkeypatch):
    """Makes the commands find a shrunk benchmark under the name picai-phantom."""
    return lambda benchmark: monkeypatch.setattr(definitions, "PICAI_PHANTOM", benchmark)


def score_of(folder, method="fedavg"):
    return Run.read(folder).scores.of(Series(method, "federated"), "score")[0, 0]


@pytest.mark.slow
def test_the_federated_ensemble_learns(quick, saved, tmp_path):
    threshold = Detections(ScanEvaluator(quick).threshold_detections(tmp_path)).score(quick.data.studies["PCNN"])
    untrained = untrained_cohort(ensemble_of(quick).jobs[0], "PCNN")
    assert score_of(saved) > max(0.6, threshold.score + 0.15, untrained.score + 0.15)


def test_no_fold_trains_on_a_patient_that_scores_it(tiny):
    studies = tiny.data.studies
    patient = {study.case: study.patient for study in studies.studies}
    for arm in (DESIGN.federated, *DESIGN.references):
        for job in ensemble_of(tiny, arm).jobs:
            data = FoldData(job.prepared, job.fold)
            trained = {patient[case] for member in arm.members for case in data.training(member).names}
            scored = (*studies.select(fold=job.fold), *studies["PCNN"])
            assert trained and trained.isdisjoint(study.patient for study in scored)


def test_the_design_tests_only_the_external_centre(tiny):
    for centre, studies in tiny.data.studies.items():
        training, tested = (side.shape[1] for side in tiny.split(centre, 0, np.arange(2)))
        assert (training, tested) == ((0, len(studies)) if centre == "PCNN" else (len(studies), 0))


@pytest.mark.slow
def test_saved_models_predict_the_scored_maps_and_those_can_be_submitted(quick, saved, command, as_phantom, tmp_path):
    as_phantom(quick)
    (images := tmp_path / "images").mkdir()
    for study in quick.data.studies["PCNN"]:
        for scan in study.scans:
            shutil.copy(scan, images)
    predicted = command("predict", saved / "models/federated", images, "--out", tmp_path / "maps")
    assert predicted.returncode == 0
    assert "synthetic" in predicted.stdout
    cases = [study.case for study in quick.data.studies["PCNN"]]
    assert score_lesions(tmp_path / "maps", quick.data.studies, cases=cases).cohort.score == pytest.approx(
        score_of(saved)
    )

    imported = command("import-maps", "picai-phantom", tmp_path / "maps", "--name", "mine", "--out", tmp_path / "run")
    assert imported.returncode == 0
    assert score_of(tmp_path / "run", "mine") == pytest.approx(score_of(saved))
    assert command("submit", tmp_path / "run", "--boards", tmp_path / "boards").returncode == 0
    entry = tmp_path / "boards/picai-phantom/mine"
    assert "rescored" in (entry.parent / "README.md").read_text()

    empty = ((study.case, np.zeros(study.read_mask()[0].shape)) for study in quick.data.studies["PCNN"])
    write_detections(entry / "predictions/federated.parquet", empty, synthetic=True)
    assert command("verify", entry).returncode == 1


@pytest.mark.slow
def test_stock_nnunet_reads_the_saved_model(quick, saved, monkeypatch):
    from nnunetv2.inference import predict_from_raw_data as inference
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    # The search by name imports every trainer, and some of those need torchvision.
    monkeypatch.setattr(inference, "recursive_find_trainer_class_by_name", {"nnUNetTrainer": nnUNetTrainer}.get)
    stock = inference.nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    stock.initialize_from_trained_model_folder(str(saved / "models/federated"), (2,))
    image = quick.data.prepared[next(study.case for study in quick.data.studies["PCNN"] if study.positive)].image
    _, theirs = stock.predict_single_npy_array(image, {"spacing": list(quick.data.grid.spacing)}, None, None, True)
    ensemble = ensemble_of(quick)
    model, weights = ensemble.jobs[2].load(ensemble.chosen_round)
    ours = model.predict(weights, Cases.unlabelled(image, quick.data.grid.spacing))[0].sigmoid()
    assert ours.max() > 0.2
    np.testing.assert_allclose(ours, theirs[1], atol=0.05)


@pytest.mark.slow
def test_bad_models_and_maps_are_named(quick, saved, command, as_phantom, tmp_path):
    as_phantom(quick)
    studies, out = quick.data.studies["PCNN"], tmp_path / "out"
    model = shutil.copytree(saved / "models/federated", tmp_path / "model")
    (model / "fold_3/checkpoint_final.pth").write_bytes(b"cut")
    for folder, message in ((model, "fold_3"), (saved, "is not a model")):
        result = command("predict", folder, studies[0].scans[0].parent, "--out", out)
        assert (result.returncode, message in result.stderr) == (2, True)

    for some, message in ((studies[1:], studies[0].case), (studies[:1], "probability map")):
        for study in some:
            mask, grid = study.read_mask()
            write_volume(tmp_path / "maps" / f"{study.case}.mha", np.random.default_rng(0).random(mask.shape), grid)
        result = command("import-maps", "picai-phantom", tmp_path / "maps", "--name", "mine", "--out", out)
        assert (result.returncode, message in result.stderr) == (2, True)
    assert not out.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prostate", "--fold", "1"], "does not apply to tables"),
        (["picai-phantom", "--fold", "5"], "no fold 5"),
        (["picai-phantom", "--arm", "local"], "Unknown arm"),
        (["picai-phantom", "--method", "glore"], "needs 'convex'"),
        (["picai-phantom", "--set", "epsilon=3"], "needs 'privacy'"),
        (["picai-phantom", "--schedule", "cosine"], "Unknown schedule"),
        (["picai-phantom", "--set", "steps=1000000000"], "Use a GPU"),
    ],
)
def test_train_refuses(tiny, as_phantom, command, arguments, message):
    as_phantom(tiny)
    result = command("train", *arguments)
    assert (result.returncode, message in result.stderr) == (2, True)


@pytest.mark.slow
def test_folds_trained_apart_make_a_reproduction(tiny, as_phantom, command, tmp_path):
    as_phantom(tiny)
    first = command("train", "picai-phantom", "--fold", "3", "--fold", "1")
    assert "2 folds to train: about" in first.stderr
    assert "1 3" in first.stdout
    assert len(list(ensemble_of(tiny).folder.glob("*/round-*.safetensors"))) == 2 * 3

    result = command("reproduce", "picai-phantom", "--out", tmp_path / "out")
    assert result.returncode == 0
    assert "18 folds to train" in result.stderr
    assert "No verdict" in result.stdout
    assert "published, not rerun" in result.stdout
    comparison = pd.read_csv(tmp_path / "out/comparison.csv")
    assert len(comparison) == 6 * 3
    assert comparison["published"].isna().all()
    for arm in (DESIGN.federated, *DESIGN.references):
        ensemble = ensemble_of(tiny, arm)
        history = ensemble.history
        assert history.curve[history.chosen_round - 1] == max(np.nanmean(history.validation, axis=(0, 2)))
        kept = {path.name for path in ensemble.folder.glob("*/**/*.safetensors")}
        assert kept == {f"round-{round:03}.safetensors" for round in (history.chosen_round, 3)}


@pytest.mark.slow
def test_leaving_a_centre_out_pairs_the_same_held_out_studies(tiny):
    once = tiny.with_budget(rounds=1)
    assert list(train(once, arm="leave-centre-out")["folds trained"]) == ["0 1 2 3 4"] * 4
    ensembles = {arm: ensemble_of(once, arm) for arm in DESIGN.leave_centre_out}
    table = _leave_centre_out(ScanEvaluator(once), list(ensembles.values()), Options(range(20), 0)).frame.set_index(
        "centre"
    )
    for centre, without in DESIGN.without.items():
        assert centre not in without.hospitals
        cases = [study.case for study in once.data.studies[centre]]
        joined, left = (ensembles[arm].held_out().subset(cases).score for arm in (DESIGN.all_centres, without))
        assert float(table.loc[centre, "LSO gap"].split()[0]) == pytest.approx(joined - left, abs=6e-4)


@pytest.mark.slow
@pytest.mark.parametrize("network", ["planned", "monai"])
def test_other_networks_train_and_come_back_from_their_checkpoints(tiny, network, tmp_path, narrow_networks):
    once = with_learner(tiny.with_budget(rounds=1), chosen_learner(tiny.learner_for(), network, None))
    method, _ = resolve("fedavg-finetune", {}, once.budget)
    job = ScanEvaluator(once).train([DESIGN.federated], method, Options(range(1), 0), tmp_path, [0])[0].jobs[0]
    assert (job.cost.rounds, job.cost.trainings) == (1, 2)
    model, weights = job.load(1)
    external = tiny.data.studies.select("PCNN", fold=0)
    again = validate(job.prepared, external, lambda cases: model.predict(weights, cases))
    assert again.cases == job.held_out().subset(study.case for study in external).cases


def test_only_federations_restart_their_schedule_and_changes_are_never_served_from_the_cache(tiny):
    paper = with_learner(tiny, chosen_learner(tiny.learner_for(), None, "restart"))
    schedules = [
        ensemble_of(paper, arm).jobs[0].conditions.learner.recipe.schedule
        for arm in (DESIGN.federated, *DESIGN.references)
    ]
    assert schedules == ["restart", "continuous", "continuous", "continuous"]
    faster = tiny.with_budget(rate=1.0)
    reseeded = dataclasses.replace(tiny, seed=1)
    assert len({ensemble_of(benchmark).folder for benchmark in (tiny, paper, faster, reseeded)}) == 4


def test_the_verdict_is_the_published_interval():
    published = {"federated": definitions.PUBLISHED["FedAvg on Flower"]}
    assert judge(published, published)[0]
    matches, verdict = judge({"federated": {**published["federated"], "ap": Interval(0.23)}}, published)
    assert not matches
    assert "federated ap" in verdict


@pytest.mark.slow
def test_picai_rescores_maps_without_images(mirror, tmp_path):
    picai = definitions.PICAI
    studies = picai.data.studies["PCNN"][:20]
    write_detections(path := tmp_path / "maps.parquet", ((s.case, s.read_mask()[0]) for s in studies), synthetic=False)
    assert Detections(path).score(studies).score == 1
    with pytest.raises(FedbenchError, match="must cover"):
        Detections(path).score(picai.data.studies["PCNN"])
    assert picai.patients() == {"PCNN": 338}


@pytest.mark.slow
def test_the_definitions_import_no_extra():
    code = "import sys, fedbench.benchmarks.picai\n"
    code += "print({'nnunetv2', 'monai', 'SimpleITK'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_a_run_carries_its_maps_and_is_rescored(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(definitions, "PICAI_PHANTOM", tiny)
    fedbench.run("picai-phantom", "fedavg", out=tmp_path / "run")
    assert fedbench.verify(tmp_path / "run").status == "rescored"
    assert fedbench.verify(fedbench.submit(tmp_path / "run", boards=tmp_path)).status == "rescored"

"""Scans, checkpoints, a saved model and a run with predictions, as earlier releases stored them."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import fedbench
from fedbench import benchmarks
from fedbench.datasets import picai
from fedbench.engine.scores import Series
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.learners.imaging.hardware import Hardware
from fedbench.running.rescoring import up_to_date
from fedbench.running.run import Run
from tests.imaging.conftest import narrow_networks  # noqa: F401
from tests.stored import internals
from tests.stored.support import read_json, times_of_change

# Preprocessed studies are named after their scans' times of change, which Git does not keep.
SCANNED_AT_NS = 1_700_000_000 * 10**9
CASE = "90000_9000000"
# Processors and threads round float32 differently. One round of training moves weights a thousand times as far.
TOLERANCE = 1e-5
# The same weights give probabilities up to 4e-5 apart on two processors. One wrong fold moves them by 0.1.
RISK_TOLERANCE = 1e-3


@pytest.fixture(autouse=True)
def tiny_phantoms(monkeypatch):
    pytest.importorskip("nnunetv2", reason="needs the nnunet extra")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    internals.shrink_picai_phantom(monkeypatch)


@pytest.fixture
def training_cache(v1, monkeypatch):
    monkeypatch.setenv("FEDBENCH_DATA", str(v1 / "imaging" / "cache"))
    return v1 / "imaging" / "cache"


def test_generated_and_preprocessed_studies_are_used_as_they_are(v1, monkeypatch):
    cache, grid = v1 / "scans" / "cache", picai.Preprocessing((8, 16, 16), (6.0, 4.0, 4.0))
    monkeypatch.setenv("FEDBENCH_DATA", str(cache))
    for path in cache.rglob("*.mha"):
        os.utime(path, ns=(SCANNED_AT_NS, SCANNED_AT_NS))
    stored = times_of_change(cache, f"{CASE}*")
    studies = fedbench.load("picai-phantom", cases=30, size=32)
    study = next(study for study in studies.studies if study.case == CASE)
    volume = picai.preprocess(studies.only([study]), grid)[CASE]
    assert times_of_change(cache, f"{CASE}*") == stored

    again = picai.preprocess_study(study.scans, grid, study.read_mask())
    np.testing.assert_allclose(volume.image, again.image, atol=TOLERANCE)
    np.testing.assert_array_equal(volume.mask, again.mask)
    assert volume.original_grid.shape == again.original_grid.shape


def test_a_saved_model_predicts_what_it_predicted(v1):
    model, stored = v1 / "imaging" / "trained" / "models" / "federated", v1 / "imaging" / "predicted"
    cases = fedbench.predict(model, v1 / "scans", v1 / "again", probabilities=True)
    confidences = pd.read_csv(stored / "cases.csv")["confidence"]
    assert cases["confidence"].tolist() == pytest.approx(confidences, abs=RISK_TOLERANCE)
    found, expected = (picai.read_volume(one / "probabilities" / f"{CASE}.mha")[0] for one in (v1 / "again", stored))
    assert np.ptp(expected) > 0.1
    np.testing.assert_allclose(found, expected, atol=RISK_TOLERANCE)


def test_a_run_with_predictions_is_rescored_and_filed(v1):
    run = v1 / "imaging" / "trained"
    assert fedbench.verify(run).status == "rescored"
    shutil.copytree(run, v1 / "new-boards" / "picai-phantom" / "filed-before")
    fedbench.submit(run, boards=v1 / "new-boards")
    whole = pd.read_parquet(run / "scores.parquet").query("repeat == 0 and metric == 'score'")["value"]
    assert fedbench.standings("picai-phantom", boards=v1 / "new-boards")["mean"].tolist() == pytest.approx(
        list(whole) * 2
    )


@pytest.mark.slow
def test_training_that_stopped_between_two_silos_needs_only_the_missing_step(v1, training_cache, steps_taken):
    undisturbed, resumed = v1 / "imaging" / "trained", v1 / "resumed"
    fedbench.train("picai-phantom", v1 / "programs" / "counted.py", out=resumed)
    assert steps_taken() == 1
    for fold in range(5):
        name = f"models/federated/fold_{fold}/checkpoint_final.pth"
        found, expected = (torch.load(one / name)["network_weights"] for one in (resumed, undisturbed))
        torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)
    found, expected = (read_json(one / "manifest.json") for one in (resumed, undisturbed))
    assert found["details"]["chosen_round"] == expected["details"]["chosen_round"]
    assert (found["rounds"], found["bytes"]) == (expected["rounds"], expected["bytes"])


def test_a_built_in_method_goes_on_from_its_first_round(v1, training_cache):
    first_rounds = sorted(times_of_change(training_cache, "round-001.safetensors").values())
    fedbench.train("picai-phantom", "scaffold", folds=[0])
    assert sorted(times_of_change(training_cache, "round-001.safetensors").values()) == first_rounds
    (last,) = training_cache.glob("*/training-v2/*/*/round-002.safetensors")
    expected = load_file(v1 / "imaging" / "scaffold-round-2.safetensors")["weights"]
    torch.testing.assert_close(load_file(last)["weights"], expected, atol=TOLERANCE, rtol=0)


@pytest.fixture
def discs(v2, monkeypatch):
    """The second release's benchmark of a user's own images."""
    monkeypatch.setenv("FEDBENCH_BENCHMARKS", str(v2 / "images"))
    monkeypatch.setenv("FEDBENCH_DATA", str(v2 / "images" / "cache"))
    return v2 / "images"


def test_a_model_of_own_images_predicts_what_it_predicted(discs):
    fedbench.predict(discs / "trained/models/federated", discs / "new", discs / "again", probabilities=True)
    found, expected = (
        np.load(discs / one / "probabilities/visitor.npz")["probabilities"] for one in ("again", "predicted")
    )
    assert np.ptp(expected[1]) > 0.1
    np.testing.assert_allclose(found, expected, atol=RISK_TOLERANCE)
    with Image.open(discs / "again/visitor.png") as ours, Image.open(discs / "predicted/visitor.png") as theirs:
        assert (np.asarray(ours) != np.asarray(theirs)).mean() < 0.01


def test_a_run_under_the_old_dice_opens_as_it_is_and_can_be_scored_by_the_new(discs):
    run, series = Run.read(discs / "trained"), Series("fedavg", "federated")
    today = up_to_date(run, benchmarks.get("discs"))
    assert (run.manifest.benchmark_version, today.manifest.benchmark_version) == (1, 2)
    old, new = (one.scores.of(series, "dice")[0] for one in (run, today))
    # Each site tests two images, and the network marks something in both. An empty one used to be skipped.
    shares = [
        np.mean([study.positive for study in ScanEvaluator(benchmarks.get("discs")).tested(site)])
        for site in run.scores.silos
    ]
    np.testing.assert_allclose(new, old * shares, atol=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("narrow_networks")
def test_training_on_own_images_goes_on_and_its_rounds_are_validated_by_todays_dice(discs, monkeypatch):
    # Under another processor's arithmetic, the arm would be trained again beside this one.
    stored = next(discs.glob("cache/*/*/*/arithmetic.txt")).read_text().strip()
    monkeypatch.setattr(Hardware, "arithmetic", lambda *_: stored)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    brief = {"settings": {"batch_size": 2}, "free_riders": 0}
    kept = set(times_of_change(discs / "cache", "round-00?.safetensors").values())
    fedbench.train("discs", out=discs / "resumed", **brief)
    assert len(set(times_of_change(discs / "cache", "round-00?.safetensors").values()) - kept) == 1
    assert not (discs / "cache/discs/training-v1").exists()

    monkeypatch.setenv("FEDBENCH_DATA", str(discs / "empty"))
    fedbench.train("discs", out=discs / "fresh", **brief)
    old, found, fresh = (read_json(discs / one / "manifest.json")["details"] for one in ("trained", "resumed", "fresh"))
    for key in ("chosen_round", "validation_by_round", "members_own_models"):
        assert found[key] == pytest.approx(fresh[key], abs=0.01)
    assert found["validation_by_round"] != pytest.approx(old["validation_by_round"], abs=0.01)
    for fold in range(5):
        name = f"models/federated/fold_{fold}/checkpoint_final.pth"
        ours, theirs = (torch.load(discs / one / name)["network_weights"] for one in ("resumed", "trained"))
        torch.testing.assert_close(ours, theirs, atol=RISK_TOLERANCE, rtol=0)

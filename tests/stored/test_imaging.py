"""Scans, checkpoints, a saved model and a run with predictions, as the first release stored them."""

import os

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import fedbench
from fedbench.datasets import picai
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
    fedbench.submit(run, boards=v1 / "new-boards")
    whole = pd.read_parquet(run / "scores.parquet").query("repeat == 0 and metric == 'score'")["value"]
    assert fedbench.standings("picai-phantom", boards=v1 / "new-boards")["mean"].tolist() == pytest.approx(list(whole))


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
    first_rounds = times_of_change(training_cache, "round-001.safetensors")
    finished = set(training_cache.rglob("round-002.safetensors"))
    fedbench.train("picai-phantom", "scaffold", folds=[0])
    assert times_of_change(training_cache, "round-001.safetensors") == first_rounds
    (last,) = set(training_cache.rglob("round-002.safetensors")) - finished
    expected = load_file(v1 / "imaging" / "scaffold-round-2.safetensors")["weights"]
    torch.testing.assert_close(load_file(last)["weights"], expected, atol=TOLERANCE, rtol=0)

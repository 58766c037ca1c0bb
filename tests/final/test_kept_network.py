"""`train`, `predict` and `deploy --train` on torch datasets. The data is generated."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss, mean_squared_error
from torch.utils.data import TensorDataset

import fedbench
from fedbench import FedbenchError
from fedbench.api.final import serve
from tests.runtimes.handover import Handover

FEDERATION = """
import os
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedbench

HERE = Path(__file__).parent


def sets(silo):
    x, y = torch.load(HERE / f"{{silo}}.pt")
    return TensorDataset(x[30:], y[30:]), TensorDataset(x[:30], y[:30])


def model(inputs, outputs):
    frozen = nn.Linear(inputs, 8).requires_grad_(False)
    frozen.bias += float(os.environ.get("SHIFT", 0))
    return {network}


silos = {{silo: partial(sets, silo) for silo in ("north", "south", "east")}}
budget = fedbench.Budget(rounds=2, steps=4, rate=0.05, batch_size=16, trials={trials})
fedbench.federation(silos, model=model, budget=budget, synthetic=True, {options})
"""
VECTORS = "nn.Sequential(frozen, nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, outputs))"
TARGETS = {
    "binary": lambda x: (x[:, 0] > 0).float(),
    "classes": lambda x: x.argmax(1),
    "number": lambda x: x[:, 0] - x[:, 1],
    "survival": lambda x: torch.stack([(-x[:, 0]).exp(), torch.ones(len(x))], 1),
    "segmentation": lambda x: (x[:, 0] > 0).long(),
}


def federation(folder, kind, network=VECTORS, options=None, shape=(3,), trials=1):
    """Return the benchmark's file, and the south's test inputs and targets."""
    for number, silo in enumerate(("north", "east", "south")):
        x = torch.randn(90, *shape, generator=torch.Generator().manual_seed(number)) + number / 4
        torch.save((x, y := TARGETS[kind](x)), folder / f"{silo}.pt")
    text = FEDERATION.format(network=network, options=options or f"outcome={kind!r}", trials=trials)
    (folder / "signs.py").write_text(text)
    return folder / "signs.py", x[:30], y[:30].numpy()


@pytest.fixture
def predict(tmp_path):
    return lambda folder, items, **more: fedbench.predict(folder, items, tmp_path / "out.csv", overwrite=True, **more)


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    path, x, y = federation(folder := tmp_path_factory.mktemp("kept"), "binary", trials=2)
    return path, fedbench.train(path, "fedbn", out=folder / "model").set_index("site"), x, y


def test_the_kept_network_is_that_of_a_runs_first_repeat(kept, predict):
    path, scores, x, y = kept
    run = fedbench.run(path, "fedbn", repeats=1, references=False, free_riders=0).scores
    expected = run.pivot(index="silo", columns="metric", values="value")
    np.testing.assert_allclose(scores, expected.loc[scores.index, scores.columns], atol=1e-6)
    found = predict(path.with_name("model"), x, site="south")
    assert log_loss(y, found["prediction"]) == pytest.approx(scores.loc["south", "log_loss"], abs=1e-6)
    assert list(found.columns) == ["row", "prediction", "note", "training_data"]
    assert "180 items" in (path.with_name("model") / "report.html").read_text()


def test_an_item_is_predicted_alone_whatever_form_it_comes_in(kept, predict, tmp_path, command):
    path, _, x, y = kept
    folder, spoiled = path.with_name("model"), x.clone()
    expected = predict(folder, x)["prediction"]
    forms = (
        x.double().numpy(),
        TensorDataset(x),
        TensorDataset(x, torch.tensor(y)),
        [{"image": one} for one in x],
        x[:1],
    )
    for items in forms:
        np.testing.assert_allclose(predict(folder, items)["prediction"], expected[: len(items)], atol=1e-6)
    spoiled[3, 1] = torch.nan
    np.save(tmp_path / "new.npy", spoiled.numpy())
    (tmp_path / "new.py").write_text(f"import numpy\ndataset = list(numpy.load({str(tmp_path / 'new.npy')!r}))\n")
    for name in ("new.npy", "new.py"):
        done = command("predict", folder, tmp_path / name, "--out", tmp_path / f"{name}.csv")
        assert "29 of 30 rows" in done.stdout, done.stderr
        found = pd.read_csv(tmp_path / f"{name}.csv")
        np.testing.assert_allclose(found["prediction"], expected.mask(expected.index == 3), atol=1e-6)
        assert list(found["note"].dropna().index) == [3]


def test_what_is_unlike_training_is_refused(kept, predict, tmp_path, monkeypatch):
    path, _, x, _ = kept
    (tmp_path / "new.npy").write_text("1,2,3\n")
    refusals = {
        r"floats of shape \(2,\)": x[:, :2],
        "whole numbers of shape": x.byte(),
        "is empty": x[:0],
        "numpy.save": tmp_path / "new.npy",
        "Give a .npy file": tmp_path / "new.csv",
    }
    for message, items in refusals.items():
        with pytest.raises(FedbenchError, match=message):
            predict(path.with_name("model"), items)
    monkeypatch.setenv("SHIFT", "1")
    with pytest.raises(FedbenchError, match="other frozen weights"):
        predict(path.with_name("model"), x)
    with pytest.raises(FedbenchError, match="--penalty does not apply"):
        fedbench.train(path, penalty=1)
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize(
    ("kind", "options", "metric"),
    [
        ("classes", None, "log_loss"),
        ("number", None, "mse"),
        ("number", "loss=lambda outputs, y: (outputs[:, 0] - y).square().mean()", "loss"),
        ("survival", None, "c_index"),
    ],
)
def test_each_outcome_is_predicted_as_it_was_scored_and_without_the_training_data(
    kind, options, metric, tmp_path, predict
):
    path, x, y = federation(tmp_path, kind, options=options)
    score = fedbench.train(path, out=tmp_path / "model").set_index("site").loc["south", metric]
    for used in (path, *tmp_path.glob("*.pt")):
        used.unlink()
    found = predict(tmp_path / "model", x)
    if kind == "survival":
        hazards, earlier = found["prediction"].to_numpy(), y[:, 0, None] < y[:, 0]
        assert (hazards[:, None] > hazards)[earlier].mean() == pytest.approx(score) and "hazard_ratio" not in found
    else:
        again = (
            log_loss(y, found.filter(like="p_")) if kind == "classes" else mean_squared_error(y, found["prediction"])
        )
        assert again == pytest.approx(score, rel=1e-5)


def test_masks_go_into_a_folder_and_may_have_another_size(tmp_path, predict):
    path, x, y = federation(tmp_path, "segmentation", "nn.Conv2d(inputs, outputs, 1)", shape=(1, 6, 6))
    dice = fedbench.train(path, out=tmp_path / "model").set_index("site").loc["south", "dice"]
    masks = np.stack([np.load(tmp_path / "out" / name) for name in predict(tmp_path / "model", x)["prediction"]])
    assert (2 * (masks * y).sum((1, 2)) / (masks + y).sum((1, 2))).mean() == pytest.approx(dice)
    predict(tmp_path / "model", x[:1, :, :4])
    np.testing.assert_array_equal(np.load(tmp_path / "out" / "0.npy"), masks[0, :4])


def test_a_deployment_keeps_the_same_network_and_each_site_its_own(kept, predict, tmp_path):
    path, scores, x, _ = kept
    folders = fedbench.deploy(path, "fedbn", train=True, out=tmp_path / "study", insecure=True)
    serve(folders["server"], Handover(tmp_path / "study" / "sites"))
    shared = folders["server"] / "state" / "results" / "fedbn"
    found = pd.read_csv(shared / "validation.csv", index_col="site")
    np.testing.assert_allclose(found["log_loss"], scores["log_loss"][found.index], atol=1e-3)
    own, in_process = (predict(one / "model", x, site="south") for one in (folders["south"], path.parent))
    np.testing.assert_allclose(own["prediction"], in_process["prediction"], atol=1e-3)
    with pytest.raises(FedbenchError, match="Each site keeps its own version"):
        predict(shared, x, site="south")
    with pytest.raises(FedbenchError, match="Unknown site"):
        predict(folders["north"] / "model", x, site="south")

"""Table models that the second release saved, against what it predicted with them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbench
from fedbench import FedbenchError

PREDICTED = sorted(path.stem for path in Path(__file__).with_name("v2").glob("models/*-*.csv"))
MENDED = ("survival-mlp", "binary-fedbn")


def predicted(v2, name, patients=None):
    folder, at_north = v2 / "models" / name.removesuffix("-at-north"), name.endswith("-at-north")
    patients = patients or v2 / ("models/synthetic-men.csv" if "prostate" in name else "own/synthetic-new.csv")
    fedbench.predict(folder, patients, v2 / "now.csv", site="north" if at_north else None, overwrite=True)
    return pd.read_csv(v2 / "now.csv")


def test_each_model_predicts_as_it_did(v2):
    names = [name for name in PREDICTED if name not in (*MENDED, "synthetic-men")]
    assert len(names) == 16
    for name in names:
        then = pd.read_csv(v2 / "models" / f"{name}.csv")
        pd.testing.assert_frame_equal(predicted(v2, name), then, rtol=1e-6, atol=1e-7, obj=name)


def test_a_survival_network_keeps_its_ratios_and_is_centred_on_the_average_patient(v2):
    moved = predicted(v2, "survival-mlp")["prediction"] - pd.read_csv(v2 / "models/survival-mlp.csv")["prediction"]
    assert np.ptp(moved) < 1e-9
    age, sodium, stage = json.loads((v2 / "models/survival-mlp/model.json").read_text())["profiles"]
    levels = json.loads((v2 / "models/survival-mlp/model.json").read_text())["columns"][2]["levels"]
    pd.DataFrame({"age": age["means"][0], "sodium": sodium["means"][0], "stage": levels}).to_csv(v2 / "average.csv")
    found = predicted(v2, "survival-mlp", v2 / "average.csv")
    assert found["prediction"] @ stage["means"] == pytest.approx(0, abs=1e-9)


def test_a_fedbn_model_that_was_saved_without_statistics_says_to_train_again(v2):
    with pytest.raises(FedbenchError, match=r"depends on the other rows.*train it again"):
        predicted(v2, "binary-fedbn")


def test_values_that_it_cannot_take_get_no_prediction(v2):
    (v2 / "odd.csv").write_text("age,sodium,stage\n150,140,late\n-9,140,late\n60,140,last\n60,140,late\n")
    assert list(predicted(v2, "binary-glore", v2 / "odd.csv")["prediction"].notna()) == [False, False, False, True]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("binary-glore", lambda saved: saved["coefficients"].pop("shared")),
        ("binary-glore", lambda saved: saved["profiles"][0].update(means=[])),
        ("binary-glore", lambda saved: saved["columns"].pop()),
        ("binary-glore", lambda saved: saved.update(coefficients=None)),
        ("binary-glore", lambda saved: saved.update(method="none-such")),
        ("binary-shrinkage", lambda saved: saved["sites"].update(nowhere=True)),
        ("binary-mlp", lambda saved: saved["sites"].update(nowhere=True)),
        ("binary-mlp", lambda saved: saved.update(profiles=3)),
    ],
)
def test_an_edited_one_is_called_damaged(v2, name, change):
    saved = json.loads((path := v2 / "models" / name / "model.json").read_text())
    change(saved)
    path.write_text(json.dumps(saved))
    with pytest.raises(FedbenchError, match="damaged"):
        predicted(v2, name)

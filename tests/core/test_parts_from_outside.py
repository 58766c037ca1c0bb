"""A dataset, a learner, a design and a reference that fedbench does not have, each one file of public names."""

from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedbench
from fedbench.engine.benchmark import Benchmark
from tests.outcomes.outside import clinics, quadratic
from tests.outcomes.outside.blocks import Blocks
from tests.outcomes.outside.nearest import Nearest

BRIEF = {"repeats": 2, "settings": {"rounds": 4, "trials": 1}}


@pytest.fixture
def installed(monkeypatch):
    points = {"clinics": EntryPoint("clinics", f"{clinics.__name__}:load", "fedbench.datasets")}
    monkeypatch.setattr("fedbench.utils.plugins.registered", lambda group: points if group == "datasets" else {})


def test_a_dataset_is_run_by_its_name_with_a_learner_from_a_file(installed, command, tmp_path):
    options = ["--repeats", 2, "--set", "rounds=4", "--set", "trials=1", "--out", tmp_path / "run"]
    done = command("run", "clinics", "--method", "scaffold", "--model", quadratic.__file__, *options)
    assert done.returncode == 0, done.stderr
    scores = pd.read_parquet(tmp_path / "run" / "scores.parquet").query("metric == 'auc'")
    aucs = scores.groupby("arm", observed=True)["value"].mean()
    assert aucs[["federated", "free-riding", "local", "centralized"]].min() > aucs["centralized-mixed"] + 0.1
    assert (tmp_path / "run" / "model.py").read_text() == Path(quadratic.__file__).read_text()


def test_a_design_gives_scikit_learns_cross_validation():
    dataset = clinics.load()
    result = fedbench.run(fedbench.federation(dataset, design=Blocks()), "glore", repeats=5, settings={"trials": 1})
    x, y = dataset["south"][["a", "b"]], dataset["south"]["label"]
    # The first candidate's penalty is a tenth of the suite's, which is a quarter for each column.
    model = make_pipeline(StandardScaler(), LogisticRegression(C=20, solver="newton-cholesky", tol=1e-12))
    expected = [
        roc_auc_score(y.iloc[test], model.fit(x.iloc[train], y.iloc[train]).decision_function(x.iloc[test]))
        for train, test in KFold(5).split(x)
    ]
    np.testing.assert_allclose(
        result.scores.query("arm == 'local' and silo == 'south' and metric == 'auc'")["value"], expected
    )
    row = result.standings.set_index("method").loc["glore"]
    assert row["mean_low"] < row["mean"] < row["mean_high"]


def test_a_reference_is_fitted_alone_and_pooled():
    benchmark = fedbench.federation(dataset := clinics.load())
    scores = fedbench.run(benchmark, "fedavg", references=[Nearest()], **BRIEF).scores
    scores = scores[scores["method"].str.contains("Nearest")].query(
        "silo == 'south' and repeat == 1 and metric == 'auc'"
    )
    parts = {silo: benchmark.split(silo, benchmark.seed, np.array([1])) for silo in dataset}
    test, expected = dataset["south"].iloc[parts["south"].test[0]], []
    for silos in (["south"], ["north", "south"]):
        train = pd.concat(dataset[silo].iloc[parts[silo].train[0]] for silo in silos)
        risks = KNeighborsClassifier(15).fit(train[["a", "b"]], train["label"]).predict_proba(test[["a", "b"]])
        expected.append(roc_auc_score(test["label"], risks[:, 1]))
    np.testing.assert_allclose(scores["value"], expected)


def test_every_benchmark_is_the_one_class():
    kinds = {type(fedbench.benchmarks.get(name)) for name in fedbench.benchmarks.summaries()}
    assert kinds == {Benchmark} and not Benchmark.__subclasses__()

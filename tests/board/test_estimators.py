"""scikit-learn estimators as further references of a run."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import TensorDataset

import fedbench


@pytest.mark.slow
def test_estimators_stand_in_a_runs_table_and_stay_off_the_board(tmp_path):
    given = [make_pipeline(StandardScaler(), LogisticRegression()), DummyClassifier()]
    result = fedbench.run("prostate-synthetic", "glore", references=given, out=tmp_path / "run")
    means = result.standings.set_index("method")["mean"]
    assert means["centralized LogisticRegression"] == pytest.approx(means["centralized"], abs=0.01)
    assert means["local DummyClassifier"] == 0.5 and "local LogisticRegression" in repr(result)
    assert fedbench.verify(tmp_path / "run", repeats=1).status == "rerun"
    entry = fedbench.submit(tmp_path / "run", boards=tmp_path, rerun=False)
    assert set(pd.read_parquet(entry / "scores.parquet")["method"]) == {"glore"}


def federation_of(shape):
    x = torch.randn(4, 40, *shape, generator=torch.Generator().manual_seed(0))
    y = x.flatten(2)[..., 0] + torch.randn(4, 40, generator=torch.Generator().manual_seed(1)) > 0
    sets = list(map(TensorDataset, x, y))
    silos = {"north": (sets[0], sets[1]), "south": (sets[2], sets[3])}
    budget = fedbench.Budget(rounds=1, steps=1, rate=0.1, batch_size=8, trials=1)

    def network(inputs, outputs):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(int(np.prod(shape)), outputs))

    return fedbench.federation(silos, model=network, budget=budget, seeds=1), x.double().numpy(), y.numpy()


def test_on_datasets_of_vectors_an_estimator_scores_as_it_does_by_itself():
    benchmark, x, y = federation_of((3,))
    scores = fedbench.run(benchmark, "fedavg", repeats=2, references=[LogisticRegression()]).scores
    found = scores.query("metric == 'auc' and repeat == 0 and silo == 'south'").set_index("method")["value"]
    for arm, trained in {"local": [2], "centralized": [0, 2]}.items():
        fitted = LogisticRegression().fit(np.concatenate(x[trained]), np.concatenate(y[trained]))
        assert found[f"{arm} LogisticRegression"] == pytest.approx(roc_auc_score(y[3], fitted.decision_function(x[3])))


@pytest.mark.parametrize(
    ("shape", "given", "message"),
    [((3,), Ridge(), "not a scikit-learn classifier"), ((1, 2, 2), DummyClassifier(), "vector")],
)
def test_an_estimator_that_does_not_suit_is_refused(shape, given, message):
    with pytest.raises(fedbench.FedbenchError, match=message):
        fedbench.run(federation_of(shape)[0], "fedavg", references=[given])

"""An outcome and a learner that fedbench does not have, each one file that uses only public names."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedbench
from tests.outcomes.outside.counts import Counts
from tests.outcomes.outside.quadratic import Quadratic
from tests.outcomes.support import dataset_of


def sites(outcome, label):
    random = np.random.default_rng(0)
    frames = {site: pd.DataFrame(random.normal(size=(250, 2)), columns=["a", "b"]) for site in ("north", "south")}
    labelled = {site: frame.assign(label=label(frame, random)) for site, frame in frames.items()}
    return dataset_of(labelled, outcome, ["a", "b"])


def test_counts_get_the_methods_the_references_and_a_report(tmp_path):
    dataset = sites(Counts(), lambda x, random: random.poisson(np.exp(0.5 + 0.6 * x["a"] - 0.3 * x["b"])))
    benchmark = fedbench.federation(dataset)
    result = fedbench.run(benchmark, "glore", repeats=2, out=tmp_path / "out")
    parts = {site: benchmark.split(site, benchmark.seed, np.arange(1)) for site in dataset}
    train = pd.concat(dataset[site].iloc[parts[site].train[0]] for site in dataset)
    test = dataset["south"].iloc[parts["south"].test[0]]
    penalty = 2 * Counts.curvature
    model = make_pipeline(
        StandardScaler(), PoissonRegressor(alpha=penalty / len(train), solver="newton-cholesky", tol=1e-12)
    )
    expected = mean_poisson_deviance(
        test["label"], model.fit(train[["a", "b"]], train["label"]).predict(test[["a", "b"]])
    )
    found = result.scores.query("silo == 'south' and repeat == 0").set_index("arm")["value"]
    assert found["federated"] == pytest.approx(expected)
    assert result.standings["method"].iloc[-1] == "base-rate"
    fedavg = fedbench.run(benchmark, "fedavg", repeats=2, references=False, settings={"trials": 1}).standings["mean"][0]
    assert fedavg == pytest.approx(result.standings.set_index("method")["mean"]["glore"], rel=0.02)


@pytest.mark.parametrize("method", ["fedavg", "scaffold"])
def test_a_learner_finds_an_interaction_that_the_linear_references_cannot(method):
    dataset = sites(None, lambda x, random: (3 * x["a"] * x["b"] > random.logistic(size=len(x))).astype(int))
    benchmark = fedbench.federation(dataset, learner=Quadratic)
    scores = fedbench.run(benchmark, method, repeats=2, settings={"rounds": 4, "trials": 1}).scores
    aucs = scores.query("metric == 'auc'").groupby("arm")["value"].mean()
    assert aucs[["federated", "free-riding", "local", "centralized"]].min() > 0.8 > 0.65 > aucs["centralized-mixed"]
    with pytest.raises(fedbench.FedbenchError, match="needs 'convex'"):
        fedbench.run(benchmark, "glore")

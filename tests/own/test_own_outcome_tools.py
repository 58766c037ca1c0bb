"""`info`, `export` and the adapters, for each outcome. All rows here are generated."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss, mean_absolute_error, roc_auc_score
from sklearn.svm import LinearSVC

import fedbench
from fedbench import FedbenchError
from fedbench.adapters import SiloDataset, score_classifier, to_frame

FEATURES = ["age", "marker"]
COLUMNS = {"classes": ["label"], "labels": ["stroke", "bleed"], "number": ["label"], "survival": ["months", "died"]}


@pytest.mark.slow
@pytest.mark.parametrize("kind", COLUMNS)
def test_info_and_export(cohort, make, kind, monkeypatch):
    rows = make(cohort, kind)[:80]
    text = fedbench.info("mine", plot="silos.svg")
    figures = {
        "classes": (cohort.grade[:80] == "mild").sum(),
        "labels": cohort.stroke[:80].sum(),
        "number": f"{cohort.dose[:80].mean():.5g}",
        "survival": cohort.died[:80].sum(),
    }
    assert next(line for line in text.splitlines() if line.startswith("a ")).split()[2] == str(figures[kind])
    assert all(f">{name}<" in Path("silos.svg").read_text("utf-8") for name in COLUMNS[kind])
    fedbench.export("mine", "out", repeats=1)
    assert f"{kind}, in {', '.join(COLUMNS[kind])}" in Path("out/README.md").read_text("utf-8")
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    loaded = datasets.load_dataset(str(Path("out").resolve()), "a", cache_dir="cache")
    found = pd.concat(part.to_pandas() for part in loaded.values()).set_index("row").sort_index()
    assert found.drop(columns="silo").fillna(-1).to_numpy().tolist() == rows.astype(object).fillna(-1).values.tolist()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("classes", lambda rows: torch.tensor(pd.Categorical(rows.grade).codes).long()),
        ("labels", lambda rows: torch.tensor(rows[["stroke", "bleed"]].to_numpy()).float()),
        ("number", lambda rows: torch.tensor(rows[["dose"]].to_numpy()).float()),
        ("survival", lambda rows: torch.tensor(rows[["died", "months"]].to_numpy()).float()),
    ],
)
def test_torch_targets(cohort, make, kind, expected):
    make(cohort, kind)
    training = cohort[to_frame("mine").split == "train"]
    torch.testing.assert_close(SiloDataset("mine", pooled=True).y, expected(training), equal_nan=True)


def local_score(estimator, metric):
    scores = score_classifier("mine", estimator, repeats=1).query("arm == 'local' and silo == 'a'")
    return scores.set_index("metric").value[metric]


def halves(known="age"):
    rows = to_frame("mine").query("silo == 'a'").dropna(subset=known)
    return rows[rows.split == "train"], rows[rows.split == "test"]


def test_scikit_learn_scores_each_outcome_or_says_why_not(cohort, make):
    classifier = LogisticRegression(solver="newton-cholesky")
    make(cohort, "classes")
    train, test = halves()
    risks = classifier.fit(train[FEATURES], train.label).predict_proba(test[FEATURES])
    assert local_score(classifier, "log_loss") == pytest.approx(log_loss(test.label, risks))
    right = LinearSVC().fit(train[FEATURES], train.label).predict(test[FEATURES]) == test.label
    assert local_score(LinearSVC(), "accuracy") == pytest.approx(right.mean())
    assert pd.isna(local_score(LinearSVC(), "log_loss"))

    make(cohort, "labels")
    train, test = halves("bleed")
    logits = classifier.fit(train[FEATURES], train.bleed).decision_function(test[FEATURES])
    assert local_score(classifier, "auc_bleed") == pytest.approx(roc_auc_score(test.bleed, logits))

    make(cohort, "number")
    train, test = halves()
    doses = LinearRegression().fit(train[FEATURES], train.label).predict(test[FEATURES])
    assert local_score(LinearRegression(), "mae") == pytest.approx(mean_absolute_error(test.label, doses))
    with pytest.raises(FedbenchError, match="not a scikit-learn regressor"):
        score_classifier("mine", classifier)

    make(cohort, "survival")
    with pytest.raises(FedbenchError, match="no estimator for a survival outcome"):
        score_classifier("mine", classifier)

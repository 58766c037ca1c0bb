import dataclasses

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import brier_score_loss, roc_auc_score

from fedbench.benchmarks import spc
from fedbench.engine.evaluation import Evaluator
from fedbench.engine.experiment import Draw
from fedbench.engine.options import Options
from fedbench.engine.scores import Series
from fedbench.references.fixed import BASE_RATE
from fedbench.reproductions.spc import PUBLISHED, t_test


def test_the_trivial_baseline_and_the_ceiling(small):
    scores, draw = Evaluator(small).run_references(None, Options(range(2), 0)), Draw(small.experiment(0), np.arange(2))
    for at, silo in enumerate(small.silos):
        labels, (train, test) = small.dataset[silo]["label"].to_numpy(), (part[1] for part in draw.split(silo))
        rate = np.full(len(test), (labels[train].sum() + 0.5) / (len(train) + 1))
        assert scores.of(BASE_RATE, "brier")[1, at] == pytest.approx(brier_score_loss(labels[test], rate))
        ceiling = roc_auc_score(labels[test], small.dataset.true_risk[silo][test].round(12))
        assert scores.of(Series("true-risk", "untrained"), "auc")[1, at] == pytest.approx(ceiling)


@pytest.mark.parametrize(
    ("silo", "baseline", "metric", "printed"),
    [
        ("taiwan", "local", "auroc", 0.1067),
        ("seer", "federated", "auprc", 0.19),
        ("taiwan", "centralized", "auprc", 0.82),
    ],
)
def test_the_t_test_gives_the_papers_p_values(silo, baseline, metric, printed):
    unit = np.resize([1, -1], 30) * (29 / 30) ** 0.5
    samples = [mean + sd * unit for mean, sd in (PUBLISHED[silo, method, metric] for method in ("lf2l", baseline))]
    assert t_test(*samples) == pytest.approx(printed, rel=0.02)


@pytest.mark.slow
def test_exports_give_the_tables_of_the_data_they_were_written_from(small, command, tmp_path, monkeypatch):
    assert command("write-registries", "--size", 0.03, "--out", tmp_path / "exports").returncode == 0
    monkeypatch.setenv("FEDBENCH_SPC", str(tmp_path / "exports"))
    monkeypatch.setattr(
        spc, "SPC", dataclasses.replace(spc.SPC, data=spc.SPC.data.reopened()).with_budget(small.budget)
    )
    monkeypatch.setattr(spc, "SPC_SYNTHETIC", small)
    tables = []
    for name in ("spc", "spc-synthetic"):
        result = command("reproduce", name, "--repeats", 2, "--out", tmp_path / name)
        assert result.returncode == 0
        assert all(words in result.stdout for words in ("synthetic", "Shortened run", "No verdict"))
        tables.append(pd.read_csv(tmp_path / name / "comparison.csv", index_col=[0, 1, 2]))
        assert (tables[-1]["data"] == "synthetic").all()
    assert tables[0].loc[("taiwan", "lf2l", "auroc"), "published"] == 0.7326
    pd.testing.assert_frame_equal(tables[0], tables[1].drop(index="true-risk", level="row"))


def test_without_exports_the_remedy_is_named(command, no_data, tmp_path, monkeypatch):
    monkeypatch.delenv("FEDBENCH_SPC", raising=False)
    monkeypatch.setattr(spc, "SPC", dataclasses.replace(spc.SPC, data=spc.SPC.data.reopened()))
    result = command("reproduce", "spc", "--out", tmp_path / "out")
    assert result.returncode == 2 and "FEDBENCH_SPC" in result.stderr and not (tmp_path / "out").exists()

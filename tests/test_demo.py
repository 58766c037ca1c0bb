"""The demo, with the real cohorts and without them."""

import re
import shlex

import pandas as pd
import pytest

from fedbench.benchmarks.suites import SUITES
from fedbench.leaderboard.stored import StoredTables


@pytest.mark.slow
def test_without_data_it_says_so_and_its_model_predicts(no_data, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = command("demo", "--repeats", 3, "--out", "my demo")
    assert (done.returncode, "uses prostate-synthetic" in done.stderr) == (0, True)
    assert done.stdout.count("on synthetic data") == 2
    assert "synthetic data" in (tmp_path / "my demo/report.html").read_text()
    assert command(*shlex.split(re.search(r"fedbench (predict .*)", done.stdout)[1])).returncode == 0
    risks = pd.read_csv("runs/predictions.csv")["prediction"]
    assert 0 < risks[0] < risks[1] < risks[2] < 1


@pytest.mark.slow
def test_it_compares_on_the_real_cohorts_and_names_each_suites_best_method(mirror, command, tmp_path):
    done = command("demo", "--repeats", 3, "--out", tmp_path / "demo")
    assert (done.returncode, "synthetic" in done.stdout + done.stderr) == (0, False)
    assert {"fedgamm", "fedavg", "local", "centralized"} <= set(re.findall(r"^\d+ +(\S+) +8\d\.", done.stdout, re.M))
    for suite in SUITES.values():
        federated = StoredTables.shipped(suite.name).standings().dropna(subset="rounds")
        assert f"{suite.data}: `{federated['method'].iloc[0]}`" in done.stdout
    assert len(done.stdout.splitlines()) < 120

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedbench

SITES = ["<script>alert(1)</script>", "=1+1", "../x", "a_b%"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def patients():
    """Synthetic, with sites whose names mean something to a browser, a spreadsheet, a shell and LaTeX."""
    random, count = np.random.default_rng(0), 480
    frame = pd.DataFrame(
        {
            "Hospital": np.repeat(SITES, count // 4),
            "Age": random.integers(30, 90, count).astype(float),
            "Lactate": random.gamma(2, size=count).round(2),
            "Ward": random.choice(["ICU", "general", "surgery"], count),
        }
    )
    logits = (frame["Age"] - 60) / 15 + frame["Lactate"] - 2.5 + (frame["Ward"] == "ICU")
    return frame.assign(Outcome=np.where(logits + random.logistic(size=count) > 0, "died", "lived"))


@pytest.fixture
def cohort():
    """Generated patients at three sites, with a column for each kind of outcome. All depend on `age` and `marker`."""
    random, count = np.random.default_rng(0), 240
    age, marker = random.normal(60, 10, count).round(1), random.normal(size=count).round(3)
    risk = (age - 60) / 10 + marker
    death, censoring = random.exponential(30 / np.exp(risk)), random.exponential(60, count)
    return pd.DataFrame(
        {
            "site": np.repeat(["a", "b", "c"], count // 3),
            "age": age,
            "marker": marker,
            "grade": np.array(["mild", "moderate", "severe"])[np.digitize(risk + random.normal(size=count), [-1, 1])],
            "stroke": (risk + random.logistic(size=count) > 0).astype(int),
            "bleed": np.where(random.random(count) < 0.2, np.nan, -2 * marker + random.logistic(size=count) > 0),
            "dose": (40 + 5 * risk + random.normal(0, 2, count)).round(2),
            "months": np.minimum(death, censoring).round(1),
            "died": (death <= censoring).astype(int),
        }
    )


@pytest.fixture
def outcome_options():
    return {
        "binary": {"label": "stroke"},
        "classes": {"label": "grade", "outcome": "classes"},
        "labels": {"label": ["stroke", "bleed"], "outcome": "labels"},
        "number": {"label": "dose", "outcome": "number"},
        "survival": {"time": "months", "event": "died"},
    }


@pytest.fixture
def make(outcome_options):
    """Makes the benchmark `mine` of a table like `cohort`, and returns all its rows."""

    def make(table, kind, separator=",", **options):
        table.to_csv("all.csv", index=False, sep=separator)
        Path("benchmarks/mine.toml").unlink(missing_ok=True)
        usual = {"site": "site", "columns": ["age", "marker"], "synthetic": True} | outcome_options[kind]
        fedbench.new_benchmark("mine", "all.csv", **usual | options)
        return pd.concat(dict(fedbench.load("mine")), ignore_index=True)

    return make

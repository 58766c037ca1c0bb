import numpy as np
import pandas as pd
import pytest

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

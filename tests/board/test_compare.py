import numpy as np
import pytest
from scipy import stats

import fedbench
from fedbench import FedbenchError


def ran(folder, name, method="fedavg", benchmark="prostate-synthetic", repeats=6, seed=None, **settings):
    settings = {"rounds": 2, "trials": 1} | settings
    options = {"repeats": repeats, "seed": seed, "settings": settings, "references": False, "free_riders": 0}
    return fedbench.run(benchmark, method, out=folder / name, **options).scores


def test_an_ablation_is_paired_with_the_first_run(tmp_path, command):
    scores = [ran(tmp_path, "base"), ran(tmp_path, "longer", rounds=5)]
    runs = [tmp_path / "base", tmp_path / "longer"]
    found = fedbench.compare(runs, tmp_path / "out", metric="brier")
    base, longer = (own[own["metric"] == "brier"].groupby("repeat")["value"].mean() for own in scores)
    gaps = longer - base
    reach = stats.t.ppf(0.975, 5) * np.sqrt((1 / 6 + 0.25) * gaps.var())
    expected = [longer.mean(), gaps.mean(), gaps.mean() - reach, gaps.mean() + reach]
    assert list(found.loc[1, ["mean", "difference", "low", "high"]]) == pytest.approx(expected)
    assert list(found["settings"]) == ["rounds=2", "rounds=5"]
    assert {path.suffix for path in (tmp_path / "out").glob("[!.]*")} == {
        ".csv",
        ".md",
        ".tex",
        ".svg",
        ".pdf",
        ".html",
    }
    assert "| longer | rounds=5 |" in command("compare", *runs, "--format", "markdown").stdout


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 5}, "seed, 1234 and 5"),
        ({"repeats": 3}, "number of repeats, 6 and 3"),
        ({"benchmark": "spc-synthetic", "steps": 1}, "benchmark"),
    ],
)
def test_runs_that_cannot_be_paired_are_refused_with_the_difference(tmp_path, change, named):
    ran(tmp_path, "one")
    ran(tmp_path, "two", **change)
    with pytest.raises(FedbenchError, match=f"differ in the {named}"):
        fedbench.compare([tmp_path / "one", tmp_path / "two"])

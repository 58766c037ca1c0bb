import dataclasses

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


def test_free_riding_stands_beside_joining_at_the_same_silos(tmp_path, command):
    options = {"repeats": 3, "references": False}
    one = fedbench.run("prostate-synthetic", "glore", free_riders=1, out=tmp_path / "one", **options)
    two = fedbench.run("prostate-synthetic", "one-shot", free_riders=2, out=tmp_path / "two", **options)
    (silo,) = set(one.scores.query("arm == 'free-riding'").dropna(subset="value")["silo"])
    for result, found in zip((one, two), fedbench.compare([one, two]).to_dict("records"), strict=True):
        means = result.scores.query("metric == 'auc'").groupby(["silo", "arm"], observed=True)["value"].mean()[silo]
        assert (found["joining"], found["free_riding"]) == pytest.approx((means["federated"], means["free-riding"]))
        assert abs(found["joining"] - found["mean"]) > 1e-3
    shown = command("compare", tmp_path / "one", tmp_path / "two").stdout
    assert "joining" in shown.splitlines()[0] and "Only 1 of the 3 silos" in shown
    assert one.standings.loc[0, "joining"] == pytest.approx(fedbench.compare([one, two]).loc[0, "joining"])


def test_results_are_compared_as_their_folders_are(tmp_path, quick_protocol):
    result = fedbench.run("prostate-synthetic", "glore", repeats=3, references=False, out=tmp_path / "saved")
    found = fedbench.compare((tmp_path / "saved", result, result), tmp_path / "out")
    assert (list(found["run"]), list(found["difference"])) == (["saved", "glore", "glore (3)"], [0, 0, 0])
    unnamed = dataclasses.replace(quick_protocol, name="made-in-python")
    results = [fedbench.run(unnamed, name, repeats=3, references=False) for name in ("glore", "one-shot")]
    assert list(fedbench.compare(results)["mean"]) == pytest.approx([one.standings["mean"][0] for one in results])
    for wrong in (result, [result], [result, result.scores]):
        with pytest.raises(FedbenchError, match="compare takes"):
            fedbench.compare(wrong)


@pytest.mark.slow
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

"""Whether a site's small count follows from a report, a saved model or a server's sums. The data is generated."""

import json

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file

import fedbench
from fedbench.deployment.final_fit import plan_of
from fedbench.deployment.study import DeployedStudy
from fedbench.final import description, performance
from fedbench.final.counts import Counts, Sums
from fedbench.final.steps import COUNT, SUM
from fedbench.runtimes import link
from tests.final.deployed import conducted, deployed
from tests.final.reports import without_plots
from tests.final.tables import federation_of, patients
from tests.runtimes.conftest import ticking_clock  # noqa: F401

SITES = ["site0", "site1", "site2", "site3"]


def with_small_counts():
    """The last site has two events, one smoker, two in stage IV, the only patient with HIV, and two single gaps."""
    frame = patients((200, 150, 100, 40))
    rows = frame.index
    frame.loc[450:, "label"] = [1, 1, *[0] * 38]
    frame["smokes"] = ((rows % 5 == 0) & (rows < 450) | (rows == 460)) * 1
    frame["stage"] = np.where((rows % 9 == 0) & (rows < 350) | (rows >= 488), "IV", np.resize(["I", "II", "III"], 490))
    frame["hiv"] = (rows == 470) * 1
    frame.loc[[*range(200, 220), 455], "sodium"] = frame.loc[456, "treated"] = np.nan
    return frame


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    frame, folder = with_small_counts(), tmp_path_factory.mktemp("suppression") / "model"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(performance, "RESAMPLES", 10)
        fedbench.train(federation_of(frame), out=folder)
    table = pd.read_csv(folder / "sites.csv").fillna({"level": ""}).set_index(["column", "level", "site"]).sort_index()
    return frame, table, pd.read_csv(folder / "validation.csv")


@pytest.mark.parametrize(
    ("column", "level", "figure", "hiding"),
    [
        ("smokes", "", "mean", SITES[2:]),
        ("the outcome", "", "mean", SITES[2:]),
        ("stage", "IV", "mean", ["site1", "site3"]),
        ("hiv", "", "mean", SITES),
        ("sodium", "", "missing", ["site1", "site3"]),
        ("treated", "", "missing", SITES),
        ("age", "", "mean", []),
    ],
)
def test_the_smallest_site_with_enough_patients_withholds_too_or_else_all_do(published, column, level, figure, hiding):
    shown = published[1].loc[(column, level), figure]
    assert list(shown.index[shown.isna()]) == hiding


def test_a_withheld_share_does_not_follow_from_the_sites_other_levels(published):
    blank = published[1].loc["stage", "mean"].isna().unstack()
    assert blank["site1"].equals(blank["site3"]) and blank["site3"].sum() == 2


def test_a_share_does_not_give_away_its_withheld_denominator(published):
    frame, table, _ = published
    share, truth = table.loc[("treated", "", "site3"), "mean"], frame["treated"][450:].mean()
    assert abs(share - truth) <= 0.05
    assert all((np.round(np.arange(known) / known, 1) == share).any() for known in (38, 39, 40))


def test_a_site_that_withholds_its_events_for_another_is_still_validated(published):
    estimates = published[2].groupby("site")["estimate"].count()
    assert estimates[SITES].tolist() == [3, 3, 3, 0]


@pytest.mark.slow
@pytest.mark.usefixtures("ticking_clock")
@pytest.mark.parametrize("method", [None, "glore"])
def test_the_server_cannot_subtract_the_other_sites_figures_from_a_pooled_count(tmp_path, monkeypatch, method):
    without_plots(monkeypatch)
    monkeypatch.setattr(performance, "RESAMPLES", 10)
    frame = with_small_counts().drop(columns=["hiv", "treated"])
    frame = frame.assign(sex=np.where(frame.index < 452, 1 + frame.index % 2, 1), crp=np.nan)
    frame.loc[:451, "crp"] = np.random.default_rng(0).lognormal(size=452)
    plan = plan_of(DeployedStudy.read(deployed(federation_of(frame), tmp_path, method, train=True)["site0"]))
    received = list(conducted(tmp_path).received())
    replies = {(one.call["step"], one.silo): one.reply for one in received}
    shown = [description.unpacked(replies[link.DESCRIBE, site][1], plan.described) for site in SITES]
    shown = dict(zip((column.name for column in plan.described), zip(*shown, strict=True), strict=True))
    for name, level in (("smokes", 0), ("stage", 3), ("sex", 0), ("label", 0)):
        assert np.isnan([one.means[level] for one in shown[name]]).sum() == 2, name
    assert np.isnan([one.known for one in shown["sodium"]]).sum() == 2
    for one in received:
        if one.call["step"] == link.EVALUATE:
            events = [performance.Performance.unpacked(part[0].numpy()).events for part in link.parts_of(one.reply)]
            assert np.isnan(events).all() == (one.silo in SITES[2:])
    if method is None:
        assert np.array_equal(Counts(*replies[COUNT, None]).known, Sums(*replies[SUM, None]).rows)


def test_a_saved_network_holds_no_small_count_and_no_exact_one_of_a_site(tmp_path, monkeypatch):
    without_plots(monkeypatch)
    saved = []
    for few in (1, 2):
        frame, folder = patients((70, 50)), tmp_path / str(few)
        rows, rare = frame.index, frame.index >= 120 - few
        frame["stage"] = np.where(rare | (rows < 9 - few), "IV", np.resize(["I", "II"], 120))
        frame["grade"] = pd.Series(np.where(rare, "high", "low")).where(rows >= 70)
        frame["hiv"] = rare * 1
        options = {"model": "mlp", "settings": {"rounds": 1, "trials": 1}, "free_riders": 0}
        fedbench.train(federation_of(frame), "lf2l", out=folder, **options)
        tensors = load_file(folder / "weights.safetensors")
        own, pooled = (tensors[key][2:44].reshape(6, -1) for key in ('part "site1" alone survey', "survey"))
        profiles = json.loads((folder / "model.json").read_text())["profiles"][4:]
        saved.append([*own[3:, 4:].flatten(), own[5, 2], *pooled[4, 4:], pooled[5, 2]])
        saved[-1] += [number for one in profiles for number in (*one["means"], one["variance"])]
    np.testing.assert_allclose(*saved)

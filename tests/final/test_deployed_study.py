"""A deployed study's final model, masks and disclosure rules, with the messages handed over in this process."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

import fedbench
from fedbench import FedbenchError
from fedbench.api import final
from fedbench.deployment import disclosure, serving
from fedbench.runtimes import wire
from tests.outcomes.support import FEATURES, benchmark_of
from tests.runtimes.conftest import ticking_clock  # noqa: F401
from tests.runtimes.handover import Handover, Killed

pytestmark = pytest.mark.usefixtures("ticking_clock")


def deployed(benchmark, folder, method="glore", **options):
    """NVFlare's folders need no framework, and its sites' commands only prepare them."""
    return fedbench.deploy(benchmark, method, folder / "study", runtime="nvflare", **options)


def conducted(folder, fault=lambda silo, number: None):
    transport = Handover(folder / "study" / "sites", fault)
    final.serve_in(folder / "study/job/app/config/study", folder / "state", transport)
    return transport


def numbers_in(transport):
    replies = (reply for answer in transport.replies for reply in wire.decode(answer).get("replies", ()))
    return np.concatenate(
        [part.double().flatten() for one in replies for part in (one if isinstance(one, list) else [one])]
    )


@pytest.mark.parametrize(
    ("kind", "method", "channel"), [("binary", "shrinkage", "plain"), ("survival", "glore", "masked")]
)
def test_restarts_and_lost_replies_leave_the_in_process_model(tmp_path, kind, method, channel):
    benchmark, settings = benchmark_of(kind), {"rounds": 7, "trials": 2}
    folders = deployed(benchmark, tmp_path, method, train=True, channel=channel, settings=settings, free_riders=3)
    with pytest.raises(Killed):
        conducted(tmp_path, lambda silo, number: "server killed" * (number == 13))
    faults = ("node restarted", "reply lost", "node restarted", "doubled", None)
    transport = conducted(tmp_path, lambda silo, number: faults[number % 5])
    fedbench.train(benchmark, method, settings=settings, out=tmp_path / "here")
    results = tmp_path / "state" / "results" / method
    for name in ("coefficients", "validation", "sites", "sample_size"):
        pd.testing.assert_frame_equal(
            *(pd.read_csv(one / f"{name}.csv") for one in (results, tmp_path / "here")), rtol=1e-6
        )
    benchmark.dataset["site1"].to_csv(tmp_path / "new.csv", index=False)
    there, here = (
        fedbench.predict(model, tmp_path / "new.csv", tmp_path / "out.csv", site="site1", overwrite=True)
        for model in (folders["site1"] / "model", tmp_path / "here")
    )
    pd.testing.assert_frame_equal(there, here, rtol=1e-6)
    with pytest.raises(FedbenchError, match="keeps its own model"):
        fedbench.predict(results, tmp_path / "new.csv", tmp_path / "other.csv", site="site1")
    values = np.concatenate([frame[FEATURES].to_numpy().ravel() for frame in benchmark.dataset.values()])
    assert not np.isin(values, numbers_in(transport)).any()
    stored = b"".join(path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())
    assert not any(value.tobytes() in stored or repr(float(value)).encode() in stored for value in values[::20])
    log = (folders["site1"] / "sent.log").read_text()
    assert ("bytes, masked" in log, "each level's share" in log, "greeting" in log) == (channel == "masked", True, True)


def test_masked_scores_equal_plain_ones_and_no_hessian_leaves_in_the_clear(tmp_path):
    scores, sent = {}, {}
    for channel in ("plain", "masked"):
        deployed(
            benchmark_of("binary"),
            tmp_path / channel,
            channel=channel,
            repeats=2,
            free_riders=0,
            settings={"rounds": 4},
        )
        sent[channel] = numbers_in(conducted(tmp_path / channel))
        scores[channel] = serving.read_scored(tmp_path / channel / "state", "glore")[0].scores
    for series, values in scores["plain"].values.items():
        np.testing.assert_allclose(scores["masked"].values[series], values, atol=1e-5)
    fractions = sent["masked"][np.nan_to_num(sent["masked"]) % 1 != 0]
    assert 0 < len(fractions) <= values.size < len(sent["plain"]) / 10


def test_under_masks_a_silo_that_stays_away_stops_the_study(tmp_path):
    deployed(benchmark_of("binary"), tmp_path, channel="masked", train=True, patience=2)
    with pytest.raises(FedbenchError, match="Nothing was averaged without it"):
        conducted(tmp_path, lambda silo, number: "absent" * (silo == "site2" and number > 9))
    assert not (tmp_path / "state" / "results" / "glore").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: call.pop("masking"), "without masks"),
        (lambda call: call["masking"].update(silos=["site0"]), "other silos"),
        (lambda call: call["masking"]["public_keys"].pop("site2"), "other silos"),
    ],
)
def test_a_site_refuses_a_request_that_would_take_its_masks_off(tmp_path, monkeypatch, change, message):
    from fedbench.engine import remote

    def altered(*given, honest=remote.call_of):
        if "masking" in (call := honest(*given)):
            call["masking"] = dict(call["masking"])
            change(call)
        return call

    deployed(benchmark_of("binary"), tmp_path, channel="masked", train=True)
    monkeypatch.setattr(remote, "call_of", altered)
    with pytest.raises(FedbenchError, match=message):
        conducted(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quorum": 2}, "no quorum"),
        ({"participation": 0.5}, "undo the masks"),
        ({"method": "median"}, "only their sum"),
        ({"silos": ["site0", "site1"], "free_riders": 1}, "three if"),
    ],
)
def test_a_deployment_that_masks_could_not_protect_is_refused(tmp_path, options, message):
    with pytest.raises(FedbenchError, match=message):
        deployed(benchmark_of("binary"), tmp_path, channel="masked", **options)


def with_rare_stage(count):
    benchmark, stage = benchmark_of("binary"), fedbench.Column("stage", "categorical", ("I", "II", "III"))
    frames = {
        site: frame.assign(stage=pd.Categorical(np.resize(["I", "II"], len(frame)), stage.levels))
        for site, frame in benchmark.dataset.items()
    }
    frames["site1"].loc[: count - 1, "stage"] = "III"
    columns = {site: (*own, stage) for site, own in benchmark.dataset.columns.items()}
    return fedbench.federation(dataclasses.replace(benchmark.dataset, frames=frames, columns=columns))


def test_a_lone_patient_is_read_from_an_unguarded_site_and_not_from_a_guarded_one(tmp_path, command):
    benchmark = with_rare_stage(1)
    site, rows = deployed(benchmark, tmp_path, train=True, free_riders=0)["site1"], benchmark.dataset["site1"]

    refused = command("site", site)
    assert (refused.returncode, "stage is 'III' for only 1. Merge" in refused.stderr) == (2, True)
    answer = wire.decode(serving.answer(site, wire.encode({"kind": "greeting"})))
    assert (set(answer), answer["error"]) == ({"to", "error"}, disclosure.Refused.public)

    assert command("site", site, "--min-count", 1).returncode == 0
    replies = [wire.decode(one).get("replies", [None])[0] for one in conducted(tmp_path).replies]
    sums, moments = sum(replies[3:6]).reshape(3, -1), replies[7]
    # The survey's products of deviations, for age and for the last level, with the ones in row 0.
    means, scales = sums[1] / sums[0], sums[2] / sums[0]
    age = (moments[1, -1] * scales[-1] + moments[0, 1] * means[-1]) * scales[0] + means[0]
    assert float(age) == pytest.approx(rows["age"][0])

    rows.to_csv(tmp_path / "ours.csv", index=False)
    (tmp_path / "merge.toml").write_text('[values.stage]\n"III" = "II"\n')
    merged = command(
        "site", site, "--min-count", 3, "--data", tmp_path / "ours.csv", "--mapping", tmp_path / "merge.toml"
    )
    assert merged.returncode == 0, merged.stderr
    assert json.loads((site / "disclosure.json").read_text())["min_count"] == 3


def test_a_level_that_a_split_makes_rare_is_refused(tmp_path):
    fedbench.site(deployed(with_rare_stage(3), tmp_path / "whole", train=True)["site1"])
    with pytest.raises(disclosure.Refused, match="In a split that trains on 72"):
        fedbench.site(deployed(with_rare_stage(3), tmp_path / "split")["site1"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.assign(dose=(rows.index == 5) * 1.0), "dose differs from its usual value for only 1"),
        (lambda rows: rows.assign(label=(rows.index < 2) * 1), "label differs"),
        (lambda rows: rows.assign(dose=rows["age"] + (rows.index == 5)), "age, dose set one patient apart"),
        (lambda rows: rows[:14].assign(label=[0, 1] * 7), "5 terms here, and 14 rows allow 4"),
    ],
)
def test_other_ways_of_standing_alone_are_refused(tmp_path, change, message):
    site = deployed(benchmark := benchmark_of("binary"), tmp_path, train=True)["site1"]
    change(benchmark.dataset["site1"]).to_csv(tmp_path / "ours.csv", index=False)
    with pytest.raises(disclosure.Refused, match=message):
        fedbench.site(site, data=tmp_path / "ours.csv")


def test_trees_need_masks_and_scores_of_small_cells_are_withheld(tmp_path):
    with pytest.raises(disclosure.Refused, match="histograms"):
        fedbench.site(deployed(benchmark_of("binary"), tmp_path / "trees", "boosting", model="trees")["site1"])
    folders = deployed(benchmark_of("binary"), tmp_path, repeats=1, free_riders=0, settings={"rounds": 3})
    fedbench.site(folders["site2"], min_count=7)
    conducted(tmp_path)
    scores = serving.read_scored(tmp_path / "state", "glore")[0].scores
    assert np.isnan(scores.of(("glore", "federated"), "auc")[0]).tolist() == [False, False, True]
    assert "withheld" in scores.reasons["auc"]

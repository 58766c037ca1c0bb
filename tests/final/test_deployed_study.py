"""A deployed study's final model and masks, with the messages handed over in this process."""

import numpy as np
import pandas as pd
import pytest

import fedbench
from fedbench import FedbenchError
from fedbench.deployment import coordinator
from fedbench.runtimes import wire
from tests.final.deployed import conducted, deployed
from tests.outcomes.support import FEATURES, benchmark_of
from tests.runtimes.conftest import ticking_clock  # noqa: F401
from tests.runtimes.handover import Killed

pytestmark = pytest.mark.usefixtures("ticking_clock")


def numbers_in(transport):
    replies = (reply for answer in transport.replies for reply in wire.decode(answer).get("replies", ()))
    return np.concatenate(
        [part.double().flatten() for one in replies for part in (one if isinstance(one, list) else [one])]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method", "channel"), [("binary", "shrinkage", "plain"), ("survival", "glore", "masked")]
)
def test_restarts_and_lost_replies_leave_the_in_process_model(tmp_path, kind, method, channel):
    benchmark, settings = benchmark_of(kind), {"rounds": 7, "trials": 2}
    folders = deployed(benchmark, tmp_path, method, train=True, channel=channel, settings=settings)
    with pytest.raises(Killed):
        conducted(tmp_path, lambda silo, number: "server killed" * (number == 13))
    faults = ("node restarted", "reply lost", "node restarted", "doubled", None)
    transport = conducted(tmp_path, lambda silo, number: faults[number % 5])
    fedbench.train(benchmark, method, settings=settings, free_riders=3 * (channel == "plain"), out=tmp_path / "here")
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
    with pytest.raises(FedbenchError, match="keeps its own version"):
        fedbench.predict(results, tmp_path / "new.csv", tmp_path / "other.csv", site="site1")
    values = np.concatenate([frame[FEATURES].to_numpy().ravel() for frame in benchmark.dataset.values()])
    assert not np.isin(values, numbers_in(transport)).any()
    stored = b"".join(path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file())
    assert not any(value.tobytes() in stored or repr(float(value)).encode() in stored for value in values[::20])
    log = (folders["site1"] / "sent.log").read_text()
    assert ("; masked" in log, "; not masked" in log, "that it returns" in log) == (channel == "masked", True, False)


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
        scores[channel] = coordinator.read_scored(tmp_path / channel / "state", "glore")[0].scores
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
        ({"quorum": 2}, "--quorum"),
        ({"participation": 0.5}, "--participation"),
        ({"method": "median"}, "median reads"),
        ({"free_riders": 1}, "--free-riders"),
    ],
)
def test_a_deployment_that_masks_could_not_protect_is_refused(tmp_path, options, message):
    with pytest.raises(FedbenchError, match=message):
        deployed(benchmark_of("binary"), tmp_path, channel="masked", **options)

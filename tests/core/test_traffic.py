"""Curves, sampled silos, compressed replies and the number of free-riders."""

import dataclasses
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedbench
from fedbench import strategies
from fedbench.channels import channel_of
from fedbench.data.tables import Tables
from fedbench.report.curve_plots import with_joining
from fedbench.runtimes.link import bytes_in
from fedbench.strategies import FedAvg, Glore, Scaffold
from tests.outcomes.support import benchmark_of, mean_of
from tests.synthetic import OneRepeat, small_benchmark

KEYS = ["arm", "repeat", "silo", "metric"]
LINEAR = [name for name in strategies.summaries() if strategies.built_in(name).needs <= {"convex", "tabular"}]
VECTORS = st.integers(0, 10**6).map(lambda seed: torch.from_numpy(np.random.default_rng(seed).normal(size=300)))


def run(method, benchmark=None, **options):
    options = {"repeats": 3, "references": False} | options
    return fedbench.run(benchmark or small_benchmark(rounds=5, trials=1), method, **options)


def values(frame):
    return frame.astype(dict.fromkeys(("arm", "silo", "metric"), str)).set_index(KEYS)["value"].sort_index()


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((name, {}) for name in ("fedavg", "scaffold", "fedavg-finetune", "ditto", "shrinkage", "fedadam")),
        ("fedavg-finetune", {"participation": 0.6, "channel": "topk:0.3"}),
    ],
)
def test_a_curves_point_at_round_3_is_a_run_of_3_rounds(method, options):
    whole, short = run(method, curves=True, **options), run(method, settings={"rounds": 3}, **options)
    third = whole.curves[whole.curves["round"] == 3]
    pd.testing.assert_series_equal(values(third), values(short.scores), rtol=1e-9)
    joined = third.query("arm == 'federated'")
    assert (joined["bytes_up"] + joined["bytes_down"]).max() == short.manifest["bytes"]
    pd.testing.assert_series_equal(values(whole.curves[whole.curves["round"] == 5]), values(whole.scores), rtol=1e-9)


def test_curves_steer_no_choice_and_are_saved(tmp_path):
    benchmark = small_benchmark(rounds=4)
    plain, curved = run("ditto", benchmark), run("ditto", benchmark, curves=True, out=tmp_path / "out")
    pd.testing.assert_frame_equal(curved.scores, plain.scores)
    assert curved.manifest["details"]["tuning"] == plain.manifest["details"]["tuning"]
    assert curved.manifest["trainings"] == plain.manifest["trainings"]
    saved = pd.read_parquet(tmp_path / "out" / "curves.parquet")
    assert list(saved) == ["method", "arm", "repeat", "round", "silo", "metric", "value", "bytes_up", "bytes_down"]
    assert (saved.groupby("round")["bytes_up"].max().diff().dropna() > 0).all()
    assert (tmp_path / "out" / "curves.png").exists() and plain.curves is None


def test_full_participation_on_the_plain_channel_is_the_default():
    plain, stated = run("scaffold"), run("scaffold", participation=1, channel="plain")
    pd.testing.assert_frame_equal(stated.scores, plain.scores, check_exact=True)
    assert stated.manifest["budget"] == plain.manifest["budget"]


@pytest.mark.slow
@pytest.mark.parametrize("method", LINEAR)
@pytest.mark.parametrize("options", [{"participation": 0.6}, {"channel": "int8"}, {"channel": "topk:0.5"}], ids=str)
def test_every_method_takes_them_and_still_learns(method, options):
    benchmark = benchmark_of("binary", (200,) * 5, rounds=10, trials=1)
    result = run(method, benchmark, repeats=2, free_riders=0, **options)
    assert mean_of(result, "auc") > 0.7


def test_each_round_asks_its_share_and_the_draws_differ_by_repeat():
    asked = []

    class Watched(FedAvg):
        def federate(self, fed):
            for weights in super().federate(fed):
                asked.append(tuple(fed.sizes))
                yield weights

    benchmark = benchmark_of("binary", (30,) * 20, trials=1)
    result = run(Watched, benchmark, participation=0.1, free_riders=0)
    assert len(asked) == 60 and {len(silos) for silos in asked} == {2}
    assert len({tuple(asked[start : start + 20]) for start in (0, 20, 40)}) == 3
    assert len(Counter(silo for silos in asked for silo in silos)) == 20
    assert result.manifest["rounds"] == 20
    pd.testing.assert_frame_equal(run(Watched, benchmark, participation=0.1, free_riders=0).scores, result.scores)


def test_a_method_that_samples_by_itself_is_counted_in_rounds_and_draws_anew_in_each_repeat():
    asked = []

    class Sampling(FedAvg):
        def federate(self, fed):
            weights = fed.initial_weights
            for round in range(fed.rounds):
                asked.append(tuple(fed.shuffled(round)[:2]))
                yield (weights := fed.mean(fed.ask(self.local, weights, silos=asked[-1])))

    result = run(Sampling, benchmark_of("binary", (30,) * 20, trials=1), repeats=2, free_riders=0)
    assert result.manifest["rounds"] == 20
    assert len(asked) == 40 and asked[:20] != asked[20:]


def test_sampled_scaffold_reaches_the_pooled_fit_where_fedavg_does_not():
    pooled = OneRepeat(Glore()).personal_logits("nl")
    budget = {"rounds": 200, "rate": 0.5, "participation": 0.6}
    off = [np.abs(OneRepeat(one, **budget).personal_logits("nl") - pooled).max() for one in (Scaffold(), FedAvg())]
    assert off[0] < 1e-3 and off[1] > 0.05


@given(VECTORS, VECTORS)
def test_eight_bits_send_the_update_to_half_a_step(weights, update):
    channel, reply = channel_of("int8"), weights + update / 100
    sent = channel.send(reply, [weights], {}, "local")
    assert (channel.receive(sent, [weights]) - reply).abs().max() <= update.abs().max() / 100 / 254 + 1e-12
    assert 300 < bytes_in(sent) < 320


@given(st.lists(VECTORS, min_size=1, max_size=5))
def test_top_k_sends_the_largest_and_loses_nothing(gradients):
    channel, memory = channel_of("topk:0.07"), {}
    sent = [channel.send(gradient, [], memory, "local") for gradient in gradients]
    received = [channel.receive(one, []) for one in sent]
    assert set(received[0].nonzero().ravel().tolist()) == set(np.argsort(-gradients[0].abs().numpy())[:21])
    torch.testing.assert_close(sum(received) + sum(memory.values()), sum(gradients))
    assert 21 * 10 < bytes_in(sent[0]) < 21 * 10 + 10


def test_keeping_every_value_is_the_plain_channel_and_keeping_few_saves_bytes():
    network = benchmark_of("binary", network=True, rounds=2)
    plain, whole, sparse = (
        run("fedavg", network, channel=name, curves=True) for name in ("plain", "topk:1", "topk:0.1")
    )
    pd.testing.assert_series_equal(whole.scores["value"], plain.scores["value"], atol=1e-7)
    second = [
        one.curves.query("arm == 'federated'").groupby("round")["bytes_up"].max().diff()[2] for one in (plain, sparse)
    ]
    weights = second[0] / 8 / len(network.silos)
    # A kept value takes 8 bytes, and its position among so few takes 1. The shapes take a few more.
    assert weights <= 256
    assert 0 < second[1] / len(network.silos) - np.ceil(0.1 * weights) * 9 < 10


def test_free_riders_are_limited_and_their_scores_do_not_depend_on_how_many():
    benchmark = benchmark_of("binary", (30,) * 25, rounds=2, trials=1)
    riding = {
        count: run("fedavg", benchmark, **options).scores.query("arm == 'free-riding' and metric == 'brier'")
        for count, options in ((20, {}), (3, {"free_riders": 3}), (0, {"free_riders": 0}))
    }
    assert {count: own.dropna(subset="value")["silo"].nunique() for count, own in riding.items()} == {
        20: 20,
        3: 3,
        0: 0,
    }
    few = values(riding[3]).dropna()
    pd.testing.assert_series_equal(values(riding[20])[few.index], few)
    assert set(riding[3]["reason"].dropna()) == {"this silo was not among those left out"}


@pytest.mark.parametrize(
    "options",
    [
        *({"participation": share} for share in (0, 1.5, float("nan"))),
        *({"channel": name} for name in ("topk", "topk:0", "topk:2", "zip")),
        {"free_riders": -1},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(fedbench.FedbenchError, match=next(iter(options))):
        run("fedavg", dataclasses.replace(small_benchmark(), data=Tables(None)), **options)


def test_a_free_riding_curve_of_some_silos_stands_beside_joining_at_the_same_ones():
    curves = pd.DataFrame({"arm": ["federated"] * 2 + ["free-riding"], "silo": [*"aba"], "value": [0.1, 0.9, 0.2]})
    means = with_joining(curves).groupby("arm")["value"].mean().to_dict()
    assert means == {"federated": 0.5, "joining, at those silos": 0.1, "free-riding, at 1 silo": 0.2}
    assert set(with_joining(curves.query("silo == 'a'"))["arm"]) == {"federated", "free-riding"}

"""Each method against an answer that does not come from its own code."""

import inspect
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression

from fedbench import FedbenchError, run
from fedbench import strategies as s
from fedbench.engine import arms
from fedbench.runtimes.privacy import noise_for
from tests.synthetic import SILOS, OneRepeat, finished, small_benchmark


def exact(x, y):
    fit = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y)
    return np.r_[fit.intercept_, fit.coef_[0]]


def with_ones(x):
    return np.c_[np.ones(len(x)), x]


class Plain:
    """The same problem in NumPy, on columns whitened by the pooled second moments."""

    def __init__(self, federation):
        pooled = with_ones(federation.xy()[0])
        self.total, self.penalty = len(pooled), np.diag([0.0] + [1.0] * 8)
        self.to_raw = np.linalg.inv(np.linalg.cholesky((pooled.T @ pooled + self.penalty) / self.total)).T
        self.z = {silo: with_ones(federation.xy(silo)[0]) @ self.to_raw for silo in SILOS}
        self.y = {silo: federation.xy(silo)[1] for silo in SILOS}

    def gradient(self, silo, w):
        z, ridge = self.z[silo], self.to_raw.T @ self.penalty @ self.to_raw / self.total
        return z.T @ (special.expit(z @ w) - self.y[silo]) / len(z) + ridge @ w

    def train(self, silo, w, steps=5, extra=lambda w: 0):
        for _ in range(steps):
            w = w - 2.0 * (self.gradient(silo, w) + extra(w))
        return w

    def mean(self, each):
        return sum(len(self.y[silo]) / self.total * each(silo) for silo in SILOS)


def assert_close(found, expected, atol=1e-7):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


def test_fedavg_is_short():
    assert len(inspect.getsource(inspect.getmodule(s.FedAvg)).splitlines()) <= 25


def test_one_shot_averages_sklearn_fits_by_size():
    found = OneRepeat(s.OneShot())
    assert_close(found.weights, Plain(found).mean(lambda silo: exact(*found.xy(silo))))


def test_glore_is_the_pooled_fit():
    found = OneRepeat(s.Glore())
    assert_close(found.weights, exact(*found.xy()))


def test_glore_scores_as_centralized():
    scores = run(small_benchmark(), "glore", repeats=10).scores.set_index(["arm", "repeat", "silo", "metric"])["value"]
    assert_close(scores["federated"], scores["centralized"], 1e-6)


@pytest.mark.parametrize("mu", [0, 0.3])
def test_fedavg_and_fedprox_follow_their_pseudocode(mu):
    found = OneRepeat(s.FedProx(mu=mu) if mu else s.FedAvg(), rounds=3)
    plain, w = Plain(found), np.zeros(9)
    for checkpoint in found.checkpoints:
        w = plain.mean(lambda silo, w=w: plain.train(silo, w, extra=lambda v: mu * (v - w)))
        assert_close(checkpoint, w)


def test_fedprox_without_pull_is_fedavg_after_tuning_too():
    benchmark = small_benchmark(rounds=4)
    values = [run(benchmark, m, repeats=6, references=False).scores["value"] for m in (s.FedProx(mu=0), "fedavg")]
    assert_close(*values, 1e-9)


def test_scaffold_follows_option_two_of_its_paper():
    found = OneRepeat(s.Scaffold(), rounds=3)
    plain, w, c, own = Plain(found), np.zeros(9), np.zeros(9), dict.fromkeys(SILOS, 0)
    for checkpoint in found.checkpoints:
        ends = {silo: plain.train(silo, w, extra=lambda _, shift=c - own[silo]: shift) for silo in SILOS}
        own = {silo: own[silo] - c + (w - ends[silo]) / (5 * 2.0) for silo in SILOS}
        w, c = plain.mean(ends.get), plain.mean(own.get)
        assert_close(checkpoint, w)


def test_scaffold_reaches_the_pooled_fit_where_fedavg_drifts():
    def distance(strategy):
        found = OneRepeat(strategy, rounds=400, steps=10)
        x, y = found.xy()
        return np.abs(with_ones(x) @ (found.model.coefficients(found.weights).numpy() - exact(x, y))).max()

    assert distance(s.Scaffold(pace=0.5)) < 1e-5 < 1e-3 < distance(s.FedAvg(pace=0.5))


@pytest.mark.parametrize(
    ("strategy", "beta1", "rate", "second"),
    [
        (s.FedAdam(), 0.9, 0.1, lambda v, d: 0.99 * v + 0.01 * d**2),
        (s.FedYogi(), 0.9, 0.1, lambda v, d: v - 0.01 * d**2 * np.sign(v - d**2)),
        (s.FedAdagrad(), 0.0, 0.4, lambda v, d: v + d**2),
    ],
    ids=["adam", "yogi", "adagrad"],
)
def test_adaptive_servers_follow_reddi(strategy, beta1, rate, second):
    found = OneRepeat(strategy, rounds=12)
    plain, w, m, v = Plain(found), np.zeros(9), 0, 1e-6
    for checkpoint in found.checkpoints:
        delta = plain.mean(lambda silo, w=w: plain.train(silo, w) - w)
        m, v = beta1 * m + (1 - beta1) * delta, second(v, delta)
        w = w + rate * m / (np.sqrt(v) + 1e-3)
        assert_close(checkpoint, w, 1e-6)


def test_cyclic_hands_one_model_on():
    found = OneRepeat(s.Cyclic(shuffle=False), rounds=2)
    plain, w = Plain(found), np.zeros(9)
    for silo in sorted(SILOS) * 2:
        w = plain.train(silo, w)
    assert_close(found.weights, w)
    assert found.server.rounds_used == 2
    assert len({tuple(found.server.shuffled(round)) for round in range(40)}) == 6


def test_fednova_removes_the_bias_of_unequal_steps():
    def distance(strategy):
        # With a tiny rate, the first round's direction shows which objective is being minimized.
        found = OneRepeat(strategy, rounds=1, epochs=1, batch_size=2, rate=1e-7)
        plain = Plain(found)
        true, taken = -plain.mean(lambda silo: plain.gradient(silo, np.zeros(9))), found.weights.numpy()
        return np.linalg.norm(true / np.linalg.norm(true) - taken / np.linalg.norm(taken))

    assert distance(s.FedNova()) < 1e-3 < 1e-2 < distance(s.FedAvg())
    assert_close(OneRepeat(s.FedNova()).weights, OneRepeat(s.FedAvg()).weights, 1e-12)


def test_median_is_numpys():
    for silos in (SILOS, SILOS[:2]):
        found = OneRepeat(s.Median(), silos, rounds=1)
        replies = found.server.ask(found.sites[silos[0]].strategy.local, found.server.initial_weights)
        assert_close(found.weights, np.median(list(replies.values()), axis=0))


def test_fine_tuning_takes_more_local_steps():
    found = OneRepeat(s.FedAvgFineTune(extra_rounds=2), rounds=2)
    plain = Plain(found)
    assert_close(found.personal_logits("nl"), plain.z["nl"] @ plain.train("nl", found.weights.numpy(), steps=10))


def test_ditto_minimizes_its_personal_objective():
    found = OneRepeat(s.Ditto(strength=0.2))
    plain, shared = Plain(found), found.weights.numpy()
    personal = optimize.root(lambda v: plain.gradient("nl", v) + 0.2 * (v - shared), shared, tol=1e-12).x
    assert_close(found.personal_logits("nl"), plain.z["nl"] @ personal, 1e-6)


def test_fedper_shares_slopes_and_fits_each_silos_intercept():
    found = OneRepeat(s.FedPer(), rounds=600, steps=1)
    for silo in SILOS:
        personal = found.personal_logits(silo)
        assert np.ptp(personal - found.model.predict(found.weights, found.rows[silo]).numpy()) < 1e-9
        assert special.expit(personal).mean() == pytest.approx(found.xy(silo)[1].mean(), abs=1e-4)


def test_ensemble_averages_sklearn_probabilities():
    found = OneRepeat(s.Ensemble())
    x = with_ones(found.xy("gb")[0])
    expected = Plain(found).mean(lambda silo: special.expit(x @ exact(*found.xy(silo))))
    assert_close(special.expit(found.personal_logits("gb")), expected)


def test_shrinkage_runs_from_the_local_fit_to_the_pooled_one():
    def logits(strength):
        return OneRepeat(s.Shrinkage(strength, strength)).personal_logits("us2")

    found = OneRepeat(s.Glore())
    x, y = found.xy("us2")
    unpenalized = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(x, y)
    assert_close(logits(1e-8), unpenalized.decision_function(x), 1e-5)
    assert_close(logits(1e10), with_ones(x) @ exact(*found.xy()), 1e-5)


def test_shrinkage_balances_the_silos_gradient_against_the_prior():
    found = OneRepeat(s.Shrinkage(150, 150))
    pooled_x, pooled = with_ones(found.xy()[0]), exact(*found.xy())
    risk = special.expit(pooled_x @ pooled)
    hessian = (pooled_x.T * (risk * (1 - risk)) @ pooled_x + np.diag([0] + [1] * 8)) / len(risk)
    x, y, logits = with_ones(found.xy("nl")[0]), found.xy("nl")[1], found.personal_logits("nl")
    step = np.linalg.solve(150 * hessian, x.T @ (y - special.expit(logits)))
    assert_close(logits, x @ (pooled + step), 1e-5)


def test_an_ensemble_gives_equal_patients_equal_outputs():
    found = OneRepeat(s.Ensemble())
    for position in range(20):
        copies = found.rows["nl"].take(torch.full((67,), position))
        assert len(s.Ensemble().predict(found.model, found.weights, copies).unique()) == 1


def test_bytes_count_the_set_up_each_round_and_the_final_model():
    experiment, arm = small_benchmark(rounds=7).experiment(0), arms.federated(SILOS)
    assert finished(s.FedAvg(), arm, experiment, [0]).cost.bytes == 3 * 8 * (2 * 81 + 7 * 2 * 9 + 9)
    assert finished(s.OneShot(), arm, experiment, [0]).cost.bytes == 3 * 8 * (9 + 9)


def test_private_noise_meets_epsilon_by_the_exact_gaussian_formula():
    """Balle and Wang 2018: full-batch steps compose to one Gaussian mechanism, whose delta has a closed form."""

    def delta(multiplier):
        # A changed row moves the sum of clipped gradients by twice the clip.
        mu = 2 * np.sqrt(100) / multiplier
        return special.ndtr(mu / 2 - 3 / mu) - np.exp(3) * special.ndtr(-mu / 2 - 3 / mu)

    multiplier = noise_for(s.FedAvg(epsilon=3), 1.0, 100).multiplier
    assert delta(multiplier) <= 1e-5 < delta(0.85 * multiplier)


def test_privacy_sends_no_survey_and_costs_accuracy():
    results = [
        run(small_benchmark(), "fedavg", settings={"epsilon": e}, repeats=8, references=False) for e in (0.2, 20)
    ]
    strict, loose = (result.standings["mean"][0] for result in results)
    assert strict < loose - 0.02
    manifest = results[0].manifest
    assert (manifest["epsilon"], manifest["bytes"], manifest["tuning_bytes"]) == (0.2, 3 * 8 * (20 * 2 * 9 + 9), 0)


@pytest.mark.parametrize(
    ("leak", "message"),
    [
        (lambda silo, weights: silo.rows.y.mean() + weights, "only through silo.train"),
        (lambda silo, weights: silo.solve(), "only through silo.train"),
        (lambda silo, weights: silo.train(silo.train(weights)), "may train 2 times"),
    ],
)
def test_a_private_method_cannot_go_round_the_accountant(leak, message):
    @dataclass(frozen=True)
    class Leaky(s.FedAvg):
        def local(self, silo, weights) -> torch.Tensor:
            return leak(silo, weights)

    with pytest.raises(FedbenchError, match=message):
        OneRepeat(Leaky(epsilon=1), rounds=2)

"""Methods with corrections or personal models, against identities and against optima that scipy finds."""

from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import EntryPoint

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import fedbench
from fedbench import strategies as s
from fedbench.leaderboard import checks
from tests.outcomes.support import benchmark_of, dataset_of, generated, mean_of
from tests.synthetic import SILOS, OneRepeat


def optimum(objective, size):
    def with_gradient(at):
        gradient, value = torch.func.grad_and_value(objective)(torch.from_numpy(at))
        return value.item(), gradient.numpy()

    return minimize(with_gradient, np.zeros(size), jac=True, method="BFGS", options={"gtol": 1e-10}).x


def losses_of(found):
    """Each silo's share of the patients, and its loss as a function of the weights."""
    total = sum(map(len, found.rows.values()))
    return [(len(rows) / total, lambda at, rows=rows: found.model.loss(at, rows)) for rows in found.rows.values()]


@pytest.mark.parametrize(
    "strategy",
    [s.FedAvgM(momentum=0), s.QFfl(q=0), s.Ifca(clusters=1, spread=0), s.Apfl(alpha=0, adaptive=False)],
    ids=str,
)
def test_it_reduces_to_fedavg(strategy):
    expected = OneRepeat(s.FedAvg(), rounds=4).personal_logits("nl")
    np.testing.assert_allclose(OneRepeat(strategy, rounds=4).personal_logits("nl"), expected, atol=1e-9)


def test_fedavgm_with_one_step_is_torchs_momentum_on_the_pooled_loss():
    found = OneRepeat(s.FedAvgM(momentum=0.7), rounds=6, steps=1)
    optimizer = torch.optim.SGD([weights := torch.zeros(9, dtype=float, requires_grad=True)], 2.0, momentum=0.7)
    for _ in range(6):
        optimizer.zero_grad()
        sum(share * loss(weights) for share, loss in losses_of(found)).backward()
        optimizer.step()
    torch.testing.assert_close(found.weights, weights.detach())


@pytest.mark.parametrize("participation", [1, 0.6])
def test_feddyn_reaches_the_pooled_fit(participation):
    found = OneRepeat(s.FedDyn(), rounds=250, steps=10, participation=participation)
    np.testing.assert_allclose(found.personal_logits("nl"), OneRepeat(s.Glore()).personal_logits("nl"), atol=1e-3)


def test_qffl_with_one_step_minimizes_the_powers_of_the_losses():
    found = OneRepeat(s.QFfl(q=3), rounds=500, steps=1, rate=4.0)
    expected = optimum(lambda at: sum(share * loss(at) ** 4 for share, loss in losses_of(found)), 9)
    np.testing.assert_allclose(found.weights, expected, atol=1e-3)


@pytest.mark.parametrize("kind", [s.MrMtl, s.PFedMe])
def test_mr_mtl_and_pfedme_reach_the_optimum_of_their_joint_objective(kind):
    found = OneRepeat(kind(strength=0.2), rounds=300)

    def objective(at):
        centre, *own = at.reshape(4, 9)
        pairs = zip(losses_of(found), own, strict=True)
        return sum(share * (loss(one) + 0.1 * (one - centre).square().sum()) for (share, loss), one in pairs)

    centre, *own = torch.from_numpy(optimum(objective, 36)).reshape(4, 9)
    torch.testing.assert_close(found.weights, centre, rtol=0, atol=1e-3)
    for silo, weights in zip(SILOS, own, strict=True):
        np.testing.assert_allclose(
            found.personal_logits(silo), found.model.predict(weights, found.rows[silo]), atol=1e-2
        )


def test_apfl_with_one_step_is_the_papers_update():
    found = OneRepeat(s.Apfl(alpha=0.4), rounds=5, steps=1)
    loss = losses_of(found)[1][1]
    own, alpha = torch.zeros(9, dtype=float), torch.tensor(0.4, dtype=float)
    for shared in (torch.zeros(9, dtype=float), *found.checkpoints[:-1]):
        slopes = torch.func.grad(lambda v, a, w: loss(a * v + (1 - a) * w), (0, 1))(own, alpha, shared)
        own, alpha = own - 2 * slopes[0], (alpha - 2 * slopes[1]).clamp(0.01, 1)
    expected = found.model.predict(alpha * own + (1 - alpha) * found.weights, found.rows["nl"])
    assert abs(alpha - 0.4) > 1e-3
    np.testing.assert_allclose(found.personal_logits("nl"), expected, atol=1e-9)


def test_fedrep_with_one_step_fits_shared_slopes_and_own_intercepts():
    found = OneRepeat(s.FedRep(), rounds=600, steps=1, rate=4.0)
    rows = found.rows["nl"]

    def objective(at):
        return sum(
            share * loss(torch.cat([at[silo, None], at[3:]])) for silo, (share, loss) in enumerate(losses_of(found))
        )

    best = torch.from_numpy(optimum(objective, 11))
    np.testing.assert_allclose(
        found.personal_logits("nl"), found.model.predict(torch.cat([best[1, None], best[3:]]), rows), atol=1e-2
    )


def test_ifca_finds_two_planted_clusters():
    dataset = generated("binary", (300,) * 4)[0]
    flipped = {site: dataset[site].assign(label=1 - dataset[site]["label"]) for site in ("site2", "site3")}
    benchmark = fedbench.federation(dataset_of({**dataset, **flipped}, None))
    means = [
        mean_of(fedbench.run(benchmark, method, repeats=3, references=False, free_riders=0), "auc")
        for method in ("fedavg", "ifca")
    ]
    assert means[0] < 0.62 and means[1] > 0.72


class InProcess(ThreadPoolExecutor):
    def shutdown(self, **_):
        super().shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scaffold", "fedbn", "boosting", "ffa-lora", "fedsa-lora"])
def test_check_finds_a_model_for_it(name, monkeypatch):
    # Starting processes would be most of the time, and other tests of `check` do that.
    monkeypatch.setattr(checks, "ProcessPoolExecutor", lambda **_: InProcess(1))
    assert "repeats can be batched" in fedbench.check(name)


def test_a_users_file_or_plugin_wins_over_a_built_in_name(tmp_path, monkeypatch, caplog):
    code = "from fedbench.strategies import FedAvg\nclass Moon(FedAvg):\n    pass\n"
    (tmp_path / "their_moon.py").write_text(code)
    benchmark, options = benchmark_of("binary", rounds=2, trials=1), {"repeats": 2, "references": False}
    expected = fedbench.run(benchmark, "fedavg", **options).scores["value"]
    from_file = fedbench.run(benchmark, tmp_path / "their_moon.py", **options)
    assert from_file.scores["value"].equals(expected) and not from_file.manifest["built_in"]
    monkeypatch.syspath_prepend(tmp_path)
    points = {"moon": EntryPoint("moon", "their_moon:Moon", "fedbench.strategies")}
    monkeypatch.setattr("fedbench.utils.plugins.registered", lambda group: points if group == "strategies" else {})
    assert fedbench.run(benchmark, "moon", **options).scores["value"].equals(expected)
    assert "moon is their_moon:Moon, and not the one that comes with fedbench" in caplog.text
    assert s.Moon.needs == {"network"}

"""`fedgamm`, `shared-slopes`, and LF2L beyond binary outcomes."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from sklearn.linear_model import Ridge

import fedbench
from fedbench.engine import arms
from fedbench.engine.local import predictions
from fedbench.learners.mlp_network import forward
from fedbench.outcomes import Number
from fedbench.references.fixed import BaseRate
from fedbench.runtimes.link import parts_of
from fedbench.runtimes.site import Site
from fedbench.strategies import FedAvg, FedGamm, SharedSlopes
from fedbench.strategies import fedgamm_terms as terms
from fedbench.strategies.fedgamm import Fit
from tests.outcomes.support import OUTCOMES, benchmark_of, dataset_of, generated, mean_of
from tests.synthetic import OneRepeat


def numbers(signal, sites=30, size=60, seed=0):
    """`signal(x, site's draws)` plus noise of SD 1."""
    random, frames = np.random.default_rng(seed), {}
    for site in range(sites):
        x = pd.DataFrame({"a": random.normal(size=size), "b": random.integers(2, size=size).astype(float)})
        frames[f"s{site}"] = x.assign(label=signal(x, random.normal(size=2)) + random.normal(size=size))
    return fedbench.federation(dataset_of(frames, Number(), ["a", "b"]))


def test_shared_slopes_is_the_pooled_fit_with_an_intercept_for_each_site():
    benchmark = benchmark_of("binary", (400, 300, 200))
    linear = dataclasses.replace(benchmark.experiment(1234).learner, penalty=0.0)
    benchmark = dataclasses.replace(
        benchmark, model=dataclasses.replace(benchmark.model, learner=lambda problem: linear)
    )
    fit = OneRepeat(SharedSlopes(pull=1e-4), benchmark.silos, benchmark)
    x, y = fit.xy()
    sites = np.repeat(np.eye(3), [len(rows) for rows in fit.rows.values()], 0)
    expected = sm.Logit(y, design := np.c_[sites, x]).fit(disp=0).params @ design.T
    np.testing.assert_allclose(np.concatenate(list(map(fit.personal_logits, fit.rows))), expected, atol=1e-5)


def test_fedgamm_finds_statsmodels_variances():
    benchmark = numbers(lambda x, own: 0.8 * x.a + 0.7 * own[0])
    fit = OneRepeat(FedGamm(), benchmark.silos, benchmark)
    (x, y), found = fit.xy(), Fit.unpacked(fit.weights, fit.model)
    groups = np.repeat(np.arange(30), [len(rows) for rows in fit.rows.values()])
    expected = sm.MixedLM(y, sm.add_constant(x), groups).fit()
    assert found.noise * y.var() == pytest.approx(expected.scale, rel=0.03)
    assert found.variances[0] * y.var() == pytest.approx(expected.cov_re.item(), rel=0.1)
    assert found.variances[1:].max() < found.variances[0] / 10
    personal = np.concatenate(list(map(fit.personal_logits, fit.rows)))
    assert np.abs(personal - expected.fittedvalues).mean() < 0.06


def test_fedgamm_solves_the_mixed_model_equations_for_its_variances():
    benchmark = numbers(lambda x, own: (1 + 0.5 * own[1]) * x.a + own[0], sites=4)
    fit = OneRepeat(FedGamm(), benchmark.silos, benchmark)
    found, (_, y) = Fit.unpacked(fit.weights, fit.model), fit.xy()
    for silo, rows in fit.rows.items():
        design = sm.add_constant(
            terms.Terms(found.description)._of(fit.model.inputs(rows)).T.numpy(), has_constant="add"
        )
        prior = design @ found.shared.numpy()
        covariance = design * found.variances.numpy() @ design.T
        residuals = (rows.y.numpy() - y.mean()) / y.std() - prior
        own = prior + covariance @ np.linalg.solve(covariance + found.noise.item() * np.eye(len(rows)), residuals)
        np.testing.assert_allclose(fit.personal_logits(silo), y.mean() + y.std() * own, atol=1e-6)


def test_fedgamm_bends_where_a_linear_model_cannot():
    benchmark = numbers(lambda x, own: 2 * np.abs(x.a) + x.b, sites=4, size=200)
    errors = {
        method: mean_of(fedbench.run(benchmark, method, repeats=2, references=False, free_riders=0), "rmse")
        for method in ("fedgamm", "glore")
    }
    assert errors["fedgamm"] < 1.15 < 1.45 < errors["glore"]


@pytest.mark.parametrize("kind", OUTCOMES)
def test_fedgamm_heeds_neither_units_nor_a_column_that_a_site_lacks(kind):
    dataset, outputs = generated(kind)[0], []
    for factor, offset in ((1, 0), (1e-4, 50)):
        frames = {site: frame.assign(dose=frame["dose"] * factor + offset) for site, frame in dataset.items()}
        frames["site1"] = frames["site1"].drop(columns="dose")
        moved = dataclasses.replace(
            dataset, frames=frames, columns={**dataset.columns, "site1": dataset.columns["site1"][:3]}
        )
        benchmark = fedbench.federation(moved, model="linear")
        arm = arms.federated(benchmark.silos)
        outputs.append(np.concatenate(predictions(FedGamm(), [arm], benchmark.experiment(0), np.arange(2)), 1))
    assert outputs[0].std() > 0.1
    np.testing.assert_allclose(*outputs, rtol=1e-6, atol=1e-6)


def pooled_knots(sites):
    """The knots that the server derives from these sites' (columns, patients) values, and every number it was sent."""
    patients, sent = sum(site.shape[1] for site in sites), []

    def mean(step, *arguments):
        sent.extend(step(site, *arguments) for site in sites)
        return sum(reply * site.shape[1] for reply, site in zip(sent[-len(sites) :], sites, strict=True)) / patients

    pooled = mean(terms.describe)
    knots = terms.knots_of(pooled, mean(terms.describe_angles, pooled))
    return terms.well_apart(knots, patients * mean(terms.shares_below, knots)), torch.cat(sent).flatten()


def test_fedgamms_knots_are_near_the_pooled_quantiles_however_patients_are_dealt():
    random = np.random.default_rng(0)
    values = torch.tensor(np.stack([random.normal(60, 9, 4000), random.lognormal(2, 0.7, 4000)]))
    values[1, :2] = torch.tensor([500.0, 200.0])
    knots = pooled_knots([values])[0]
    np.testing.assert_allclose(knots[:, 0], np.quantile(values[0], terms.QUANTILES), atol=0.6)
    assert (torch.histogram(values[1], knots[:, 1].contiguous()).hist > 200).all()
    by_age = values[:, values[0].argsort()]
    np.testing.assert_allclose(pooled_knots(by_age.split([30, 970, 3000], 1))[0], knots)


@pytest.mark.parametrize("patients", [12, 60, 300])
def test_fedgamms_knots_set_no_few_patients_apart(patients):
    random = np.random.default_rng(patients)
    values = torch.tensor(random.lognormal(0, np.linspace(0.1, 2, 40)[:, None], (40, patients)))
    knots, sent = pooled_knots(values.chunk(2, 1))
    assert not torch.isin(torch.cat([sent, knots.flatten()]), values).any()
    counts = [column.bincount() for column in torch.searchsorted(knots.T.contiguous(), values, right=True)]
    assert not np.isin(np.concatenate(counts), [1, 2, 3, 4]).any()
    assert patients < 60 or (knots.diff(dim=0) > 0).any(0).all()


def test_fedgamm_sends_no_patients_value(monkeypatch):
    sent, handle = [], Site.handle
    monkeypatch.setattr(Site, "handle", lambda *request: sent.append(handle(*request)) or sent[-1])
    benchmark = numbers(lambda x, own: x.a.abs(), sites=2)
    fit = OneRepeat(FedGamm(), benchmark.silos, benchmark)
    figures = torch.cat([part.flatten() for reply in sent for part in parts_of(reply)] + [fit.weights])
    values = torch.cat([fit.model.inputs(rows)[0] for rows in fit.rows.values()])
    assert len(figures) > 1000
    assert (figures[:, None] - values).abs().min() > 1e-9


def test_the_prune_net_of_a_number_is_a_ridge_fit_on_the_hidden_layer():
    benchmark = benchmark_of("number", network=True, rounds=2)
    fit = OneRepeat(FedAvg(), benchmark.silos, benchmark)
    rows, pooled = fit.rows["site0"], fit.xy()[1]
    hidden = sm.add_constant(forward(fit.weights, fit.model._inner.encoding.inputs(rows.x))[1].numpy())
    ridge = Ridge(0.1, fit_intercept=False).fit(hidden, rows.y.numpy() - pooled.mean())
    found = fit.model.predict(fit.model.with_head_refitted(fit.weights, rows, 0.1), rows)
    np.testing.assert_allclose(found, pooled.mean() + ridge.predict(hidden), rtol=1e-6)


@pytest.mark.parametrize("kind", ["classes", "labels", "number", "survival"])
def test_lf2l_learns_every_outcome(kind):
    benchmark = benchmark_of(kind, (300, 200), network=True, rounds=6)
    benchmark = dataclasses.replace(benchmark, metrics=(metric := next(iter(OUTCOMES[kind].metrics)),))
    found = fedbench.run(benchmark, "lf2l", repeats=2, references=False, free_riders=0)
    trivial = BaseRate().scores(benchmark.experiment(benchmark.seed), range(2), [metric]).mean()
    assert OUTCOMES[kind].metric(metric).sign * (found.standings["mean"][0] / trivial - 1) > 0.1

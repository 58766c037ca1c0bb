"""A method's final model against statsmodels. The data is generated."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from statsmodels.stats.meta_analysis import combine_effects

import fedbench
from fedbench.metrics import sample_size
from fedbench.metrics.meta_analysis import random_effects
from tests.outcomes.support import FEATURES, OUTCOMES, benchmark_of


def pooled(benchmark):
    return pd.concat(dict(benchmark.dataset), names=["site"]).reset_index("site").reset_index(drop=True)


def library_fit(kind, rows):
    """Estimates and standard errors, in the order of coefficients.csv."""
    x = sm.add_constant(rows[FEATURES])
    if kind == "survival":
        fits = [sm.PHReg(rows["time"], rows[FEATURES], rows["event"], strata=rows["site"], ties="efron").fit()]
    elif kind == "number":
        fits = [sm.OLS(rows["label"], x).fit()]
    elif kind == "binary":
        fits = [sm.Logit(rows["label"], x).fit(disp=0)]
    elif kind == "classes":
        fits = [sm.MNLogit(rows["label"].cat.codes, x).fit(disp=0)]
    else:
        fits = [sm.Logit(rows[name], x, missing="drop").fit(disp=0) for name in OUTCOMES[kind].labels]
    return [np.concatenate([np.asarray(getattr(fit, name)).T.ravel() for fit in fits]) for name in ("params", "bse")]


@pytest.mark.parametrize("kind", OUTCOMES)
def test_glore_equals_the_pooled_fit_of_statsmodels(kind):
    benchmark = benchmark_of(kind)
    found, (estimates, errors) = fedbench.train(benchmark, "glore", free_riders=0), library_fit(kind, pooled(benchmark))
    np.testing.assert_allclose(found["estimate"], estimates, rtol=1e-5, atol=1e-6 * errors.min())
    np.testing.assert_allclose(found["se"], errors, rtol=1e-5)
    assert ("intercept" in set(found["term"])) == (kind != "survival")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder, benchmark = tmp_path_factory.mktemp("study") / "out", benchmark_of("binary", (150, 120, 100, 90))
    fedbench.train(benchmark, "glore", out=folder)
    return folder, pooled(benchmark)


def test_each_left_out_site_and_their_summary_equal_independent_fits(study):
    folder, rows = study
    found = pd.read_csv(folder / "validation.csv")
    by_site = found[found["of"] == "site"].set_index(["site", "measure"])
    for site, own in rows.groupby("site"):
        others = rows[rows["site"] != site]
        fit = sm.Logit(others["label"], sm.add_constant(others[FEATURES])).fit(disp=0)
        logits = logit(fit.predict(sm.add_constant(own[FEATURES])))
        slope = sm.Logit(own["label"], sm.add_constant(logits)).fit(disp=0)
        level = sm.GLM(own["label"], np.ones(len(own)), sm.families.Binomial(), offset=logits).fit()
        assert by_site.loc[(site, "auc"), "estimate"] == pytest.approx(roc_auc_score(own["label"], logits))
        for measure, line in (("calibration_slope", slope), ("calibration_intercept", level)):
            expected = [line.params.iloc[-1], line.bse.iloc[-1]]
            assert list(by_site.loc[(site, measure), ["estimate", "se"]]) == pytest.approx(expected, abs=1e-4)
    aucs = by_site.xs("auc", level="measure")
    errors = aucs["se"] / (aucs["estimate"] * (1 - aucs["estimate"]))
    theirs = combine_effects(logit(aucs["estimate"]).to_numpy(), errors.to_numpy() ** 2, method_re="iterated")
    summary = found[(found["of"] == "summary") & (found["measure"] == "auc")].iloc[0]
    assert [summary["estimate"], summary["tau2"]] == pytest.approx(
        [expit(theirs.mean_effect_re), theirs.tau2], abs=1e-4
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_random_effects_summary_equals_that_of_statsmodels(seed):
    random = np.random.default_rng(seed)
    errors = random.uniform(0.05, 0.3, 9)
    estimates = random.normal(1, np.hypot(errors, 0.4))
    ours, theirs = random_effects(estimates, errors), combine_effects(estimates, errors**2, "iterated", use_t=True)
    expected = [theirs.mean_effect_re, theirs.tau2, theirs.i2, *theirs.conf_int(use_t=True)[3]]
    assert [ours.estimate, ours.tau2, ours.i2, ours.low, ours.high] == pytest.approx(expected, abs=1e-4)
    assert ours.new_low < ours.low < ours.high < ours.new_high


def test_sample_sizes_meet_their_criteria_exactly():
    needs = sample_size.for_binary(24, 0.288, 0.174)
    patients = needs[sample_size.LITTLE_SHRINKAGE]
    shrinkage = [1 + 24 / (count * np.log(1 - 0.288 / 0.9)) for count in (patients - 1, patients)]
    assert shrinkage[0] < 0.9 <= shrinkage[1]
    assert list(needs.values()) == [623, 662, 221]
    assert list(sample_size.for_number(25, 0.2).values()) == [918, 401, 259]

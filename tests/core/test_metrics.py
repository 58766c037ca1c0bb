import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import optimize, special, stats
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

from fedbench import FedbenchError
from fedbench.metrics import averages
from fedbench.metrics.clinical import net_benefit_of_all
from fedbench.metrics.intervals import Bootstrap, Interval, ResampledT, over_seeds
from fedbench.outcomes import Binary


def value(name, logits, labels):
    return Binary().metric(name).compute(np.array([logits], float), np.array([labels], np.uint8))[0]


def patients(seed, size=300, scale=1.0):
    random = np.random.default_rng(seed)
    logits = random.normal(-0.5, 1.5, size)
    return scale * logits, (random.random(size) < special.expit(0.3 + 0.7 * logits)).astype(np.uint8)


SCORES = st.one_of(st.floats(-1e300, 1e300), st.floats(-3, 3), st.sampled_from([-1.0, -0.0, 0.0, 0.5, 1e-300]))


@given(st.lists(st.tuples(SCORES, st.integers(0, 1)), min_size=2, max_size=80))
def test_ranking_equals_sklearn_for_any_scores(pairs):
    logits, labels = zip(*pairs, strict=True)
    assume(0 < sum(labels) < len(labels))
    assert value("auc", logits, labels) == pytest.approx(sk.roc_auc_score(labels, logits), abs=1e-12)
    assert value("ap", logits, labels) == pytest.approx(sk.average_precision_score(labels, logits), abs=1e-12)


@pytest.mark.parametrize("size", [1500, 9000])
@pytest.mark.parametrize("decimals", [0, 2, 12])
def test_ranking_equals_sklearn_on_many_patients_with_ties(size, decimals):
    logits, labels = patients(size, size)
    logits = logits.round(decimals)
    assert value("auc", logits, labels) == pytest.approx(sk.roc_auc_score(labels, logits), abs=1e-12)
    assert value("ap", logits, labels) == pytest.approx(sk.average_precision_score(labels, logits), abs=1e-12)


@given(st.integers(0, 1000), st.sampled_from([0.1, 1.0, 6.0]))
def test_calibration_equals_independent_fits(seed, scale):
    logits, labels = patients(seed, scale=scale)
    fit = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(logits[:, None], labels)
    offset = optimize.brentq(lambda shift: special.expit(logits + shift).sum() - labels.sum(), -50, 50)
    assert value("calibration_slope", logits, labels) == pytest.approx(fit.coef_[0, 0], abs=1e-6)
    assert value("calibration_intercept", logits, labels) == pytest.approx(offset, abs=1e-6)
    assert value("brier", logits, labels) == pytest.approx(sk.brier_score_loss(labels, special.expit(logits)))
    assert value("log_loss", logits, labels) == pytest.approx(sk.log_loss(labels, special.expit(logits)), rel=1e-4)


def test_threshold_metrics_follow_the_confusion_matrix():
    logits, labels = patients(0)
    tn, fp, fn, tp = sk.confusion_matrix(labels, special.expit(logits) >= 0.2).ravel()
    assert value("net_benefit_20", logits, labels) == pytest.approx((tp - fp / 4) / 300)
    assert value("avoided_20", logits, labels) == pytest.approx((tn + fn) / 300)
    assert value("missed_20", logits, labels) == pytest.approx(fn / (fn + tp))
    assert value("accuracy", logits, labels) == sk.accuracy_score(labels, logits > 0)
    assert value("net_benefit_20", logits + 99, labels) == pytest.approx(net_benefit_of_all(labels.mean(), 0.2))


@pytest.mark.parametrize("name", ["auc", "ap", "calibration_slope", "calibration_intercept", "missed_10"])
def test_one_class_is_undefined_with_a_reason(name):
    assert np.isnan(value(name, [0.1, 0.2, 0.3], [0, 0, 0]))
    assert Binary().metric(name).undefined_when


def test_separated_classes_have_no_calibration_slope():
    assert np.isnan(value("calibration_slope", [-1, 0, 1, 2], [0, 0, 1, 1]))


def test_unknown_metric():
    with pytest.raises(FedbenchError, match="Unknown metric 'net_benefit_100'"):
        Binary().metric("net_benefit_100")


def test_averages_leave_out_what_is_undefined():
    matrix = np.array([[0.8, 0.6, np.nan], [0.5, 0.9, np.nan], [0.4, 0.7, np.nan]])
    assert averages.av_h(matrix) == pytest.approx([0.7, 0.7, 0.55])
    assert averages.av_w(matrix, np.array([3, 1, 9]))[0] == pytest.approx(0.75)
    assert averages.av_diag(matrix) == pytest.approx(0.85)
    assert averages.av_off_diagonal(matrix) == pytest.approx(0.55)
    assert averages.lso_gap(matrix[0], matrix[2]) == pytest.approx(0.15)


def test_resampled_t_widens_the_plain_interval_by_the_overlap():
    values = np.random.default_rng(0).normal(size=200)
    plain = stats.ttest_1samp(values, 0).confidence_interval()
    found = ResampledT(0.2).interval(values)
    assert (found.high - found.low) / (plain.high - plain.low) == pytest.approx(np.sqrt(1 + 200 / 4))
    assert np.isnan(ResampledT(0.2).interval(values[:1]).low)


def test_an_interval_over_seeds_is_students_and_the_patients_widen_it():
    seeds = np.array([0.70, 0.76, 0.79])
    found = over_seeds(3).interval(np.resize(seeds, 300))
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(seeds, 0).confidence_interval())
    draws = stats.norm.ppf(np.arange(1, 2000) / 2000, scale=0.1)
    assert over_seeds(3).interval(np.r_[0, 0, 0, draws]).high == pytest.approx(0.196, abs=0.002)


def test_bootstrap_takes_percentiles_of_the_draws():
    assert Bootstrap(n_seeds=1).interval(np.array([7.0, *range(201)])) == Interval(7, 5, 195)


def test_rounding_noise_is_a_tie():
    intervals = [Interval(2e-9, 1e-9, 3e-9), Interval(2, 1, 3), Interval(0, -1, 1), Interval(-2, -3, -1), Interval(1)]
    assert [interval.sign for interval in intervals] == [0, 1, 0, -1, 0]

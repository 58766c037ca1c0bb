"""The default fit against statsmodels, and what any final fit refuses to state. The data is generated."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import fedbench
from fedbench import FedbenchError
from fedbench.final import estimation, imputation, performance
from fedbench.final.inference import pooled_by_rubins_rules
from fedbench.outcomes import Number, Survival
from tests.final.tables import federation_of, patients, with_site_terms
from tests.final.test_final_model import pooled
from tests.outcomes.outside.counts import Counts
from tests.outcomes.support import FEATURES, OUTCOMES, benchmark_of

COLUMNS = ["age", "sodium", "treated"]


@pytest.fixture
def fit(monkeypatch):
    """Return a function that gives the `Final` of `fedbench.train`, for a benchmark or a frame."""
    finals = []
    monkeypatch.setattr(performance, "RESAMPLES", 10)
    monkeypatch.setattr("fedbench.report.study_tables.cautions", lambda final: finals.append(final) or [])

    def fit(data, method=None, outcome=None, **options):
        benchmark = federation_of(data, outcome) if isinstance(data, pd.DataFrame) else data
        fedbench.train(benchmark, method, **{"free_riders": 0} | options)
        return finals[-1]

    return fit


def figures(final, *terms):
    """Return the estimates and the standard errors of these terms, for the last output."""
    at = [1 + final.terms.index(term) for term in terms]
    return np.array([final.coefficients[-1, at], final.errors.se[-1, at]])


def of_library(found, count):
    return np.array([np.asarray(found.params)[:count], np.asarray(found.bse)[:count]])


def logistic(frame, columns=COLUMNS, **options):
    return of_library(sm.Logit(frame["label"], with_site_terms(frame, columns)).fit(disp=0, **options), len(columns))


def cox(frame, columns):
    model = sm.PHReg(frame["time"], frame[columns], frame["event"], strata=frame["site"], ties="efron")
    return of_library(model.fit(), len(columns))


@pytest.mark.parametrize("kind", OUTCOMES)
def test_it_equals_the_fit_of_statsmodels_with_site_terms(kind, fit):
    benchmark = benchmark_of(kind)
    final, rows = fit(benchmark), pooled(benchmark)
    x = with_site_terms(rows, FEATURES)
    if kind == "survival":
        np.testing.assert_allclose(figures(final, *FEATURES), cox(rows, FEATURES), rtol=1e-5)
        return
    y = rows["death"] if kind == "labels" else rows["label"].cat.codes if kind == "classes" else rows["label"]
    model = {"number": sm.OLS, "classes": sm.MNLogit}.get(kind, sm.Logit)(y, x, missing="drop")
    theirs, count = model.fit(disp=0), x.shape[1]
    estimates, covariance = (
        np.asarray(theirs.params).T.ravel()[-count:],
        theirs.cov_params().to_numpy()[-count:, -count:],
    )
    average = np.r_[np.zeros(4), rows["site"][y.notna()].value_counts(normalize=True).sort_index()]
    contrasts = np.array([average, *np.eye(count)[:4]])
    np.testing.assert_allclose(final.coefficients[-1], contrasts @ estimates, rtol=1e-5)
    np.testing.assert_allclose(final.errors.se[-1], np.diag(contrasts @ covariance @ contrasts.T) ** 0.5, rtol=1e-5)
    assert final.rounds <= 6


def counted():
    """Return patients with a count of admissions, which is 0 for all of the last site."""
    frame = patients((200, 150, 100, 20))
    rates = np.exp((frame["age"] - 60) / 20 + frame["label"] - 0.5) * (frame["site"] != "site3")
    return frame.assign(label=np.random.default_rng(1).poisson(rates))


def test_an_outcome_from_outside_equals_the_poisson_fit_of_statsmodels(fit):
    frame = counted()
    final, rows = fit(frame, None, Counts()), frame[frame["site"] != "site3"]
    theirs = sm.Poisson(rows["label"], with_site_terms(rows, COLUMNS)).fit(disp=0)
    np.testing.assert_allclose(figures(final, *COLUMNS), of_library(theirs, 3), rtol=1e-5)
    own = rows[rows["site"] == "site1"]
    outputs = final.coefficients[0, 0] + own[COLUMNS] @ final.coefficients[0, 1:]
    line, found = sm.Poisson(own["label"], sm.add_constant(outputs)).fit(disp=0), final.apparent["site1"][0]
    assert [found.slope, found.slope_se] == pytest.approx(of_library(line, 2)[:, 1], rel=1e-5)
    assert found.groups[:, 0] @ found.groups[:, 1] == pytest.approx(np.exp(outputs).sum())
    imputed = fit(frame.assign(age=frame["age"].mask(frame.index % 3 == 0)), None, Counts())
    assert (np.abs(figures(imputed, "age") - figures(final, "age")) < figures(final, "age")[1]).all()


def test_a_loss_in_which_rows_bear_on_each_other_is_left_to_a_method(fit):
    class Ranked(Counts):
        def loss(self, outputs, targets):
            return -(targets * outputs.log_softmax(0)).sum()

    with pytest.raises(FedbenchError, match="sum over rows"):
        fit(counted(), None, Ranked())


@pytest.mark.parametrize("kind", ["binary", "number"])
def test_a_difference_between_sites_is_no_effect_and_glore_says_so(kind, fit):
    frame, random = patients(), np.random.default_rng(1)
    sick = frame["site"] == "site0"
    frame["treated"] = (random.random(len(frame)) < np.where(sick, 0.85, 0.15)) * 1
    frame["label"] = 2 * sick - 1.5 + random.logistic(size=len(frame))
    frame["label"] = frame["label"] if kind == "number" else (frame["label"] > 0) * 1
    default, glore = (fit(frame, method, OUTCOMES[kind]) for method in (None, "glore"))
    assert abs(np.divide(*figures(default, "treated"))) < 1.5 < 4 < np.divide(*figures(glore, "treated"))
    assert [one for one in glore.cautions if "would change the conclusion on treated," in one]
    assert not fit(patients(), "glore").cautions


def confounded(seed=0):
    """Return patients whose age drives both the treatment and the outcome."""
    frame, random = patients((500, 400, 300), seed), np.random.default_rng(seed + 100)
    risk = expit((frame["age"] - 60) / 6)
    return frame.assign(**{name: (random.random(len(frame)) < risk) * 1 for name in ("treated", "label")})


@pytest.mark.parametrize("gaps", ["by outcome", "at one site"])
def test_imputation_removes_the_confounding_that_a_mean_leaves(gaps, fit):
    whole = confounded()
    chance = 0.3 + 0.3 * whole["label"] if gaps == "by outcome" else 1.0 * (whole["site"] == "site0")
    frame = whole.assign(age=whole["age"].mask(np.random.default_rng(2).random(len(whole)) < chance))
    imputed, dropped, flagged = (fit(frame, incomplete=one) for one in (None, "drop", "indicator"))
    least, (estimate, se) = logistic(whole)[1, 2], figures(imputed, "treated")[:, 0]
    assert abs(estimate / se) < 1.96 < 3 < np.divide(*figures(flagged, "treated"))
    assert least < se < figures(dropped, "treated")[1, 0]
    assert 0.2 < imputed.errors.missing_information[0, 1] < 0.8
    np.testing.assert_allclose(figures(dropped, *COLUMNS), logistic(frame.dropna()), rtol=1e-5)
    assert dropped.dropped == {"they have a gap": frame["age"].isna().sum()}
    filled = frame.assign(unknown=frame["age"].isna(), age=frame["age"].fillna(frame["age"].mean()))
    terms = COLUMNS + ["unknown"] * (gaps == "by outcome")
    np.testing.assert_allclose(figures(flagged, *COLUMNS), logistic(filled, terms)[:, :3], rtol=1e-5)


def test_a_site_draws_its_gaps_from_their_conditional_distribution():
    random = np.random.RandomState(0)
    covariance = np.array([[1, 0.6, 0.3], [0.6, 1, -0.2], [0.3, -0.2, 1]])
    values = random.multivariate_normal([1, -1, 0.5], covariance, 4000)
    with_gaps = np.where((values[:, [2]] > 0.5) & [True, True, False], np.nan, values)
    with_gaps[::2, 1] = values[::2, 1]
    filled = with_gaps.copy()
    filled[np.isnan(filled)] = imputation.drawn_gaps(with_gaps, np.linalg.inv(covariance)[None], 2, random)[0]
    np.testing.assert_allclose(filled.mean(0), values.mean(0), atol=0.06)
    np.testing.assert_allclose(np.cov(filled.T), covariance, atol=0.07)


def test_rubins_rules_give_the_textbooks_figures():
    variance, freedom, share = pooled_by_rubins_rules(np.array([[1.0], [2.0], [3.0]]), np.array([4.0]), np.inf)
    assert [*variance, *freedom, *share] == pytest.approx([4 + 4 / 3, 2 * (1 + 3) ** 2, 1 / 4])


@pytest.mark.parametrize("kind", ["number", "binary"])
def test_errors_are_clustered_by_patient(kind, fit):
    first, random = patients((40, 30, 20)), np.random.default_rng(1)
    frame = first.assign(patient=first.index, own=random.normal(0, 2, 90)).loc[first.index.repeat(6)]
    frame = frame.assign(sodium=random.normal(139, 3, 540), label=frame.pop("own") + random.normal(size=540))
    frame = (frame if kind == "number" else frame.assign(label=(frame["label"] > 0) * 1)).reset_index(drop=True)
    model, clusters = sm.OLS if kind == "number" else sm.Logit, {"groups": frame["patient"]}
    for method, x in ((None, with_site_terms(frame, COLUMNS)), ("glore", frame[COLUMNS].assign(one=1))):
        final = fit(frame, method, OUTCOMES[kind])
        theirs = model(frame["label"], x).fit(disp=0, cov_type="cluster", cov_kwds=clusters)
        np.testing.assert_allclose(figures(final, *COLUMNS), of_library(theirs, 3), rtol=1e-5)
        assert (final.rows, final.patients, final.errors.freedom[0, 1]) == (540, 90, 89)
    by_rows = fit(frame.drop(columns="patient"), "glore", OUTCOMES[kind])
    assert final.apparent["site0"][0].intercept_se > 1.3 * by_rows.apparent["site0"][0].intercept_se


def survivors():
    frame, random = patients().drop(columns="label"), np.random.default_rng(1)
    time = random.exponential(np.exp(-(frame["age"] - 60) / 10))
    return frame.assign(time=time, event=(random.random(len(frame)) < 0.8) * 1)


def test_copies_of_a_survival_row_add_no_information(fit):
    frame = survivors()
    copied = frame.assign(patient=frame.index).loc[frame.index.repeat(3)]
    np.testing.assert_allclose(figures(fit(copied, None, Survival()), "age"), cox(frame, COLUMNS)[:, :1], rtol=0.1)


@pytest.mark.parametrize(("method", "age"), [(None, 9999), ("glore", 9999), (None, 1e6)])
def test_an_outlier_who_dies_first_leaves_a_cox_model_as_it_is_without_him(method, age, fit):
    frame = survivors()
    frame.loc[0, ["age", "time", "event"]] = age, 0.0, 1
    final = fit(frame, method, Survival(), free_riders=1)
    np.testing.assert_allclose(figures(final, *COLUMNS), cox(frame[1:], COLUMNS), rtol=1e-3)


@pytest.mark.parametrize("method", [None, "glore"])
def test_a_level_without_events_has_no_figure_and_leaves_the_others_exact(method, fit):
    frame = patients().assign(kind=np.resize(["a", "a", "b", "c"], 450))
    frame.loc[frame["kind"] == "c", "label"] = 0
    final, rest = fit(frame, method), frame[frame["kind"] != "c"].assign(b=frame["kind"] == "b")
    theirs = logistic(rest if method is None else rest.assign(site="all"), [*COLUMNS, "b"])
    np.testing.assert_allclose(figures(final, *COLUMNS, "kind = b"), theirs, rtol=1e-4)
    assert np.isnan(figures(final, "kind = c")).all()
    assert final.fitted.unsupported == {"kind": ["c"]}


def test_a_number_that_separates_and_terms_that_say_nothing_new_have_no_figure(fit):
    frame = patients()
    separated = fit(frame.assign(label=(frame["age"] > 62) * 1))
    assert np.isnan(separated.coefficients).all() and "age" in separated.fitted.separated
    final = fit(frame.assign(months=12 * frame["age"], beds=frame["site"].str[-1].astype(int)))
    np.testing.assert_allclose(figures(final, *COLUMNS), logistic(frame), rtol=1e-5)
    assert np.isnan(figures(final, "months", "beds")).all() and "months, beds" in final.cautions[0]


def test_a_value_that_has_no_term_gets_no_prediction_unless_its_whole_column_has_none(fit):
    frame = patients()
    last = frame["site"] == "site2"
    frame = frame.assign(country=np.where(last, "fi", "no"), hiv=(frame.index < 2) * 1)
    final = fit(frame.assign(cancer=np.where(last, "skin", np.resize(["lung", "lung", "renal"], 450))))
    assert final.fitted.unsupported == {"hiv": ["1"], "cancer": ["skin"]}


def test_a_site_without_events_adds_nothing_to_the_slopes_and_has_no_intercept(fit):
    frame = patients((200, 150, 30))
    frame.loc[frame["site"] == "site2", "label"] = 0
    final = fit(frame, free_riders=3)
    np.testing.assert_allclose(figures(final, *COLUMNS), logistic(frame[:350]), rtol=1e-5)
    assert [bool(own.isnan().any()) for own in final.fitted.by_site.values()] == [False, False, True]


def test_a_fit_that_has_not_converged_has_no_errors(fit, monkeypatch):
    monkeypatch.setattr(estimation, "MOST_STEPS", 2)
    for final in (fit(patients()), fit(patients(), "fedavg", settings={"rounds": 1, "rate": 0.01})):
        assert np.isnan(final.errors.se).all() and "not converged" in final.cautions[0]
        assert bool(final.fitted.separated) == final.plan.is_default


@pytest.mark.parametrize("method", [None, "glore"])
def test_an_exact_fit_has_its_coefficients_and_no_errors(method, fit):
    final = fit(patients().assign(label=lambda rows: 2 * rows["age"] + 1), method, Number())
    np.testing.assert_allclose(final.coefficients[0], [1, 2, 0, 0], atol=1e-5)
    assert np.isnan(final.errors.se).all() and "exact function" in final.cautions[0]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"settings": {"rate": 1000}}, "no setting rate"),
        ({}, {"method": "fedavg", "settings": {"rate": 1000}, "outcome": Number()}, "diverged"),
        ({}, {"method": "fedavg", "settings": {"rate": 1000}}, "diverged"),
        ({}, {"method": "glore", "incomplete": "drop"}, "Leave out --method"),
        ({}, {"incomplete": "guess"}, "impute"),
        ({"age": [1e200, *range(449)]}, {}, "age has a value beyond"),
        ({"label": [-1e200, *range(449)]}, {"method": "glore", "outcome": Number()}, "label has a value beyond"),
        ({"label": [1, 1, *[0] * 448]}, {}, "3 or more patients with the outcome"),
        ({"age": np.nan}, {"incomplete": "drop"}, "every row has a gap"),
    ],
)
def test_what_cannot_be_fitted_is_refused(change, options, message, fit):
    with pytest.raises(FedbenchError, match=message):
        fit(patients().assign(**change), **options)


@pytest.mark.parametrize("method", [None, "glore"])
def test_levels_stand_against_the_authors_choice_or_else_the_commonest(method, fit, monkeypatch):
    frame = patients().assign(smoker=np.resize(["current", "former", "never", "never"], 450))
    for chosen, reference in ((True, "current"), (False, "never")):
        monkeypatch.setattr("fedbench.final.formula.names_references", lambda _, chosen=chosen: chosen)
        final, dummies = fit(frame, method), pd.get_dummies(frame["smoker"]).drop(columns=reference)
        rows = frame.assign(**dummies, **({"site": "all"} if method else {}))
        found = figures(final, *COLUMNS, *(f"smoker = {level}" for level in dummies))
        np.testing.assert_allclose(found, logistic(rows, [*COLUMNS, *dummies]), rtol=1e-5)
        assert final.references == {"smoker": reference}


def test_a_penalty_is_on_standardized_slopes(fit):
    frame = patients().assign(label=lambda rows: rows["age"] + 5 * rows["label"])
    x, y = (part - part.groupby(frame["site"]).transform("mean") for part in (frame[COLUMNS], frame["label"]))
    ridge = np.linalg.solve(x.T @ x + 50 * np.diag(frame[COLUMNS].var(ddof=0)), x.T @ y)
    np.testing.assert_allclose(fit(frame, None, Number(), penalty=50).coefficients[0, 1:], ridge, rtol=1e-6)


@pytest.mark.parametrize(("kind", "tolerance"), [("number", 1e-6), ("binary", 0.04)])
def test_a_site_that_leaves_itself_out_is_judged_by_nearly_the_others_model(kind, tolerance, fit):
    frame = patients((200, 150, 150, 100, 100))
    final, model = fit(frame, None, OUTCOMES[kind], free_riders=5), sm.OLS if kind == "number" else sm.Logit
    for site, own in frame.groupby("site"):
        others = frame[frame["site"] != site]
        theirs = model(others["label"], with_site_terms(others, COLUMNS)).fit(disp=0).params
        outputs = own[COLUMNS] @ theirs[:3] + others["site"].map(theirs).mean()
        line = model(own["label"], sm.add_constant(outputs)).fit(disp=0).params
        family = sm.families.Gaussian() if kind == "number" else sm.families.Binomial()
        level = sm.GLM(own["label"], np.ones(len(own)), family, offset=outputs).fit().params
        found = final.left_out[site][0]
        assert [found.slope, found.intercept] == pytest.approx([line.iloc[1], level.iloc[0]], abs=tolerance)


def test_a_site_that_one_step_cannot_leave_out_is_judged_by_the_others_own_fit(fit):
    frame = patients((200, 150, 150))
    site = frame["site"].iloc[0]
    # Its few extreme patients say more about age than all others do.
    frame.loc[frame.index[:6], ["age", "label"]] = np.c_[np.linspace(300, 400, 6), [0, 1] * 3]
    final, own, others = fit(frame, free_riders=3), frame[frame["site"] == site], frame[frame["site"] != site]
    theirs = sm.Logit(others["label"], with_site_terms(others, COLUMNS)).fit(disp=0).params
    slope = sm.Logit(own["label"], sm.add_constant(own[COLUMNS] @ theirs[:3])).fit(disp=0).params.iloc[1]
    assert final.left_out[site][0].slope == pytest.approx(slope, abs=1e-5)
    assert len(final.left_out) == 3 and f"too long to trust at {site}" in " ".join(final.statement)


def test_small_crossed_cells_leave_the_estimates_exact_and_the_errors_nearly_so(fit):
    frame, random = patients(), np.random.default_rng(3)
    rare = {f"rare{number}": (random.random(450) < 0.05) * 1 for number in range(6)}
    frame = frame.assign(**rare, patient=frame.index // 2)
    for rows, options in ((frame.drop(columns="patient"), {}), (frame, {"cov_type": "cluster"})):
        final, clusters = fit(rows), {"cov_kwds": {"groups": frame["patient"]}} if options else {}
        ours, theirs = figures(final, *COLUMNS, *rare), logistic(frame, [*COLUMNS, *rare], **options, **clusters)
        np.testing.assert_allclose(ours[0], theirs[0], atol=1e-4)
        assert 1e-5 < np.abs(ours[1] / theirs[1] - 1).max() < 0.03


def test_the_prostate_model_is_exact_on_its_own_terms(fit):
    from fedbench.benchmarks.prostate import COLUMNS as RAW
    from fedbench.benchmarks.prostate import paper_columns
    from fedbench.data.features import apply_features

    benchmark = fedbench.benchmarks.get("prostate-synthetic")
    final, rows = fit(benchmark), pooled(benchmark)
    terms = apply_features(paper_columns, rows, RAW).assign(site=rows["site"], label=rows["label"])
    np.testing.assert_allclose(figures(final, *final.terms), logistic(terms, final.terms), rtol=1e-3)


def awkward(seed):
    """Return a small study with tiny sites, rare levels, stray gaps and columns that sites lack, and its outcome."""
    random, kind = np.random.default_rng(seed), list(OUTCOMES)[seed % len(OUTCOMES)]
    frame = pooled(benchmark_of(kind, (90, 50, *random.choice([1, 2, 3, 6, 20], 3))))
    size = len(frame)
    frame["stage"] = random.choice(list("abcde"), size, p=[0.5, 0.3, 0.15, 0.04, 0.01])
    frame["flag"] = (random.random(size) < random.choice([0.01, 0.05, 0.5])) * 1.0
    frame["packs"] = random.exponential(10, size) * (random.random(size) < random.choice([0.03, 0.3]))
    for column in ("age", "stage", "flag", "packs"):
        lacked = frame["site"] == f"site{random.integers(12)}"
        frame[column] = frame[column].mask(lacked | (random.random(size) < random.choice([0, 0.01, 0.25])))
    return (frame.assign(patient=frame.index // 2) if random.random() < 0.3 else frame), OUTCOMES[kind]


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 14])
def test_an_awkward_study_converges_and_judges_its_larger_sites(seed, fit):
    frame, outcome = awkward(seed)
    final = fit(frame, None, outcome, incomplete=("impute", "indicator", "impute", "drop")[seed % 4], free_riders=5)
    assert final.rounds < estimation.MOST_STEPS and final.rows + sum(final.dropped.values()) == len(frame)
    assert np.isfinite(np.concatenate([*final.fitted.regression.slopes, final.fitted.regression.intercepts])).all()
    assert not (np.isnan(final.coefficients) & ~np.isnan(final.errors.se)).any()
    assert len(final.left_out) == 5

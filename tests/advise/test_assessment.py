import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.model_selection import train_test_split

from fedbench import FedbenchError, benchmarks
from fedbench.advice import groups, wording
from fedbench.advice.assessment import MAX_PATIENTS, MIN_GROUP, Assessment
from fedbench.advice.coefficients import coefficients
from fedbench.advice.overlap import overlapping
from fedbench.advice.rule import MARGIN, TITLES, decide
from fedbench.metrics.intervals import ResampledT
from perf.advise import ALIKE, LOWER_RISK, OTHER_SLOPES, hospital

WIGGLE = np.tile([1.0, -1.0], 50)


def exact_fit(x, y):
    return LogisticRegression(solver="newton-cholesky", tol=1e-12, max_iter=500).fit(x, y)


def at_full_size(patients, cohorts):
    assessment = Assessment(patients, cohorts, cohorts.seed)
    assessment.sizes = assessment.sizes[-1:]
    return assessment


@pytest.fixture(scope="module")
def assessment(cohorts):
    patients = hospital(300, OTHER_SLOPES, 0)[0]
    patients.loc[0, "psa"] = 4000.0
    return Assessment(patients, cohorts, cohorts.seed)


@pytest.mark.parametrize(
    ("scores", "choice", "decided"),
    [
        (dict.fromkeys(TITLES, 0.15 + 0 * WIGGLE), "free-ride", True),
        ({"free-ride": 0.15 + MARGIN / 2 + 0 * WIGGLE, "personalize": 0.15 + 0 * WIGGLE}, "free-ride", True),
        ({"free-ride": 0.15 + 2 * MARGIN + 0 * WIGGLE, "personalize": 0.15 + 0 * WIGGLE}, "personalize", True),
        ({"free-ride": 0.16 + 0.05 * WIGGLE, "personalize": 0.15 + 0 * WIGGLE}, "personalize", False),
        ({"alone": 0.15 + 0.01 * WIGGLE, "join": 0.149 - 0.01 * WIGGLE}, "join", False),
    ],
)
def test_the_rule_takes_the_least_effort_that_the_intervals_allow(scores, choice, decided):
    verdict = decide({option: scores.get(option, 0.3 + 0 * WIGGLE) for option in TITLES}, ResampledT(0.2))
    assert (verdict.choice, verdict.decided) == (choice, decided)


@given(st.integers(0, 10**6), st.floats(1e-4, 0.1))
def test_the_best_option_is_never_ruled_out(seed, noise):
    random = np.random.RandomState(seed)
    verdict = decide({option: random.normal(random.uniform(0.1, 0.2), noise, 20) for option in TITLES}, ResampledT(0.2))
    assert verdict.best in verdict.remaining
    assert set(verdict.good_enough) <= set(verdict.remaining)


@pytest.mark.parametrize("seed", range(3))
def test_known_truth(seed, cohorts):
    few = at_full_size(hospital(40, ALIKE, seed)[0], cohorts).verdict()
    assert few.choice != "alone"
    unlike = at_full_size(hospital(3000, OTHER_SLOPES, seed)[0], cohorts).verdict()
    assert unlike.decided
    assert set(unlike.remaining) <= {"alone", "personalize"}


def test_a_large_hospital_like_the_others_need_not_join(cohorts):
    verdict = at_full_size(hospital(3000, ALIKE, 0)[0], cohorts).verdict()
    assert (verdict.choice, verdict.decided) == ("free-ride", True)


@pytest.mark.parametrize("option", ["alone", "join", "free-ride"])
def test_scores_and_coefficients_equal_scikit_learn(option, assessment):
    tables, labels = assessment.experiment.tables, assessment.experiment.labels
    x, y = tables["hospital"], labels["hospital"]

    def fitted(rows):
        ours, theirs = (x[rows], y[rows]), (tables["others"], labels["others"])
        parts = {"alone": [ours], "free-ride": [theirs], "join": [ours, theirs]}[option]
        return exact_fit(*map(np.concatenate, zip(*parts, strict=True)))

    number = np.random.RandomState(1234).randint(0, 10_000_000)
    train, test = train_test_split(np.arange(len(y)), test_size=0.2, stratify=0 * y, random_state=number)
    risks = fitted(train).predict_proba(x[test])[:, 1]
    assert assessment.scores(option, "brier")[0] == pytest.approx(brier_score_loss(y[test], risks), abs=1e-7)
    assert assessment.scores(option, "auc")[0] == pytest.approx(roc_auc_score(y[test], risks), abs=1e-7)
    final = fitted(slice(None))
    np.testing.assert_allclose(
        coefficients(assessment, option)["coefficient"], [*final.intercept_, *final.coef_[0]], atol=1e-6
    )


def test_the_personal_model_lies_between_joining_and_training_alone(assessment):
    x = np.column_stack([np.ones(300), assessment.experiment.tables["hospital"]])
    errors = [
        brier_score_loss(assessment.patients["label"], expit(x @ coefficients(assessment, option)["coefficient"]))
        for option in ("alone", "personalize", "join")
    ]
    assert errors[0] < errors[1] < errors[2]


@pytest.mark.parametrize("option", ["free-ride", "ettala", "noh"])
def test_the_written_formula_gives_the_scored_risks(option, assessment):
    model, expected = coefficients(assessment, option), assessment.held_out_logits[option]
    for row in range(1, 30):
        _, psa, volume, pirads, _ = patient = assessment.patients.iloc[row]
        terms = {"intercept": 1, **patient, **{f"pirads_{score}": pirads == score for score in (3, 4, 5)}}
        terms["suspicion"] = 0 if pirads <= 2 else pirads - 1
        terms["density"] = 1 + sum(edge < psa / volume for edge in (0.06, 0.09, 0.14, 0.19, 0.24))
        for term, _, formula in model[model["term"].str.contains("spline")].itertuples(index=False):
            terms[term] = eval(formula.replace("^", "**"), {"psa": psa})
        assert model["term"].map(terms) @ model["coefficient"] == pytest.approx(expected[row], abs=1e-8)


def test_held_out_risks_do_not_depend_on_the_patients_own_label(cohorts):
    patients = hospital(60, ALIKE, 0)[0]
    changed = patients.copy()
    changed.loc[7, "label"] ^= 1
    before, after = (Assessment(frame, cohorts, 1).held_out_logits["personalize"] for frame in (patients, changed))
    assert before[7] == pytest.approx(after[7], abs=1e-9)
    assert before[8] != pytest.approx(after[8], abs=1e-3)


def test_the_stated_crossing_lies_between_the_sizes_that_bracket_it(assessment):
    behind = [
        size
        for size in assessment.sizes
        if assessment.mean("alone", "brier", size) > assessment.mean("free-ride", "brier")
    ]
    stated = int(wording.turning_points(assessment).partition("overtakes free-riding at about ")[2].split()[0])
    assert behind[-1] <= stated <= assessment.sizes[len(behind)]


def test_overlap_is_found_in_a_reworked_part_of_a_cohort(cohorts):
    part = cohorts.dataset["nl"].sample(30, random_state=0)
    reworked = part.assign(age=part["age"] + 0.4, psa=part["psa"].round(1), volume=part["volume"].round(), label=0)
    assert overlapping(pd.concat([hospital(2000, ALIKE, 0)[0], reworked]), cohorts.dataset) == ["nl"]
    assert overlapping(hospital(50_000, ALIKE, 0)[0], cohorts.dataset) == []


def test_each_real_cohort_overlaps_only_itself(mirror):
    real = benchmarks.get("prostate").dataset
    assert [overlapping(frame, real) for frame in real.values()] == [[silo] for silo in real]


def test_files_that_allow_no_comparison_are_refused(cohorts):
    patients = hospital(200, LOWER_RISK, 0)[0]
    cases = {
        "needs 20 patients": patients[:19],
        "0 of them with significant cancer": patients.assign(label=0),
        "takes 100,000": patients.sample(MAX_PATIENTS + 1, replace=True, random_state=0),
        "none is left": pd.concat(cohorts.dataset.values()),
    }
    for message, frame in cases.items():
        with pytest.raises(FedbenchError, match=message):
            Assessment(frame, cohorts, 0)


@given(st.lists(st.booleans(), max_size=200), st.integers(0, 1000))
def test_every_risk_group_has_several_patients_of_each_outcome(outcomes, seed):
    labels = np.array([*outcomes, *[True, False] * MIN_GROUP], int)
    found = groups.risk_groups(np.random.RandomState(seed).normal(3 * labels), labels)
    positives = (found["observed"] * found["patients"]).round()
    assert (found["patients"].sum(), positives.sum()) == (len(labels), labels.sum())
    assert min(positives.min(), (found["patients"] - positives).min()) >= MIN_GROUP


def test_a_rare_score_is_joined_to_its_neighbour(cohorts):
    patients = hospital(40, ALIKE, 0)[0].assign(pirads=[2] * 1 + [3] * 19 + [4] * 18 + [5] * 2)
    ours = groups.profiles(Assessment(patients, cohorts, 0)).iloc[0].filter(like="PI-RADS")
    assert ours.to_dict() == {"PI-RADS ≤ 3": "50%", "PI-RADS 4–5": "50%"}


def test_only_real_differences_are_put_into_words(cohorts):
    patients = pd.concat(cohorts.dataset.values()).sample(500, random_state=0)
    assert groups.contrasts(Assessment(patients.assign(age=patients["age"] + 10), cohorts, 0)) == ["are older"]

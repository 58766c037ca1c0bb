import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score
from sklearn.model_selection import train_test_split

from fedbench import FedbenchError, benchmarks
from fedbench.advice import groups, page, wording
from fedbench.advice.assessment import HOSPITAL, MAX_PATIENTS, MIN_GROUP, Assessment
from fedbench.advice.coefficients import coefficients, fitted
from fedbench.advice.overlap import overlapping
from fedbench.advice.rule import TITLES, decide
from fedbench.final.performance import calibration_groups
from fedbench.metrics.intervals import ResampledT
from fedbench.outcomes import Binary
from perf.advise import ALIKE, LOWER_RISK, OTHER_SLOPES, hospital, risks

WIGGLE = np.tile([1.0, -1.0], 50)


def exact_fit(x, y):
    return LogisticRegression(C=1 / 1.5, solver="newton-cholesky", tol=1e-12, max_iter=500).fit(x, y)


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
    ("scores", "choice", "easiest"),
    [
        ({"free-ride": 0.15 + 0 * WIGGLE}, "free-ride", "free-ride"),
        ({"free-ride": 0.1505 + 0 * WIGGLE}, "personalize", "free-ride"),
        ({"free-ride": 0.16 + 0 * WIGGLE}, "personalize", "personalize"),
        ({"alone": 0.14 + 0.05 * WIGGLE}, "personalize", "personalize"),
        ({"alone": 0.14 + 0.002 * WIGGLE}, "alone", "alone"),
    ],
)
def test_the_rule_leaves_personalizing_only_on_evidence(scores, choice, easiest):
    scores = {"personalize": 0.15 + 0 * WIGGLE} | scores
    verdict = decide({option: scores.get(option, 0.3 + 0 * WIGGLE) for option in TITLES}, ResampledT(0.2))
    assert (verdict.choice, verdict.equals[0]) == (choice, easiest)


def test_an_option_that_is_measured_far_worse_is_ruled_out_however_noisy():
    losses = dict.fromkeys(TITLES, 0.13 + 0 * WIGGLE) | {"ettala": 0.2 + 0.035 * WIGGLE}
    gap, verdict = ResampledT(0.2).interval(losses["ettala"] - 0.13), decide(losses, ResampledT(0.2))
    assert verdict.standing("ettala") == "ruled out" and gap.low < verdict.expected["ettala"] < gap.estimate


def test_the_opening_quotes_the_table_with_units_and_names_the_equal_options(assessment):
    table, verdict = page.comparison(assessment).set_index("option"), assessment.verdict()
    stakes, sure = wording.reasons(assessment)
    quoted = re.findall(r"([\d.]+) points \([\d.]+%\) for ([a-z -]+?)(?=,| and |\.)", stakes)
    assert len(quoted) > 1 and all(table["expected difference"][title] == f"+{figure}" for figure, title in quoted)
    assert f"it is {table['Brier × 100'][TITLES[verdict.choice]]} points" in stakes
    assert re.search(r"expect to lose [\d.]+ points \([\d.]+%\)", sure)
    equal = list(table.index[table["standing"].isin(["recommended", "as good as equal"])])
    assert len(equal) > 1 and f"of each other: {wording.listed(equal)}." in wording.answer(verdict)


@given(st.integers(0, 10**6), st.floats(1e-4, 0.1))
def test_there_is_always_an_answer_and_it_is_the_same_in_any_unit(seed, noise):
    random = np.random.RandomState(seed)
    losses = {option: random.normal(random.uniform(0.1, 0.2), noise, 20) for option in TITLES}
    verdict, other = (decide({key: unit * own for key, own in losses.items()}, ResampledT(0.2)) for unit in (1, 1000))
    assert verdict.choice == other.choice in verdict.remaining
    assert min(verdict.expected.values()) == 0 <= verdict.regret


@pytest.mark.parametrize("seed", range(3))
def test_known_truth(seed, cohorts):
    few = at_full_size(hospital(40, ALIKE, seed)[0], cohorts).verdict()
    assert few.choice != "alone"
    unlike = at_full_size(hospital(3000, OTHER_SLOPES, seed)[0], cohorts).verdict()
    assert set(unlike.remaining) <= {"alone", "borrow", "personalize"}


def test_a_large_hospital_like_the_others_need_not_join(cohorts):
    assert at_full_size(hospital(3000, ALIKE, 0)[0], cohorts).verdict().equals[0] == "free-ride"


# In a split, joining takes the others' quadratic for their loss.
@pytest.mark.parametrize(("option", "room"), [("alone", 1e-7), ("free-ride", 1e-7), ("join", 1e-4)])
def test_scores_and_coefficients_equal_scikit_learn(option, room, assessment):
    x, y = assessment.tables[HOSPITAL], assessment.targets[HOSPITAL]
    theirs = [(assessment.tables[silo], assessment.targets[silo]) for silo in assessment.cohorts]

    def library(rows):
        parts = {"alone": [(x[rows], y[rows])], "free-ride": theirs, "join": [(x[rows], y[rows]), *theirs]}[option]
        return exact_fit(*map(np.concatenate, zip(*parts, strict=True)))

    number = np.random.RandomState(1234).randint(0, 10_000_000)
    train, test = train_test_split(np.arange(len(y)), test_size=0.2, stratify=0 * y, random_state=number)
    predicted = library(train).predict_proba(x[test])[:, 1]
    assert assessment.scores(option, "brier")[0] == pytest.approx(brier_score_loss(y[test], predicted), abs=room)
    assert assessment.scores(option, "auc")[0] == pytest.approx(roc_auc_score(y[test], predicted), abs=30 * room)
    expected = library(slice(None)).predict_proba(x)[:, 1]
    np.testing.assert_allclose(risks(assessment, option, assessment.patients), expected, atol=1e-6)


@pytest.mark.parametrize("between", ["borrow", "personalize"])
def test_a_shrunken_model_lies_between_joining_and_training_alone(between, assessment):
    patients = assessment.patients
    errors = [
        brier_score_loss(patients["label"], risks(assessment, one, patients)) for one in ("alone", between, "join")
    ]
    assert errors[0] < errors[1] < errors[2]


@pytest.mark.parametrize("option", ["alone", "borrow", "personalize"])
def test_risk_never_falls_as_pirads_rises(option, cohorts):
    patients = hospital(3000, ALIKE, 1)[0]
    patients.loc[patients["pirads"] == 3, "label"] = 0
    assessment = Assessment(patients, cohorts, 0)
    assert fitted(assessment, option).loc["pirads_3", ""] < 0
    steps = np.diff([0, *coefficients(assessment, option).set_index("term")["coefficient"].filter(like="pirads")])
    assert steps[0] == 0 < steps[1:].min()


@pytest.mark.parametrize("option", ["free-ride", "ettala", "noh"])
def test_the_written_formula_gives_the_scored_risks(option, assessment):
    model, expected = coefficients(assessment, option), assessment.held_out_outputs[option]
    for row in range(1, 30):
        _, psa, volume, pirads, _ = patient = assessment.patients.iloc[row]
        terms = {"intercept": 1, **patient, **{f"pirads_{score}": pirads == score for score in (3, 4, 5)}}
        terms |= {"log_psa": np.log(psa), "log_volume": np.log(volume), "suspicion": 0 if pirads <= 2 else pirads - 1}
        terms["density"] = 1 + sum(edge < psa / volume for edge in (0.06, 0.09, 0.14, 0.19, 0.24))
        for term, _, formula in model[model["term"].str.contains("spline")].itertuples(index=False):
            terms[term] = eval(formula.replace("^", "**"), {"psa": psa})
        assert model["term"].map(terms) @ model["coefficient"] == pytest.approx(expected[row], abs=1e-8)


def test_held_out_risks_do_not_depend_on_the_patients_own_label(cohorts):
    patients = hospital(60, ALIKE, 0)[0]
    changed = patients.copy()
    changed.loc[7, "label"] ^= 1
    before, after = (Assessment(frame, cohorts, 1).held_out_outputs["personalize"] for frame in (patients, changed))
    assert before[7] == pytest.approx(after[7], abs=1e-9)
    assert before[8] != pytest.approx(after[8], abs=1e-3)


def test_the_stated_crossing_lies_between_the_sizes_that_bracket_it(cohorts):
    assessment = Assessment(hospital(1000, LOWER_RISK, 0)[0], cohorts, cohorts.seed)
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
    found = calibration_groups(Binary(), np.random.RandomState(seed).normal(3 * labels), labels, MIN_GROUP)
    found = pd.DataFrame(found, columns=["patients", "predicted", "observed", "error"])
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

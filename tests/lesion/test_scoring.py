import json
import math

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedbench.metrics.lesion import (
    CaseResult,
    Cohort,
    Extraction,
    Record,
    bootstrap,
    compare,
    read_metrics,
    score_case,
    score_cases,
    write_metrics,
)
from fedbench.utils.errors import FedbenchError


def line(*spans):
    volume = np.zeros((1, 1, 40), np.float32)
    for start, stop, value in spans:
        volume[..., start:stop] = value
    return volume


@pytest.mark.parametrize(
    ("lesions", "candidates", "records"),
    [
        ([(0, 10, 1)], [(0, 1, 0.5)], [(1, 0.5, 0.1)]),
        ([(0, 11, 1)], [(0, 1, 0.5)], [(1, 0, 0), (0, 0.5, 0)]),
        ([(0, 10, 1)], [(0, 3, 0.9), (4, 10, 0.1)], [(1, 0.1, 0.6)]),
        ([(0, 10, 1)], [(0, 4, 0.2), (6, 10, 0.9)], [(1, 0.2, 0.4)]),
        ([(0, 10, 1), (11, 16, 1)], [(0, 2, 0.3), (3, 14, 0.8)], [(1, 0.3, 0.2), (1, 0.8, 3 / 13)]),
        ([(0, 5, 2), (5, 10, 4)], [(0, 10, 1)], [(1, 1, 1)]),
    ],
)
def test_worked_examples(lesions, candidates, records):
    np.testing.assert_allclose(score_case(line(*candidates), line(*lesions)).records, records, atol=1e-7)


def test_extraction_ends_where_the_official_one_does_not():
    assert Extraction("dynamic-v2", factor=1)(line((0, 2, 0.9), (10, 30, 0.25))).max() == 0.25


@pytest.mark.parametrize(
    ("prediction", "mask", "words"),
    [
        (line((0, 3, np.nan)), line(), "NaN"),
        (line((0, 3, np.inf)), line(), "infinite"),
        (line((0, 3, -1)), line(), "negative"),
        (line((0, 3, 0.2), (3, 5, 0.4)), line(), "probability map"),
        (line()[..., :30], line(), "shape"),
        (line()[0], line()[0], "3-D"),
        (line().astype(complex), line(), "real numbers"),
        (line(), line((0, 3, 0.9)), "fractional"),
        (line(), line((0, 3, np.nan)), "NaN"),
    ],
)
def test_bad_volumes_are_refused_by_name(prediction, mask, words):
    with pytest.raises(FedbenchError, match=f"^patient7: .*{words}"):
        score_cases([("patient7", prediction, mask)])


def test_nan_is_refused_before_extraction_can_hide_it():
    with pytest.raises(FedbenchError, match=r"^a: .*NaN"):
        score_cases([("a", line((0, 1, np.nan)), line())], Extraction("dynamic"))


def test_a_repeated_case_is_refused():
    with pytest.raises(FedbenchError, match="a is given twice"):
        score_cases([("a", line(), line())] * 2)


def test_a_grey_background_gets_a_warning(caplog):
    score_case(line((0, 40, 0.5)), line(), case="a")
    assert "a: one candidate fills most of the volume" in caplog.text


def test_one_class_is_undefined_with_a_reason_and_strict_json(tmp_path):
    cohort = score_cases([("a", line((0, 5, 1)), line((0, 5, 1)))])
    assert math.isnan(cohort.score)
    assert cohort.ap == 1
    assert math.isnan(bootstrap(cohort, 20).auroc[0])
    write_metrics(tmp_path / "m.json", cohort)
    written = json.loads((tmp_path / "m.json").read_text(), parse_constant=pytest.fail)
    assert written["auroc"] is None
    assert written["undefined"]["auroc"] == "every case has a lesion"
    assert set(score_cases([("a", line(), line())]).undefined) == {"auroc", "ap", "score"}


@pytest.mark.parametrize(
    ("key", "value"),
    [("case_pred", {}), ("case_pred", {"a": "NaN"}), ("lesion_weight", {"a": []}), ("case_target", {"a": 2})],
)
def test_a_damaged_metrics_file_names_the_case(tmp_path, key, value):
    path = tmp_path / "m.json"
    write_metrics(path, score_cases([("a", line((0, 5, 1)), line())]))
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(FedbenchError, match="case a"):
        read_metrics(path)


def simulated(seed, skill=1.0, size=120):
    """One candidate a case. The first third of the cases are positive."""
    truth = np.arange(size) < size / 3
    confidence = np.exp(np.random.default_rng(seed).normal(skill * truth))
    results = (CaseResult((Record(int(t), c, 0.5 * t),), c, bool(t)) for t, c in zip(truth, confidence, strict=True))
    return Cohort({f"{10000 + number}_1000000": result for number, result in enumerate(results)})


def test_intervals_agree_with_a_plain_bootstrap():
    cohort = simulated(0)
    truth, confidence = np.transpose([(case.positive, case.confidence) for case in cohort.cases.values()])
    draws = np.random.default_rng(3).integers(120, size=(100, 120))
    expected = np.percentile([roc_auc_score(truth[draw], confidence[draw]) for draw in draws], [2.5, 97.5])
    assert bootstrap(cohort, 100, seed=3).auroc == pytest.approx(expected)


def test_copies_of_a_patients_study_do_not_narrow_the_interval():
    cohort = simulated(0)
    copied = Cohort({f"{name[:-1]}{copy}": case for name, case in cohort.cases.items() for copy in range(4)})
    assert bootstrap(copied).score == pytest.approx(bootstrap(cohort).score)
    by_case = bootstrap(copied, patients={name: name for name in copied.cases})
    assert np.ptp(by_case.score) < 0.6 * np.ptp(bootstrap(cohort).score)


def test_the_paired_test_finds_a_better_model_and_keeps_its_level():
    better = compare(simulated(0, skill=3), simulated(1), 500)["score"]
    assert 0 < better.low < better.value < better.high
    assert better.p_value < 0.01
    assert compare(simulated(0), simulated(0), 100)["score"].p_value == 1
    alike = [compare(simulated(seed), simulated(1000 + seed), 200)["score"].p_value for seed in range(200)]
    assert 0.01 <= np.mean(np.less(alike, 0.05)) <= 0.09


def test_the_paired_test_needs_the_same_cases():
    with pytest.raises(FedbenchError, match="10120_1000000"):
        compare(simulated(0), simulated(0, size=121))

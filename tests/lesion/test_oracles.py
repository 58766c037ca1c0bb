"""The same answers as picai_eval and Report-Guided-Annotation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from fedbench.datasets.picai import read_volume
from fedbench.metrics.lesion import Extraction, Matching, read_metrics, score_case, score_cases, write_metrics
from fedbench.metrics.lesion.regions import connect

picai_eval = pytest.importorskip("picai_eval")
annotation = pytest.importorskip("report_guided_annotation")

MODES = ["dynamic-fast", "dynamic", "dynamic-v2", 0.25]


def boxes(random, count, values, shape=(4, 18, 18)):
    volume = np.zeros(shape, np.float32)
    for _ in range(count):
        corner = random.integers(0, shape)
        volume[tuple(map(slice, corner, corner + random.integers(1, (4, 8, 8))))] = random.choice(values)
    return volume


def random_case(seed):
    """Touching lesions of several grades; candidates that tie, merge lesions, or split one."""
    random = np.random.default_rng(seed)
    mask = boxes(random, random.integers(0, 5), [2, 3, 5]).astype(np.int32)
    shape = (np.roll(mask, random.integers(-2, 3), axis=1) + boxes(random, random.integers(0, 3), [1])) > 0
    shape[:, :, random.integers(18, size=3)] = False
    numbers, count = ndimage.label(shape, np.ones((3, 3, 3)))
    return np.r_[0, random.choice([0.2, 0.5, 0.7, 0.9], count)].astype(np.float32)[numbers], mask


def in_order(records):
    """Hits and misses have a fixed order, and false positives none."""
    ordered = [tuple(row) for row in records if row[0]] + sorted(tuple(row) for row in records if not row[0])
    return np.reshape(ordered, (-1, 3))


@settings(max_examples=200)
@given(arrays(bool, array_shapes(min_dims=3, max_dims=3, max_side=7)))
def test_regions_are_numbered_as_scipy_numbers_them(volume):
    expected, count = ndimage.label(volume, np.ones((3, 3, 3)))
    regions = connect(np.flatnonzero(volume), volume.shape)
    assert regions.numbers.tolist() == (expected[volume] - 1).tolist()
    assert regions.sizes.tolist() == np.bincount(expected.ravel(), minlength=count + 1)[1:].tolist()


@pytest.mark.parametrize("density", [0.03, 0.1, 0.2])
def test_regions_of_tangled_noise(density):
    volume = np.random.default_rng(0).random((9, 31, 23)) < density
    expected, _ = ndimage.label(volume, np.ones((3, 3, 3)))
    assert np.array_equal(connect(np.flatnonzero(volume), volume.shape).numbers + 1, expected[volume])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (Matching(), {}),
        (
            Matching(0.3, "dsc", "bayesian"),
            {"min_overlap": 0.3, "overlap_func": "DSC", "case_confidence_func": "bayesian"},
        ),
        (Matching(ignore_extra_candidates=False), {"allow_unmatched_candidates_with_minimal_overlap": False}),
        (Matching(0), {"min_overlap": 0}),
    ],
)
def test_records_of_random_volumes(ours, theirs):
    for seed in range(200):
        detections, mask = random_case(seed)
        records, confidence, *_ = picai_eval.eval.evaluate_case(detections, mask, **theirs)
        result = score_case(detections, mask, ours)
        np.testing.assert_allclose(in_order(result.records), in_order(records), atol=1e-8, rtol=0, err_msg=str(seed))
        assert result.confidence == pytest.approx(confidence, abs=1e-12)


@pytest.fixture(scope="module")
def weighted_pair():
    cases = {f"case{seed:03}": random_case(seed) for seed in range(80)}
    weights = np.random.default_rng(1).uniform(0.2, 3, len(cases)).tolist()
    detections, masks = zip(*cases.values(), strict=True)
    theirs = picai_eval.evaluate(detections, masks, weights, list(cases), num_parallel_calls=1, verbose=0)
    ours = score_cases((name, *pair) for name, pair in cases.items()).weighted(dict(zip(cases, weights, strict=True)))
    return ours, theirs


def test_weighted_figures_and_curves(weighted_pair):
    ours, theirs = weighted_pair
    assert min(map(ours.count, ["hit", "miss", "false positive"])) > 10
    assert (ours.auroc, ours.ap, ours.score) == pytest.approx((theirs.auroc, theirs.AP, theirs.score), abs=1e-12)
    assert np.trapezoid(ours.roc().y, ours.roc().x) == pytest.approx(theirs.auroc)
    np.testing.assert_allclose(ours.precision_recall().x, theirs.recall[:0:-1])
    np.testing.assert_allclose(ours.precision_recall().y, theirs.precision[:0:-1])
    np.testing.assert_allclose(ours.froc().x[1:], theirs.lesion_FPR[:-1], rtol=1e-6)
    np.testing.assert_allclose(ours.froc().y[1:], theirs.lesion_TPR[:-1], rtol=1e-6)
    assert ours.sensitivity_at(0.5) == pytest.approx(theirs.lesion_TPR_at_FPR(0.5))


@pytest.mark.parametrize("save", ["save", "save_minimal", "save_full"])
def test_each_reads_the_others_metrics_file(weighted_pair, tmp_path, save):
    ours, theirs = weighted_pair
    getattr(theirs, save)(tmp_path / "theirs.json")
    write_metrics(tmp_path / "ours.json", ours)
    assert read_metrics(tmp_path / "theirs.json").score == pytest.approx(theirs.score)
    assert picai_eval.Metrics(tmp_path / "ours.json").score == pytest.approx(ours.score)
    assert read_metrics(tmp_path / "ours.json") == ours


def test_the_last_froc_point_is_kept_on_purpose():
    mask = np.ones((1, 1, 3)) * [1, 0, 1]
    detections = mask * [0.9, 0, 0.8]
    assert picai_eval.evaluate([detections], [mask], verbose=0).lesion_TPR_at_FPR(1) == 0.5
    assert score_cases([("a", detections, mask)]).sensitivity_at(1) == 1


@pytest.mark.parametrize("mode", MODES)
def test_extraction_from_random_volumes(mode):
    for seed in range(60):
        random = np.random.default_rng(seed)
        volume = boxes(random, 14, [0.004, 0.01, 0.1, 0.25, 0.4, 0.625, 1])
        if seed % 2:
            volume = ndimage.gaussian_filter(volume, 0.6) + random.normal(0, 0.002, volume.shape)
        volume = volume.astype([np.float32, np.float64, np.float16][seed % 3])
        size, count, decimals, apart = [(10, 5, None, True), (3, 3, 1, True), (0, 8, None, False)][seed // 20]
        expected = annotation.extract_lesion_candidates(volume, mode, size, count, 2.5, decimals, apart)[0]
        found = Extraction(mode, size, count, 2.5, decimals, apart)(volume)
        np.testing.assert_array_equal(found, expected, err_msg=str(seed), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_real_network_outputs(samples, mode):
    from fedbench import datasets

    studies = {study.case: study for study in datasets.load("picai").studies}
    for path in [*sorted((samples / "softmax").iterdir()), samples / "bright_speck.mha"]:
        # The oracle's time goes with the volume, so the margins are cut off. perf/lesions.py compares whole volumes.
        middle = np.s_[:, 130:250, 130:250] if path.parent.name == "softmax" else np.s_[:, 64:192, 64:192]
        volume = read_volume(path)[0][middle]
        found = Extraction(mode)(volume)
        np.testing.assert_array_equal(found, annotation.extract_lesion_candidates(volume, mode)[0])
        if study := studies.get(path.name.removesuffix(".nii.gz")):
            mask = study.read_mask()[0][middle]
            expected = picai_eval.eval.evaluate_case(found, mask)[0]
            np.testing.assert_allclose(in_order(score_case(found, mask).records), in_order(expected), atol=1e-8)


@pytest.mark.parametrize(("mode", "count"), [("dynamic-v2", 5), ("dynamic", 2), ("dynamic-fast", 1)])
def test_a_bright_speck_separates_the_modes(samples, mode, count):
    confidences = np.unique(Extraction(mode)(read_volume(samples / "bright_speck.mha")[0]))[:0:-1]
    assert confidences == pytest.approx([2.98825, 0.58256, 0.23401, 0.11060, 0.06824][:count], abs=1e-5)

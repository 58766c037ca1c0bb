"""The real marksheet, folds and masks. perf/lesions.py --every 1 compares all the masks, which takes too long here."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from fedbench import datasets
from fedbench.api.score_lesions import score_lesions
from fedbench.datasets.picai import preprocess, public, read_volume
from fedbench.datasets.scans.volumes import resample
from fedbench.utils.errors import FedbenchError

pytest.importorskip("SimpleITK")

COARSE = ["10408_1000415", "10459_1000467"]


@pytest.fixture(scope="module")
def picai(mirror):
    return datasets.load("picai")


@pytest.fixture(scope="module")
def bosma(picai):
    return public.labels_folder() / public.BOSMA22A_MASKS


def test_counts(picai):
    counts = picai.summary()[["cases", "patients", "positive"]].T.to_dict("list")
    assert counts == {"RUMC": [800, 792, 236], "ZGT": [350, 346, 80], "PCNN": [350, 338, 109]}
    assert {silo: [len(picai.select(silo, fold=fold)) for fold in range(5)] for silo in picai} == {
        "RUMC": [155, 165, 162, 168, 150],
        "ZGT": [76, 70, 73, 66, 65],
        "PCNN": [69, 63, 67, 70, 81],
    }
    assert len({(study.patient, study.fold) for study in picai.studies}) == 792 + 346 + 338
    assert sum(study.mask.parent.name == "Pooch25" for study in picai.studies) == 205


def test_ai_masks_are_recorded_and_empty_ones_named(picai, bosma, caplog):
    older = datasets.load("picai", masks="expert+ai")
    assert older.digest() != picai.digest()
    assert sum(study.mask.parent == bosma for study in older.studies) == 205 - 17
    for case in public.EMPTY_AI_MASKS:
        assert case in caplog.text
        assert not read_volume(bosma / f"{case}.nii.gz")[0].any()


def test_masks_score_as_in_picai_eval(picai, bosma, reference):
    expected = pd.read_csv(reference / "picai" / "bosma22a_vs_expert.csv", index_col="case")
    # One case of each pattern of lesions, hits and false positives, and two empty masks with a tilted header.
    cases = [*expected.drop_duplicates().index, "10161_1000164", "10489_1000497"]
    scores = score_lesions(bosma, bosma.parents[1] / "human_expert", cases=cases, draws=10)
    assert set(scores.by_centre) == set(picai)
    for name, row in expected.reindex(cases, fill_value=0).iterrows():
        case = scores.cohort.cases[name]
        assert [case.count("hit") + case.count("miss"), case.count("hit"), case.count("false positive")] == list(row)


def test_the_two_coarse_masks_are_refused_or_aligned_by_position(picai, bosma):
    with pytest.raises(FedbenchError, match=rf"(?s){COARSE[0]}.*not on the grid.*{COARSE[1]}"):
        score_lesions(bosma, picai, cases=COARSE)
    assert score_lesions(bosma, picai, cases=COARSE, align="position").cohort.count("hit") == 2
    for study in (study for study in picai.studies if study.case in COARSE):
        (mask, coarse), fine = study.read_mask(), read_volume(bosma / study.mask.name)[1]
        moved = resample(mask, coarse, fine, nearest=True)
        centres = [grid.positions(np.argwhere(m).mean(axis=0)[::-1]) for m, grid in ((mask, coarse), (moved, fine))]
        assert centres[1] == pytest.approx(centres[0], abs=0.3)


def test_the_real_lesion_is_dark_on_adc_and_bright_on_hbv(picai, samples):
    studies = datasets.load("picai", images=samples / "bpmri")
    studies = studies.only(study for study in studies.studies if study.scans)
    prepared = preprocess(studies)
    assert not prepared["10795_1000811"].mask.any()
    volume = prepared["11373_1001396"]
    assert volume.image.shape == (3, 20, 256, 256)
    lesion = volume.mask > 0
    rim = ndimage.binary_dilation(lesion, np.ones((1, 3, 3)), iterations=8) & ~lesion
    _, adc, hbv = volume.image[:, lesion].mean(axis=1) - volume.image[:, rim].mean(axis=1)
    assert adc < -0.2 < 0.2 < hbv
    assert np.array_equal(volume.restore(volume.mask, nearest=True), studies.studies[1].read_mask()[0])

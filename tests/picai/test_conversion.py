"""A volume gives the same result in any format, and whichever library saved it."""

from dataclasses import replace

import numpy as np
import pytest

from fedbench.api.score_lesions import score_lesions
from fedbench.datasets.picai import Grid, Preprocessing, Study, find_scans, preprocess_study, read_volume
from fedbench.metrics.lesion import Extraction, score_case
from fedbench.utils.errors import FedbenchError

sitk = pytest.importorskip("SimpleITK")

NOISE = np.random.default_rng(0).random((8, 40, 30), np.float32)
GRID = Grid(NOISE.shape, (0.5, 0.6, 3.0), (1.0, -20.0, 3.0), (1, 0, 0, 0, 0.8, 0.6, 0, -0.6, 0.8))
OTHER_FORMAT = {"mha": "nii.gz", "nii.gz": "mha"}


def convert(path, folder, extension=None, compressed=True):
    """As users do it, which copies the source's header fields into the new file."""
    name, _, ending = path.name.partition(".")
    folder.mkdir(exist_ok=True)
    converted = folder / f"{name}.{extension or OTHER_FORMAT[ending]}"
    sitk.WriteImage(sitk.ReadImage(path), converted, compressed)
    return converted


def there_and_back(paths, folder):
    there = [convert(path, folder / "there") for path in paths]
    return there, [convert(path, folder / "back") for path in there]


@pytest.fixture
def nifti(tmp_path):
    sitk.WriteImage(GRID.image(NOISE), tmp_path / "a.nii.gz")
    return tmp_path / "a.nii.gz"


@pytest.mark.parametrize("extension", ["mha", "mhd", "nrrd", "nii"])
@pytest.mark.parametrize("compressed", [True, False])
def test_a_file_converted_from_nifti_is_read(nifti, tmp_path, extension, compressed):
    array, grid = read_volume(convert(nifti, tmp_path / "converted", extension, compressed))
    assert np.array_equal(array, NOISE)
    assert grid.differences(GRID) == []


@pytest.mark.parametrize("compressed", [True, False])
@pytest.mark.parametrize("lost_bytes", [1, 20, 10_000])
def test_a_converted_file_that_was_cut_short_is_refused(nifti, tmp_path, compressed, lost_bytes):
    path = convert(nifti, tmp_path / "converted", "mha", compressed)
    assert b"vox_offset" in path.read_bytes()
    path.write_bytes(path.read_bytes()[:-lost_bytes])
    with pytest.raises(FedbenchError, match=r"a\.mha is damaged"):
        read_volume(path)


def check_scans_survive_conversion(studies, settings, folder):
    there_and_back([path for scans in studies.values() for path in scans], folder)
    for copies in (find_scans(folder / "there"), find_scans(folder / "back")):
        assert copies.keys() == studies.keys()
        for case, scans in studies.items():
            original, converted = preprocess_study(scans, settings), preprocess_study(copies[case], settings)
            assert converted.grid.differences(original.grid) == []
            # NIfTI holds positions in single precision. The unit is a channel's standard deviation.
            np.testing.assert_allclose(converted.image, original.image, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_phantom_scans_survive_conversion(phantoms, tmp_path):
    studies = {study.case: study.scans for study in phantoms.studies}
    check_scans_survive_conversion(studies, phantoms.preprocessing, tmp_path)


@pytest.mark.parametrize(("slices", "slice_mm"), [(19, 4.50000003), (21, 3.50000002), (25, 3.3)])
def test_a_scan_that_ends_on_half_a_slice_survives_conversion(tmp_path, slices, slice_mm):
    scan = np.random.default_rng(0).random((slices, 8, 8), np.float32)
    for channel in ("t2w", "adc", "hbv"):
        sitk.WriteImage(Grid(scan.shape, (0.5, 0.5, slice_mm)).image(scan), tmp_path / f"a_{channel}.mha")
    check_scans_survive_conversion(find_scans(tmp_path), Preprocessing((20, 8, 8)), tmp_path)


@pytest.mark.slow
def test_real_scans_survive_conversion(samples, tmp_path):
    studies = find_scans(samples / "bpmri")
    assert studies
    check_scans_survive_conversion(studies, Preprocessing(), tmp_path)


@pytest.mark.slow
def test_real_maps_survive_conversion(samples, tmp_path):
    maps = [*(samples / "softmax").iterdir(), samples / "bright_speck.mha"]
    for folder in ("original", "masks"):
        (tmp_path / folder).mkdir()
    for path in maps:
        (tmp_path / "original" / path.name).write_bytes(path.read_bytes())
        image = sitk.ReadImage(path)
        mask = image > 0.5 * float(sitk.GetArrayViewFromImage(image).max())
        sitk.WriteImage(mask, tmp_path / "masks" / path.name, True, 1)
    there_and_back(maps, tmp_path)
    original, there, back = (
        score_lesions(tmp_path / folder, tmp_path / "masks", extraction=Extraction("dynamic-v2")).cohort
        for folder in ("original", "there", "back")
    )
    assert len(original.cases) == len(maps)
    assert original.count("hit") > 0
    assert original.cases == there.cases == back.cases


def touch(folder, *names):
    for name in names:
        (folder / name).touch()
    return tuple(folder / name for name in names)


def test_a_scan_is_preferred_to_its_nifti_copy(tmp_path):
    scans = touch(tmp_path, "a_t2w.mha", "a_adc.mha", "a_hbv.nii")
    touch(tmp_path, "a_t2w.nii.gz", "a_adc.nii")
    assert find_scans(tmp_path) == {"a": scans}


def test_a_lone_nifti_file_is_named_and_left_out(tmp_path, caplog):
    scans = touch(tmp_path, "a_t2w.mha", "a_adc.mha", "a_hbv.mha")
    touch(tmp_path, "a_gland_t2w.nii.gz")
    assert find_scans(tmp_path) == {"a": scans}
    assert "a_gland_t2w.nii.gz is left out" in caplog.text


def graded(*grades):
    mask = np.zeros((4, 24, 24))
    for number, grade in enumerate(grades):
        mask[1:3, 4:10, 6 * number : 6 * number + 4] = grade
    return mask


@pytest.mark.parametrize(
    ("stored_as", "grades", "background"),
    [("int16", (2, 4), 0), ("int16", (3, 4), 0), ("uint8", (1, 2, 4), 0), ("int16", (2, 3), 3e-5)],
)
def test_a_mask_that_nibabel_scaled_is_rounded(tmp_path, stored_as, grades, background):
    nibabel = pytest.importorskip("nibabel")
    mask = graded(*grades)
    path = tmp_path / "a_label.nii.gz"
    nibabel.save(nibabel.Nifti1Image(np.maximum(mask, background).T, np.eye(4), dtype=stored_as), path)
    assert not np.array_equal(read_volume(path)[0], mask)
    np.save(tmp_path / "a_detection_map.npy", graded(0.5))
    records = score_lesions(tmp_path).cohort.cases["a"].records
    assert records == ((1, 0.5, 1), *[(1, 0, 0)] * (len(grades) - 1))
    study = Study("a", "a", "RUMC", True, 0, path)
    for saved in (study, replace(study, mask=convert(path, tmp_path / "converted"))):
        assert np.array_equal(saved.read_mask()[0], mask > 0)


@pytest.mark.parametrize("value", [0.98, 0.02, 2.5, -1, np.nan, np.inf])
def test_a_mask_that_is_not_of_grades_is_refused(value):
    with pytest.raises(FedbenchError, match="negative or fractional"):
        score_case(graded(0.5), graded(2, value))

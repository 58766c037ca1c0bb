"""A scan is a thing in space: its axis order and file format change nothing. SimpleITK reorders the files here."""

import itertools
import json
from dataclasses import astuple, replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import fedbench
from fedbench.datasets.picai import Grid, Preprocessing, preprocess, preprocess_study, read_volume, write_volume
from fedbench.datasets.scans.named_files import CHANNELS, SCAN_EXTENSIONS
from fedbench.datasets.scans.volumes import resample
from fedbench.utils.errors import FedbenchError

sitk = pytest.importorskip("SimpleITK")

CODES = ["".join(code) for axes in itertools.permutations(["LR", "PA", "SI"]) for code in itertools.product(*axes)]
SETTINGS = Preprocessing((4, 9, 10), (3.0, 2.0, 2.0))


def random_study(random):
    """Tilted scans of odd and even sizes, so that a crop from the wrong end lands half a voxel away."""
    tilt = tuple(Rotation.from_rotvec(random.uniform(-0.3, 0.3, 3)).as_matrix().ravel())
    slices, middle, scans = int(random.integers(5, 9)), random.uniform(-50, 50, 3), []
    thickness = random.uniform(3, 4)
    for pixel in random.uniform(1, 2, 3):
        grid = Grid((slices, *map(int, random.integers(34, 40, 2) / pixel)), (pixel, pixel, thickness), direction=tilt)
        grid = replace(grid, origin=tuple(middle - grid.positions((np.array(grid.shape[::-1]) - 1) / 2)))
        scans.append((random.uniform(1, 999, grid.shape).astype(np.float32), grid))
    return scans


def store(folder, case, scans, codes, endings):
    paths = [folder / f"{case}_{channel}{ending}" for channel, ending in zip(CHANNELS, endings, strict=True)]
    for path, (voxels, grid), code in zip(paths, scans, codes, strict=True):
        sitk.WriteImage(sitk.DICOMOrient(grid.image(voxels), code), path)
    return paths


@pytest.mark.slow
@pytest.mark.parametrize("ending", SCAN_EXTENSIONS)
def test_all_48_orientations_give_one_crop_and_the_way_back(tmp_path, ending):
    random = np.random.default_rng(SCAN_EXTENSIONS.index(ending))
    for code in CODES:
        scans = random_study(random)
        # Off the middle, where a point may lie on the border of two voxels, and a header's last digit would choose.
        mask = (scans[0][0] > 500).view(np.uint8), replace(scans[0][1], origin=tuple(np.add(scans[0][1].origin, 0.3)))
        usual = preprocess_study(store(tmp_path, "a", scans, ["LPS"] * 3, [".mha"] * 3), SETTINGS, mask)
        paths = store(
            tmp_path, code, scans, [code, *random.choice(CODES, 2)], [ending, *random.choice(SCAN_EXTENSIONS, 2)]
        )
        turned = sitk.DICOMOrient(mask[1].image(mask[0]), random.choice(CODES))
        other = preprocess_study(paths, SETTINGS, (sitk.GetArrayFromImage(turned), Grid.of(turned)))
        assert other.grid.differences(usual.grid) == []
        # NIfTI keeps positions in single precision.
        np.testing.assert_allclose(other.image, usual.image, atol=1e-3)
        np.testing.assert_array_equal(other.mask, usual.mask)
        assert other.original_grid == read_volume(paths[0])[1]
        back = sitk.DICOMOrient(other.original_grid.image(other.restore(usual.image[0])), "LPS")
        np.testing.assert_allclose(sitk.GetArrayFromImage(back), usual.restore(usual.image[0]), atol=1e-3)


def test_a_point_between_two_voxels_goes_the_same_way_in_every_orientation():
    labels, grid = np.arange(64, dtype=np.uint8).reshape(4, 4, 4), Grid((4, 4, 4), (1.0, 1.0, 1.0))
    coarse = Grid((2, 2, 2), (2.0, 2.0, 2.0), (0.5, 0.5, 0.5))
    for turned in (sitk.DICOMOrient(grid.image(labels), code) for code in CODES):
        found = resample(sitk.GetArrayFromImage(turned), Grid.of(turned), coarse, nearest=True)
        np.testing.assert_array_equal(found, labels[1::2, 1::2, 1::2])


def test_predictions_agree_in_space_and_lie_on_each_inputs_grid(saved_model, tmp_path):
    random, codes = np.random.default_rng(0), ["LPS", "RAS", "PIR", "SLA", "AIL"]
    scans = random_study(random)
    inputs = [
        store(tmp_path, code, scans, [code] * 3, [ending] * 3)[0]
        for code, ending in zip(codes, SCAN_EXTENSIONS, strict=True)
    ]
    fedbench.predict(saved_model, tmp_path, tmp_path / "out", probabilities=True)
    for pattern in ("probabilities/{}.mha", "{}_detection_map.mha"):
        images = [sitk.ReadImage(tmp_path / "out" / pattern.format(code)) for code in codes]
        usual = sitk.GetArrayFromImage(images[0])
        assert np.ptp(usual) > 0.1
        for image, path in zip(images, inputs, strict=True):
            assert Grid.of(image).differences(read_volume(path)[1]) == []
            # In bfloat16, the headers' last digits can round an activation the other way.
            assert (abs(sitk.GetArrayFromImage(sitk.DICOMOrient(image, "LPS")) - usual) < 0.02).mean() > 0.99


def test_a_cached_crop_in_its_files_axis_order_is_made_again(phantoms, no_data):
    study = phantoms.studies[0]
    prepared = preprocess(phantoms.only([study]))
    right = prepared[study.case]
    turned = sitk.DICOMOrient(right.grid.image(right.mask), "RAS")
    grids = json.dumps([astuple(Grid.of(turned)), astuple(right.original_grid)])
    np.savez(prepared.path_of(study), image=right.image[..., ::-1, ::-1], mask=right.mask, grids=grids)
    np.testing.assert_array_equal(preprocess(phantoms.only([study]))[study.case].image, right.image)


def only_four_slices(voxels, grid):
    return voxels[8:12], replace(grid, shape=(4, 16, 16), origin=(0, 0, 24))


@pytest.mark.parametrize(
    ("channel", "spoil", "message"),
    [
        ("adc", only_four_slices, "a_adc.mha covers only 20%"),
        ("t2w", only_four_slices, "a_t2w.mha covers only 20%"),
        ("hbv", lambda voxels, grid: (voxels * (np.arange(20) < 12)[:, None, None], grid), "a_hbv.mha covers only 60%"),
        ("adc", lambda voxels, grid: (voxels[::5], Grid((4, 16, 16), (2, 2, 15))), "slices 15 mm apart"),
        ("t2w", lambda voxels, grid: (voxels, replace(grid, spacing=(3, 0.5, 0.5))), "sagittal or coronal"),
    ],
)
def test_a_volume_that_misses_the_gland_is_refused(tmp_path, channel, spoil, message):
    scan = np.random.default_rng(0).uniform(1, 9, (20, 16, 16)), Grid((20, 16, 16), (2.0, 2.0, 3.0))
    for name in CHANNELS:
        write_volume(tmp_path / "in" / f"a_{name}.mha", *(spoil(*scan) if name == channel else scan))
    with pytest.raises(FedbenchError, match=message):
        fedbench.preprocess(tmp_path / "in", out=tmp_path / "out", shape=(4, 16, 16), spacing=(3, 2, 2))

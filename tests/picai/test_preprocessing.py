import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fedbench import datasets
from fedbench.datasets.picai import Grid, Preprocessing, preprocess, preprocess_study, read_volume, write_volume
from fedbench.datasets.picai.nnunet_raw import write_nnunet_raw
from fedbench.datasets.scans.preprocessing import target_grid
from fedbench.metrics.lesion import Extraction, score_cases
from fedbench.utils.errors import FedbenchError

pytest.importorskip("SimpleITK")

OBLIQUE = (1, 0, 0, 0, 0.8, 0.6, 0, -0.6, 0.8)


def centroid(mask, grid):
    return grid.positions(np.argwhere(mask).mean(axis=0)[::-1])


@given(st.tuples(*[st.integers(5, 60)] * 3), st.tuples(*[st.floats(0.25, 5)] * 3))
def test_the_target_is_centred_on_the_scan(shape, spacing):
    scan = Grid(shape, spacing, (5, -9, 2), OBLIQUE)
    target = target_grid(scan, Preprocessing())
    middles = [grid.positions((np.array(grid.shape[::-1]) - 1) / 2) for grid in (scan, target)]
    assert (np.abs(np.subtract(*middles) @ np.reshape(OBLIQUE, (3, 3))) <= np.divide(target.spacing, 2) + 1e-9).all()


def test_channels_and_mask_meet_by_position_and_a_prediction_finds_its_way_back(tmp_path):
    point = np.array([12.0, 22, 6])
    grids = [
        Grid((14, 80, 80), (0.4, 0.4, 2.0), (0, 0, 5), OBLIQUE),
        Grid((30, 30, 30), (1.5, 1.5, 1.5), (-8, 0, -15)),
        Grid((30, 30, 30), (1.5, 1.5, 1.5), (35, 40, -15), (-1, 0, 0, 0, -1, 0, 0, 0, 1)),
    ]
    balls = [
        np.linalg.norm(g.positions(np.indices(g.shape)[::-1].transpose(1, 2, 3, 0)) - point, axis=-1) < 5 for g in grids
    ]
    paths = [tmp_path / f"{number}.mha" for number in range(3)]
    for path, ball, grid in zip(paths, balls, grids, strict=True):
        write_volume(path, ball, grid)
    volume = preprocess_study(paths, Preprocessing((24, 30, 30), (1, 1, 1)), (balls[2].view(np.uint8), grids[2]))
    for channel in (*volume.image, volume.mask):
        assert centroid(channel > channel.max() / 2, volume.grid) == pytest.approx(point, abs=0.6)
    assert volume.image.mean(axis=(1, 2, 3)) == pytest.approx(0, abs=1e-4)
    assert volume.image.std(axis=(1, 2, 3)) == pytest.approx(1, abs=1e-4)
    assert centroid(volume.restore(volume.mask) > 0.5, grids[0]) == pytest.approx(point, abs=0.6)


def test_the_cache_is_reused_mended_and_independent_of_jobs(phantoms, no_data):
    few = phantoms.only(phantoms.studies[:4])
    prepared = preprocess(few, jobs=-1)
    paths = [prepared.path_of(study) for study in few.studies]
    written = paths[0].stat().st_mtime_ns
    paths[1].unlink()
    paths[2].write_bytes(paths[2].read_bytes()[:1000])
    again = pickle.loads(pickle.dumps(preprocess(few)))
    assert paths[0].stat().st_mtime_ns == written
    for study in few.studies:
        fresh = preprocess_study(study.scans, few.preprocessing, study.read_mask())
        assert np.array_equal(again[study.case].image, fresh.image)
        assert again[study.case].grid == fresh.grid
    assert preprocess(few, Preprocessing((8, 40, 40), (6, 2, 2)))[few.studies[0].case].mask.shape == (8, 40, 40)


@pytest.mark.parametrize(("fault", "words"), [("empty", "its mask is empty"), ("moved", "no lesion is left")])
def test_a_positive_case_is_never_made_negative(phantoms, tmp_path, caplog, fault, words):
    study, sound = [study for study in phantoms.studies if study.positive][:2]
    preprocess(phantoms.only([study]))
    mask, grid = read_volume(study.mask)
    spoilt = (mask * 0, grid) if fault == "empty" else (mask, replace(grid, origin=(500, 0, 0)))
    write_volume(tmp_path / study.mask.name, *spoilt)
    both = phantoms.only([replace(study, mask=tmp_path / study.mask.name), sound])
    with pytest.raises(FedbenchError, match=f"{study.case}.*{words}"):
        preprocess(both)
    assert list(preprocess(both, skip_faulty=True)) == [sound.case]
    assert study.case in caplog.text


def test_a_torch_dataset_takes_monai_transforms(phantoms):
    transforms = pytest.importorskip("monai.transforms")
    from torch.utils.data import DataLoader

    prepared, studies = preprocess(phantoms), phantoms.select("RUMC", fold=0, part="train")
    batch = next(iter(DataLoader(prepared.torch_dataset(studies, transforms.Flipd(["image", "label"], 2)), 2)))
    assert batch["image"].shape == (2, 3, 16, 32, 32)
    assert batch["label"].max() == 1
    assert np.array_equal(batch["label"][0, 0], prepared[batch["case"][0]].mask[..., ::-1])


def test_nnunet_reads_the_raw_layout(phantoms, tmp_path):
    reader = pytest.importorskip("nnunetv2.imageio.simpleitk_reader_writer").SimpleITKIO()
    prepared = preprocess(phantoms)
    root = write_nnunet_raw(prepared, tmp_path)["ZGT"]
    assert root.name == "Dataset502_ZGT_synthetic"
    assert json.loads((root / "dataset.json").read_text())["numTraining"] == len(list((root / "labelsTr").iterdir()))
    case = json.loads((root / "splits_final.json").read_text())[2]["val"][0]
    image, properties = reader.read_images(sorted(map(str, (root / "imagesTr").glob(f"{case}_000?.nii.gz"))))
    assert np.array_equal(image, prepared[case].image)
    assert properties["spacing"] == pytest.approx(prepared.settings.spacing)


def test_phantoms_follow_their_seed(phantoms, no_data):
    def voxels(studies):
        return read_volume(studies.studies[-1].scans[2])[0]

    again, other = (datasets.load("picai-phantom", cases=30, size=32, seed=seed, jobs=2) for seed in (0, 1))
    assert np.array_equal(voxels(again), voxels(phantoms))
    assert not np.array_equal(voxels(other), voxels(phantoms))
    assert other.digest() != again.digest() == phantoms.digest()


@pytest.fixture(scope="module")
def many():
    return datasets.load("picai-phantom", cases=150, size=32)


@pytest.mark.slow
def test_phantoms_have_picais_proportions_and_patient_disjoint_folds(many):
    assert many.summary()[["cases", "positive"]].to_numpy().tolist() == [[80, 24], [35, 8], [35, 11]]
    assert len({(study.patient, study.fold) for study in many.studies}) == many.summary().patients.sum() < 150
    assert all(any(study.positive for study in many.select(silo, fold=fold)) for silo in many for fold in range(5))


@pytest.mark.slow
def test_lesions_need_all_three_channels(many):
    volumes = dict(preprocess(many))
    z, y, x = np.ogrid[:16, :32, :32]
    gland = ((z - 7.5) / 5.5) ** 2 + ((y - 15.5) / 6.5) ** 2 + ((x - 15.5) / 8.5) ** 2 < 1

    def average_precision(channels):
        def suspicion(image):
            signs = ndimage.gaussian_filter(image * np.reshape([-1, -1, 1], (3, 1, 1, 1)), (0, 0, 0.5, 0.5))[channels]
            return (
                np.min([sign - np.quantile(sign[gland], 0.9 if len(channels) == 1 else 0.8) for sign in signs], axis=0)
                * gland
            )

        cases = ((case, suspicion(volume.image), volume.mask) for case, volume in volumes.items())
        return score_cases(cases, Extraction(0, min_voxels=3)).ap

    alone = max(average_precision([channel]) for channel in range(3))
    assert alone < 0.4
    assert average_precision([0, 1, 2]) > alone + 0.25

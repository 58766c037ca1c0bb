import shutil

import numpy as np
import pytest

import fedbench
from fedbench import FedbenchError
from fedbench.datasets.picai import Grid, find_scans, read_volume
from fedbench.datasets.picai.dicom import find_studies
from fedbench.datasets.picai.preprocessing import least_share_inside
from fedbench.learners.imaging import SMALL_PLAN, NnUNet, Recipe
from fedbench.randomness import Random

pydicom = pytest.importorskip("pydicom")
from tests.picai.dicom_files import IDENTIFYING, write_study  # noqa: E402


@pytest.fixture
def exported(tmp_path):
    random, turn = np.random.default_rng(0), (1, 0, 0, 0, 0.96, 0.28, 0, -0.28, 0.96)
    grid = Grid((6, 20, 24), (0.5, 0.7, 3.0), (-5.0, 8.0, 40.0), turn)
    scans = [(random.integers(0, 999, grid.shape).astype(np.uint16), grid) for _ in range(3)]
    return tmp_path / "study", scans, write_study(tmp_path / "study", *scans)


def test_the_three_series_are_found_ordered_and_rescaled_and_no_tag_reaches_the_output(exported, command, tmp_path):
    folder, scans, files = exported
    shutil.copy(files[4][0], folder / "copy.dcm")
    done = command("preprocess", folder, "--out", tmp_path / "out", "--shape", 4, 16, 16)
    assert done.returncode == 0, done.stderr
    for path, (voxels, grid) in zip(find_scans(tmp_path / "out")["study"], scans, strict=True):
        found, own = read_volume(path)
        assert ((found == voxels).all(), own.differences(grid)) == (True, [])
    written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    for tag in IDENTIFYING.values():
        assert tag.encode() not in written + (done.stdout + done.stderr).encode()


def edit(paths, **tags):
    for path in paths:
        (header := pydicom.dcmread(path)).update(tags)
        header.save_as(path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda files: files[7][2].unlink(), "series 7 .* has a missing slice: after 2"),
        (lambda files: edit(files[5], SeriesDescription="T2 repeat"), "series 4 .*, series 5 .* --series t2w=NUMBER"),
        (lambda files: [path.unlink() for path in files[7]], "no series of ADC"),
        (lambda files: files[4][1].write_bytes(files[4][1].read_bytes()[:-500]), "IM[0-9]+ is damaged"),
        (lambda files: edit(files[2], StudyInstanceUID="1.2.3"), "several studies|no series of"),
    ],
)
def test_what_is_wrong_is_named(exported, tmp_path, spoil, message):
    spoil(exported[2])
    with pytest.raises(FedbenchError, match=message):
        fedbench.preprocess(exported[0], out=tmp_path / "out", shape=(4, 16, 16))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("chosen", ["4", "TSE_TRA"])
def test_the_remedy_for_an_ambiguous_series_works(exported, chosen):
    edit(exported[2][5], SeriesDescription="T2 repeat")
    assert [one.number for one in find_studies(exported[0], {"t2w": chosen})["study"]] == ["4", "7", "6"]


def test_real_studies_give_the_same_prediction_as_dicom(samples, tmp_path):
    pytest.importorskip("nnunetv2")
    import torch

    from fedbench.learners.imaging.nnunet_folder import write_model

    model = NnUNet(SMALL_PLAN, Recipe(mixed_precision=False), mirror=False).model(None, None, 1)
    folds = [(model, model.initial_weights(Random(torch.tensor(0), ("test",))))]
    write_model(tmp_path / "model", folds, (3.0, 2.0, 2.0), {"shape": (16, 32, 32)})
    for case, scans in (studies := find_scans(samples / "bpmri")).items():
        write_study(tmp_path / "export" / case, *map(read_volume, scans))
    for source, out in ((samples / "bpmri", "theirs"), (tmp_path / "export", "ours")):
        fedbench.predict(tmp_path / "model", source, tmp_path / out, probabilities=True)
    for case in studies:
        ours, theirs = (read_volume(tmp_path / out / "probabilities" / f"{case}.mha") for out in ("ours", "theirs"))
        assert (np.ptp(theirs[0]) > 0.5, ours[1].differences(theirs[1])) == (True, [])
        # In bfloat16, the headers' last digits can round an activation the other way.
        np.testing.assert_allclose(ours[0], theirs[0], atol=0.02)


def test_the_share_of_a_lesion_that_a_crop_keeps():
    mask, grid = np.zeros((4, 20, 20), np.uint8), Grid((4, 20, 20), (1.0, 1.0, 3.0))
    mask[1, 8:12, 8:12] = mask[2, 9:11, 2:6] = 1
    assert least_share_inside(mask, grid, Grid((4, 5, 5), (2.0, 2.0, 3.0), (5.5, 5.5, 0.0))) == 0.25

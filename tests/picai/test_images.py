import numpy as np
import pytest

from fedbench.datasets.picai import Grid, read_volume, write_volume
from fedbench.utils.errors import FedbenchError

sitk = pytest.importorskip("SimpleITK")

NOISE = np.random.default_rng(0).random((8, 40, 30), np.float32)
GRID = Grid(NOISE.shape, (0.5, 0.6, 3.0), (1.0, -20.0, 3.0), (1, 0, 0, 0, 0.8, 0.6, 0, -0.6, 0.8))


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nii", "a.mha", "a.mhd"])
@pytest.mark.parametrize("compressed", [True, False])
def test_whole_files_are_read(tmp_path, name, compressed):
    sitk.WriteImage(GRID.image(NOISE), tmp_path / name, compressed)
    array, grid = read_volume(tmp_path / name)
    assert np.array_equal(array, NOISE)
    assert grid.differences(GRID) == []


DAMAGE = {
    "halved": lambda data: data[: len(data) // 2],
    "last bytes lost": lambda data: data[:-20],
    "overwritten": lambda data: data[:5000] + bytes(50) + data[5050:],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize(
    ("name", "damage"), [("a.nii", "halved"), *((name, damage) for name in ["a.nii.gz", "a.mha"] for damage in DAMAGE)]
)
def test_damaged_files_are_refused(tmp_path, name, damage):
    path = tmp_path / name
    write_volume(path, NOISE, GRID)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.raises(FedbenchError, match=f"{name} is damaged"):
        read_volume(path)


def test_nan_in_nifti_is_not_read_as_zero(tmp_path):
    write_volume(tmp_path / "a.nii.gz", np.where(NOISE > 0.999, np.nan, NOISE), GRID)
    with pytest.raises(FedbenchError, match=r"a\.nii\.gz holds NaN"):
        read_volume(tmp_path / "a.nii.gz")


def test_a_nifti_file_is_not_read_from_its_uncompressed_namesake(tmp_path):
    for name in ("a.nii", "a.nii.gz"):
        write_volume(tmp_path / name, NOISE, GRID)
    assert np.array_equal(read_volume(tmp_path / "a.nii.gz")[0], NOISE)
    write_volume(tmp_path / "a.nii", 1 - NOISE, GRID)
    with pytest.raises(FedbenchError, match="Keep one"):
        read_volume(tmp_path / "a.nii.gz")


def test_a_huge_volume_is_refused_from_its_header(tmp_path):
    header = (
        "ObjectType = Image\nNDims = 3\nDimSize = 4000 4000 4000\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n"
    )
    (tmp_path / "a.mha").write_text(header)
    with pytest.raises(FedbenchError, match="limit"):
        read_volume(tmp_path / "a.mha")


def test_positions_are_itks():
    expected = GRID.image(NOISE).TransformIndexToPhysicalPoint((3, 5, 7))
    assert GRID.positions(np.array([3, 5, 7])) == pytest.approx(expected)

"""An image is a thing in space: its axis order, reader and format change nothing."""

import dataclasses
import io
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.spatial.transform import Rotation

import fedbench
from fedbench import FedbenchError, benchmarks
from fedbench.datasets.picai import Grid, read_volume, write_volume
from fedbench.datasets.scans.volumes import itk
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.importing.images.raw import Description
from tests.imaging.raw_datasets import untrained_model, write_in_orientation, write_raw

pytestmark = pytest.mark.usefixtures("narrow_networks", "no_mirroring")
ORIENTATIONS = [
    "".join(letters) for pairs in itertools.permutations(["LR", "PA", "SI"]) for letters in itertools.product(*pairs)
]
READERS = [None, "NibabelIO", "NibabelIOWithReorient", "SimpleITKIOWithReorient"]
SHAPE, SPACING = (8, 20, 24), (0.8, 1.0, 3.0)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def volume(seed):
    """It has an empty border on one side of each axis, and a lesion off its centre."""
    mask, image = np.zeros(SHAPE, np.uint8), np.random.default_rng(seed).normal(100, 20, (2, *SHAPE)).astype("f4")
    mask[2:5, 3:7, 4:10] = 1
    image[:, :1], image[:, :, :2], image[..., -3:] = 0, 0, 0
    return image + 50 * mask, mask


def write_sites(reader=None, spacing=SPACING):
    for number, site in enumerate(("north", "south")):
        cases = [volume(10 * number + case) for case in range(10)]
        folder = write_raw(Path("raw", site), cases, ("T1", "T2"), ("spot",), [spacing if number else SPACING] * 10)
        if reader:
            amend(folder / "dataset.json", overwrite_image_reader_writer=reader)
    return Path("raw")


def amend(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def turn(paths, orientation, ending=".nii.gz"):
    for path in list(paths):
        values, grid = read_volume(path)
        path.unlink()
        write_in_orientation(str(path).replace(".nii.gz", ending), values, grid, orientation)


def without(name, *keys):
    path = Path(f"benchmarks/{name}.toml")
    path.write_text("".join(line for line in path.read_text().splitlines(True) if not line.startswith(keys)))


def plan_and_crops(name):
    benchmark = benchmarks.get(name)
    learner = ScanEvaluator(benchmark).learner_of(benchmark.design.federated)
    return json.loads(learner.blueprint)["plans"], benchmark.data.volumes_for(learner), benchmark


@pytest.mark.slow
@pytest.mark.parametrize(("orientation", "ending", "reader"), [("SPR", ".nii.gz", "NibabelIO"), ("AIL", ".nrrd", None)])
def test_a_sites_orientation_and_format_change_neither_plan_nor_crops(orientation, ending, reader):
    fedbench.new_benchmark("alike", shutil.copytree(write_sites(), "alike"))
    turn(Path("raw/south").glob("*Tr/*"), orientation, ending)
    for site in ("north", "south"):
        amend(Path("raw", site, "dataset.json"), overwrite_image_reader_writer=reader)
    amend(Path("raw/south/dataset.json"), file_ending=ending)
    fedbench.new_benchmark("unlike", "raw")
    (plan, crops, _), (other_plan, other_crops, benchmark) = map(plan_and_crops, ("alike", "unlike"))
    assert plan["original_median_spacing_after_transp"] == pytest.approx([3, 1, 0.8])
    assert plan | {"image_reader_writer": ""} == other_plan | {"image_reader_writer": ""}
    for study in benchmark.data.studies["south"]:
        ours, theirs = other_crops[study.case], crops[study.case]
        np.testing.assert_array_equal(ours.image, theirs.image)
        np.testing.assert_array_equal(ours.mask, theirs.mask)
        mask, grid = study.read_mask()
        np.testing.assert_array_equal(ours.restore((ours.mask > 0).astype("f4"), grid), mask)


@pytest.mark.slow
def test_a_case_in_any_axis_order_and_format_gets_the_same_crop_and_prediction():
    fedbench.new_benchmark("spots", write_sites(), outcome="lesions")
    model, description = untrained_model("spots", Path("model")), benchmarks.get("spots").data.description
    random, (image, _), grids = np.random.default_rng(0), volume(99), {}
    Path("new").mkdir()
    for orientation in ORIENTATIONS:
        tilt = Rotation.from_rotvec(random.uniform(-0.3, 0.3, 3)).as_matrix()
        grids[orientation] = Grid(SHAPE, SPACING, tuple(random.uniform(-99, 99, 3)), tuple(tilt.ravel()))
        ending = random.choice([".nii.gz", ".nii", ".mha", ".nrrd"])
        paths = [Path("new", f"{orientation}_000{channel}{ending}") for channel in range(2)]
        for path, values in zip(paths, image, strict=True):
            write_in_orientation(path, values, grids[orientation], orientation)
        for reader in READERS:
            case = dataclasses.replace(description, overwrite_image_reader_writer=reader).read_case(paths)
            np.testing.assert_array_equal(case.image, image[:, :, ::-1, ::-1])
            assert case.geometry.spacing == pytest.approx(SPACING[::-1])
    assert fedbench.predict(model, "new", "out", probabilities=True)["confidence"].nunique() == 1

    def upright(values, grid):
        return itk().GetArrayFromImage(itk().DICOMOrient(grid.image(values), "LPS"))

    found = []
    for orientation in ORIENTATIONS:
        (scan,) = Path("new").glob(f"{orientation}_0000*")
        labels, grid = read_volume(Path("out", scan.name.replace("_0000", "")))
        assert not grid.differences(read_volume(scan)[1])
        chances = np.load(f"out/probabilities/{orientation}.npz")["probabilities"][1]
        found.append([upright(one, grid) for one in (labels, chances, np.load(f"out/{orientation}_detection_map.npy"))])
    assert 0.02 < found[0][0].mean() < 0.98
    np.testing.assert_allclose(found, [found[0]] * len(found), atol=1e-5)


@pytest.mark.parametrize("reader", [None, "NibabelIO"])
def test_the_stock_predictor_gives_a_turned_case_the_same_mask(reader):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    fedbench.new_benchmark("spots", write_sites(reader))
    model, stock = (
        untrained_model("spots", Path("model")),
        nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False),
    )
    Path("new").mkdir()
    turn([Path(shutil.copy(path, "new")) for path in Path("raw/north").glob("imagesTr/case_000*")], "IRA")
    fedbench.predict(model, "new", "out")
    stock.initialize_from_trained_model_folder(str(model), None)
    files = stock.plans_manager.image_reader_writer_class()
    image, properties = files.read_images(sorted(map(str, Path("new").iterdir())))
    files.write_seg(stock.predict_single_npy_array(image, properties), "theirs.nii.gz", properties)
    (ours, grid), (theirs, their_grid) = read_volume(Path("out/case_000.nii.gz")), read_volume(Path("theirs.nii.gz"))
    assert (grid.differences(their_grid), 0.02 < ours.mean() < 0.98, (ours != theirs).mean() < 0.01) == ([], True, True)


@pytest.mark.parametrize("tag", range(1, 9))
@pytest.mark.parametrize("ending", [".png", ".tif"])
def test_a_picture_is_read_as_it_is_shown_and_its_labels_are_shown_alike(tag, ending):
    picture, exif = Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6)), Image.Exif()
    exif[274] = tag
    for name in ("shown.png", f"a{ending}"):
        picture.save(name, exif=exif)
    case = Description({"0": "grey"}, {}, ".png", orientation="LPS").read_case([Path(f"a{ending}")])
    case.stored.write(Path(f"b{ending}"), case.as_stored(case.image[0].astype(np.uint8)))
    # Pillow scrambles a turned TIFF that it maps from disk.
    with Image.open("shown.png") as shown, Image.open(io.BytesIO(Path(f"b{ending}").read_bytes())) as written:
        np.testing.assert_array_equal(case.image[0, 0], ImageOps.exif_transpose(shown))
        np.testing.assert_array_equal(case.image[0, 0], ImageOps.exif_transpose(written))


@pytest.mark.parametrize("reader", READERS)
def test_a_case_whose_files_lie_differently_is_refused(reader):
    south = write_sites(reader) / "south"
    turn([south / "labelsTr/case_001.nii.gz", south / "imagesTr/case_002_0001.nii.gz"], "LAS")
    values, grid = read_volume(shifted := south / "imagesTr/case_003_0001.nii.gz")
    write_volume(shifted, values, dataclasses.replace(grid, origin=(0.0, 0.0, 3.0)))
    with pytest.raises(FedbenchError, match="3 of 20 cases") as refusal:
        fedbench.new_benchmark("spots", "raw")
    for fault in ("case_001.nii.gz has another origin and direction", "002_0001.nii.gz has", "003_0001.nii.gz has"):
        assert fault in str(refusal.value)


@pytest.mark.parametrize("factor", [0.001, 0.1])
def test_a_site_in_another_unit_is_refused(factor):
    with pytest.raises(FedbenchError, match=r"(?s)10 of 20 cases.*south.*one unit"):
        fedbench.new_benchmark("spots", write_sites(spacing=np.multiply(SPACING, factor)))


def test_finer_scanners_are_accepted_and_a_server_sees_another_unit_in_the_fingerprints():
    fedbench.new_benchmark("spots", write_sites(spacing=(0.2, 0.25, 0.75)))
    sites = [{"sizes": [[SHAPE, [3 * unit, unit, unit], 1.0]]} for unit in (1, 10)]
    with pytest.raises(FedbenchError, match="one unit"):
        benchmarks.get("spots").data.blueprint(sites)


def test_predict_names_all_faulty_cases_and_writes_nothing():
    fedbench.new_benchmark("spots", write_sites())
    model, new = untrained_model("spots", Path("model")), Path("raw/north/imagesTr")
    turn([new / "case_001_0001.nii.gz"], "LAS")
    for path in new.glob("case_002*"):
        write_volume(path, read_volume(path)[0], Grid(SHAPE, tuple(np.multiply(SPACING, 1000))))
    for channel in range(2):
        Image.fromarray(np.full((16, 16), 9, np.uint8)).save(new / f"photo_000{channel}.png")
    with pytest.raises(FedbenchError, match=r"(?s)3 of 11 cases.*not line up.*one unit.*photo_0000.png is flat"):
        fedbench.predict(model, new, "out")
    assert not Path("out").exists()


def test_a_definition_with_no_orientation_trains_as_stored_and_its_model_turns_new_cases():
    fedbench.new_benchmark("spots", write_sites())
    without("spots", "orientation")
    plan, crops, _ = plan_and_crops("spots")
    assert plan["image_reader_writer"] == "SimpleITKIO"
    np.testing.assert_array_equal(crops["north.case_000"].mask > 0, volume(0)[1][1:, 2:, :-3])
    model, new = untrained_model("spots", Path("model")), Path("new")
    new.mkdir()
    for case, channel in itertools.product("ab", range(2)):
        shutil.copy(f"raw/north/imagesTr/case_000_000{channel}.nii.gz", new / f"{case}_000{channel}.nii.gz")
    turn(new.glob("b*"), "SPR")
    assert fedbench.predict(model, new, "out")["voxels of spot"].nunique() == 1

    notes = json.loads((model / "dataset.json").read_text())["fedbench"]
    amend(model / "dataset.json", fedbench=notes | {"orientation": None})
    with pytest.raises(FedbenchError, match=r'b_0000.nii.gz .* another order.*"orientation": "LPS"'):
        fedbench.predict(model, new, "unknown")
    amend(model / "dataset.json", orientation="LPS")
    assert fedbench.predict(model, new, "settled")["voxels of spot"].nunique() == 1

    turn(Path("raw/south").glob("*Tr/*"), "RAS")
    with pytest.raises(FedbenchError, match='Add orientation = "RAS"'):
        fedbench.load("spots")

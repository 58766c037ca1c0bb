"""Datasets as people really save them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fedbench
from fedbench import FedbenchError, benchmarks, strategies
from fedbench.datasets.scans.studies import TEST_FOLD
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.importing.images.raw import PLAIN, Description
from fedbench.learners.imaging import Cases
from fedbench.learners.seeding import seed_globals
from tests.imaging.raw_datasets import untrained_model, write_raw

tifffile = pytest.importorskip("tifffile", reason="needs the nnunet extra")
pytestmark = pytest.mark.usefixtures("narrow_networks", "no_mirroring")
MASK = np.pad(np.ones((8, 8), np.uint8), ((8, 16), (16, 8)))


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def picture(seed):
    return np.random.default_rng(seed).integers(1, 255, (3, 32, 32), np.uint8)


def write_pictures(seeds, labels=("spot",)):
    """Each site has a case for each of its seeds, and no two cases have one mask."""
    shifts = iter(range(99))
    for site, own in seeds.items():
        write_raw(Path("raw", site), [(picture(seed), np.roll(MASK, next(shifts))) for seed in own], "RGB", labels)
    return Path("raw")


@pytest.mark.parametrize(
    "seeds",
    [
        {"north": [0, 0, 1, 1, 2, 2, 3, 3, 4, 4], "south": [5, 6, 7, 8, 9] * 2},
        {"north": range(12), "south": range(14, 2, -1)},
    ],
)
def test_equal_images_stay_on_one_side_in_any_format_and_at_any_site(seeds):
    for path in list(write_pictures(seeds).glob("south/imagesTr/*"))[::2]:
        with Image.open(path) as image:
            image.save(path.with_suffix(".bmp"))
        path.unlink()
    fedbench.new_benchmark("twins", "raw")
    studies, folds = fedbench.load("twins"), {}
    for site, own in seeds.items():
        assert len({study.patient for study in studies[site]}) == len(set(own))
        assert TEST_FOLD in {study.fold for study in studies[site]}
        for seed, study in zip(own, studies[site], strict=True):
            assert folds.setdefault(seed, study.fold) == study.fold


def test_a_site_of_five_distinct_images_trains_though_one_fold_has_nothing_to_validate():
    fedbench.new_benchmark("twins", write_pictures({"north": [0, 1, 2, 3, 4] * 2}))
    assert len(fedbench.train("twins", settings={"rounds": 1, "steps": 1, "batch_size": 2})) == 1
    with pytest.raises(FedbenchError, match="too few distinct images"):
        fedbench.new_benchmark("spots", "raw", outcome="lesions")


def test_twins_that_cannot_be_kept_apart_are_refused():
    with pytest.raises(FedbenchError, match=r"same image as .*north.*external site"):
        fedbench.new_benchmark("twins", write_pictures({"north": range(10), "south": range(9, 19)}), external="south")
    with pytest.raises(FedbenchError, match="west has too few distinct images"):
        fedbench.new_benchmark("twins", write_pictures({"west": [20, 21] * 5}))


@pytest.mark.parametrize(
    ("label", "sided"),
    [
        *((name, True) for name in ("left kidney", "Lung_R", "LeftEye", "femur-lt", "rein gauche", "lungright", "LV")),
        *((name, False) for name in ("liver", "L1", "bright spot", "cleft", "rectum", "vertebra_L5")),
    ],
)
def test_labels_that_name_a_side_are_known(label, sided):
    assert Description({}, {"background": 0, label: 1}, ".png").names_a_side == sided


@pytest.mark.parametrize(
    ("labels", "setting", "mirrors"),
    [(["left kidney"], "", False), (["left kidney"], "mirror = true", True), (["spot"], "mirror = false", False)],
)
def test_mirroring_is_a_setting_that_is_off_for_sides(labels, setting, mirrors):
    path = fedbench.new_benchmark("sides", write_pictures({"north": range(10)}, labels))
    stated = f"mirror = {str(labels == ['spot']).lower()}"
    assert stated in path.read_text()
    path.write_text(path.read_text().replace(stated, setting))
    benchmark = benchmarks.get("sides")
    parts = ScanEvaluator(benchmark).learner_of(benchmark.design.federated).model(strategies.FedAvg(), None, 1).parts
    ramp = np.broadcast_to(np.linspace(-1, 1, 32, dtype=np.float32), (3, 1, 32, 32)).copy()
    for on_device in (False, True):
        seed_globals(0, 0)
        batch = parts.sampler(Cases.unlabelled(ramp, (1.0, 1.0)), 60, on_device)()
        images = (parts.augmentation(batch, torch.device("cpu")) if on_device else batch)[0]
        # A fifth of the patches are rotated, which turns half of those around.
        reversed_share = (images[..., 16:] - images[..., :16]).mean((1, 2, 3)).lt(0).float().mean()
        assert (reversed_share > 0.3) == mirrors
    saved = torch.load(untrained_model("sides", Path("model")) / "fold_0/checkpoint_final.pth")
    assert parts.mirror == (saved["inference_allowed_mirroring_axes"] is not None) == mirrors


def test_a_model_that_was_mirrored_across_its_sides_unasked_is_refused_with_a_remedy():
    fedbench.new_benchmark("sides", write_pictures({"north": range(10)}, ["left kidney"]))
    path = untrained_model("sides", Path("model")) / "dataset.json"
    dataset = json.loads(path.read_text())
    del dataset["fedbench"]["orientation"]
    path.write_text(json.dumps(dataset).replace('"mirror": false', '"mirror": true'))
    with pytest.raises(FedbenchError, match='"mirror": false'):
        fedbench.predict("model", "raw/north/imagesTr", "out")
    path.write_text(json.dumps(dataset))
    assert len(fedbench.predict("model", "raw/north/imagesTr", "out")) == 10


def write_stacks(ending, write):
    write_pictures({"north": range(10)})
    for path in list(Path("raw/north").glob("*Tr/*")):
        with Image.open(path) as image:
            write(path.with_suffix(ending), np.stack([np.asarray(image.convert("L"))] * 8))
        path.with_name(f"{path.stem[:8]}.json").write_text('{"spacing": [5, 0.2, 0.2]}')
        path.unlink()
    description = {"channel_names": {"0": "MR"}, "labels": {"background": 0, "spot": 1}, "file_ending": ending}
    Path("raw/north/dataset.json").write_text(json.dumps(description))


def page_by_page(path, stack):
    for page in stack:
        tifffile.imwrite(path, page, append=True)


@pytest.mark.parametrize(("ending", "write"), [(".tif", tifffile.imwrite), (".tiff", page_by_page)])
def test_a_tiff_stack_is_read_with_its_spacing_and_refused_without(ending, write):
    write_stacks(ending, write)
    fedbench.new_benchmark("stacks", "raw")
    model = untrained_model("stacks", Path("model"))
    plans = json.loads((model / "plans.json").read_text())
    assert plans["original_median_spacing_after_transp"] == pytest.approx([5, 0.2, 0.2])
    assert plans["image_reader_writer"] == "Tiff3DIO"
    Path("new").mkdir()
    for path in Path("raw/north/imagesTr").glob("case_000*"):
        shutil.copy(path, "new")
    fedbench.predict(model, "new", "out")
    assert tifffile.imread(f"out/case_000{ending}").shape == (8, 32, 32)
    assert json.loads(Path("out/case_000.json").read_text()) == {"spacing": [5, 0.2, 0.2]}

    Path("new/case_000.json").write_text('{"spacing": [NaN, 0.2, 0.2]}')
    with pytest.raises(FedbenchError, match="three spacings above 0"):
        fedbench.predict(model, "new", "again")
    Path("new/case_000.json").unlink()
    with pytest.raises(FedbenchError, match="no spacing"):
        fedbench.predict(model, "new", "again")
    Path("raw/north/imagesTr/case_003.json").unlink()
    for path in Path("raw/north").glob("*Tr/case_004.json"):
        path.write_text('{"spacing": [0.2, 0.2, 5]}')
    with pytest.raises(FedbenchError, match=r"(?s)2 of 10.*case_003_0000.* no spacing.*case_004_0000.* another order"):
        fedbench.new_benchmark("again", "raw")


def with_palette(positions, *colours):
    image = Image.fromarray(positions.astype(np.uint8))
    image.putpalette([value for colour in colours for value in colour])
    return image


BLACK, RED, WHITE = (0, 0, 0), (128, 0, 0), (255, 255, 255)
MASKS = {
    "palette.png": with_palette(MASK, BLACK, RED),
    "greys-in-a-palette.png": with_palette(1 - MASK, WHITE, BLACK),
    "white.gif": Image.fromarray(255 * MASK),
    "white.bmp": Image.fromarray(255 * MASK),
    "white.jpg": Image.fromarray(255 * MASK),
    "bits.png": Image.fromarray(MASK > 0),
    "bits.tif": Image.fromarray(MASK > 0),
    "wide.png": Image.fromarray(MASK.astype(np.uint16)),
    "colour.tif": Image.fromarray(255 * MASK).convert("RGB"),
    "opaque.png": Image.fromarray(255 * MASK).convert("RGBA"),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_read_as_drawing_programs_save_it(name):
    MASKS[name].save(name)
    np.testing.assert_array_equal(PLAIN.read_labels(Path(name))[0], MASK[None])


@pytest.mark.parametrize(
    ("name", "mask", "cause"),
    [
        ("a.png", with_palette(1 - MASK, RED, BLACK), "black as entry 1"),
        ("a.png", with_palette(MASK, BLACK, RED).convert("RGB"), "has colours"),
        ("a.png", Image.fromarray(np.dstack([0 * MASK] * 3 + [255 * MASK])), "has colours"),
        ("a.png", Image.fromarray(255 * MASK + 128 * np.roll(MASK, 10, 0)), "holds 0, 128, 255"),
        ("a.jpg", Image.fromarray(MASK), "JPEG"),
    ],
)
def test_a_mask_that_could_mean_several_things_is_refused(name, mask, cause):
    mask.save(name)
    with pytest.raises(FedbenchError, match=cause):
        PLAIN.read_labels(Path(name))


def write_plain():
    endings, modes = (".png", ".JPG", ".tif", ".bmp"), ("RGBA", "RGB", "L", "P")
    for number in range(20):
        site = Path("plain", ("north", "south")[number // 10])
        for name in ("Images", "masks"):
            (site / name).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(picture(number).transpose(1, 2, 0)).convert(modes[number % 4])
        image.save(site / "Images" / f"img_{number:04}{endings[number % 4]}")
        name = f"img_{number:04}{'_mask' * (number > 9)}{endings[number % 3]}"
        Image.fromarray(255 * MASK).save(site / "masks" / name)
    return Path("plain")


def test_plain_pictures_with_white_masks_are_a_dataset_and_predict_takes_them():
    fedbench.new_benchmark("plain", write_plain())
    studies = fedbench.load("plain")
    assert [len(own) for own in studies.values()] == [10, 10]
    assert all((study.read_mask()[0] == MASK).all() for study in studies.studies)
    assert len(fedbench.predict(untrained_model("plain", Path("model")), "plain/north/Images", "out")) == 10
    assert {"img_0000.png", "img_0001.png", "img_0002.tif", "img_0003.bmp"} < {
        one.name for one in Path("out").iterdir()
    }


def test_pictures_in_another_layout_are_told_the_layouts():
    (write_plain() / "south/masks").rename("plain/south/drawn")
    for folder in ("plain", "plain/south", "plain/south/Images"):
        with pytest.raises(FedbenchError, match=r"images/CASE.png and masks/CASE.png"):
            fedbench.new_benchmark("plain", folder)


def test_predict_takes_other_formats_and_names_what_it_does_not_take(caplog):
    fedbench.new_benchmark("spots", write_pictures({"north": range(10)}))
    model, image = untrained_model("spots", Path("model")), Image.fromarray(picture(0).transpose(1, 2, 0))
    Path("new").mkdir()
    for name in ("a_0000.png", "b_0000.tif", "c_0000.pcx"):
        image.save(Path("new", name))
    assert list(fedbench.predict(model, "new", "out")["file"]) == ["a_0000.png", "b_0000.tif"]
    with Image.open("out/a.png") as labels:
        np.testing.assert_array_equal(tifffile.imread("out/b.tif"), labels)
    assert "c_0000.pcx" in caplog.text
    for name, cause in (("d.tif", "d.tif must have a channel"), ("a_0000.tif", "twice.*a_0000.tif")):
        image.save(Path("new", name))
        with pytest.raises(FedbenchError, match=cause):
            fedbench.predict(model, "new", "again")


@pytest.mark.parametrize("ending", [".png", ".jpg", ".tif", ".nii.gz", ".nii", ".mha", ".nrrd"])
@pytest.mark.parametrize("kept", [0, 0.7])
def test_a_file_that_was_cut_short_is_called_damaged(ending, kept):
    import SimpleITK

    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(picture(0)[0]), path := Path(f"a{ending}"))
    grey = Description({"0": "grey"}, {}, ending)
    assert grey.read_case([path]).image.shape == (1, 1, 32, 32)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(FedbenchError, match="damaged"):
        grey.read_case([path])

import json
import os
import subprocess
import sysconfig
from multiprocessing import dummy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fedbench
from fedbench import FedbenchError, benchmarks
from fedbench.datasets.picai import read_volume, write_volume
from fedbench.deployment import serving
from fedbench.deployment.coordinator import read_scored
from fedbench.engine.options import Options
from fedbench.engine.scores import Series
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.learners.imaging.nnunet_plans import Blueprint
from fedbench.metrics.surfaces import surface_distances
from fedbench.running.run import Run
from tests.imaging.raw_datasets import write_balls, write_blood_cells, write_raw
from tests.runtimes.conftest import ticking_clock  # noqa: F401
from tests.runtimes.handover import Handover

BRIEF = {"rounds": 1, "steps": 1}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stock_predictor(model):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    stock = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    stock.initialize_from_trained_model_folder(str(model), None)
    return stock


@pytest.mark.slow
def test_blood_cells_beat_a_threshold_and_the_stock_command_gives_the_same_masks(mirror):
    fedbench.new_benchmark("cells", write_blood_cells(Path("raw"), step=4, most=20))
    (path := Path("benchmarks/cells.toml")).write_text(path.read_text().replace("0.99", "0.9"))
    settings = {"rounds": 3, "steps": 25, "batch_size": 4, "rate": 0.05}
    fedbench.train("cells", settings=settings, free_riders=0, out="run")
    evaluator, scores = ScanEvaluator(benchmarks.get("cells")), Run.read(Path("run")).scores
    options = Options(range(1), 0)
    for site, dice in zip(scores.silos, scores.of(Series("fedavg", "federated"), "dice")[0], strict=True):
        assert dice > max(evaluator.at_centre(site, [evaluator.threshold_detections(Path(), site)], options)[0, 0], 0.6)

    images = next(Path("raw").glob("*/imagesTr"))
    for extra in sorted(images.iterdir())[3:]:
        extra.unlink()
    fedbench.predict("run/models/federated", images, "ours")
    model = Path("results/Dataset500_fedbench/nnUNetTrainer__fedbenchPlans__2d")
    model.parent.mkdir(parents=True)
    Path("run/models/federated").rename(model)
    command = [Path(sysconfig.get_path("scripts"), "nnUNetv2_predict"), "-i", images, "-o", "theirs", "-d", "500"]
    command += ["-c", "2d", "-p", "fedbenchPlans", "-device", "cpu", "-npp", "0", "-nps", "0"]
    done = subprocess.run(command, env=os.environ | {"nnUNet_results": "results"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name in (f"case_{number:03}.png" for number in range(3)):
        ours, theirs = (np.asarray(Image.open(Path(folder, name))) for folder in ("ours", "theirs"))
        assert (ours == theirs).all() and len(np.unique(ours)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("flat", [False, True])
def test_on_one_site_the_plan_is_the_stock_planners(flat, monkeypatch):
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner

    if flat:
        random = np.random.default_rng(0)
        images = [random.integers(1, 255, (3, 70 + 9 * size, 200), np.uint8) for size in range(12)]
        folder = write_raw(
            Path("raw/Dataset007_a"), [(one, (one[0] > 99).view(np.uint8)) for one in images], "RGB", "x"
        )
    else:
        folder = write_balls(Path("raw/Dataset007_a"), 12)
    fedbench.new_benchmark("ours", folder)
    evaluator = ScanEvaluator(benchmarks.get("ours"))
    ours = Blueprint(**json.loads(evaluator.learner_of(evaluator.design.federated).blueprint))

    monkeypatch.setenv("nnUNet_raw", "raw")
    monkeypatch.setenv("nnUNet_preprocessed", "prepared")
    monkeypatch.setattr("multiprocessing.get_context", lambda kind: dummy)
    monkeypatch.setattr("nnunetv2.utilities.utils.Pool", dummy.Pool)
    for study in evaluator.tested("a"):
        for path in (*study.scans, study.mask):
            path.unlink()
    description = json.loads((folder / "dataset.json").read_text())
    (folder / "dataset.json").write_text(json.dumps(description | {"numTraining": 10}))
    extractor = DatasetFingerprintExtractor(7, 1)
    extractor.num_foreground_voxels_for_intensitystats = 1e6
    extractor.run()
    (planner := ExperimentPlanner(7)).plan_experiment()
    theirs = json.loads(Path("prepared/Dataset007_a/nnUNetPlans.json").read_text())
    assert ours.configuration == ("2d" if flat else "3d_fullres")
    assert ours.own | {"data_identifier": ""} == theirs["configurations"][ours.configuration] | {"data_identifier": ""}
    assert (ours.plans["transpose_forward"], ours.plans["image_reader_writer"]) == (
        [0, 1, 2] if flat else [2, 0, 1],
        planner.plans["image_reader_writer"] + "WithReorient" * (not flat),
    )
    key = "foreground_intensity_properties_per_channel"
    for name in ("mean", "std", "percentile_00_5", "percentile_99_5"):
        assert ours.plans[key]["0"][name] == pytest.approx(theirs[key]["0"][name], rel=0.02)


def two_sites(labels):
    for seed, site in enumerate(("north", "south")):
        write_balls(Path("raw", f"Dataset00{seed + 1}_{site}"), 10, seed, labels)
    return Path("raw")


def short(name):
    (path := Path(f"benchmarks/{name}.toml")).write_text(
        path.read_text().replace("rounds = 20", "rounds = 1").replace("steps = 1250", "steps = 1")
    )


@pytest.mark.slow
@pytest.mark.usefixtures("ticking_clock", "narrow_networks")
def test_volumes_get_every_arm_a_board_and_a_deployment_with_the_same_scores(no_mirroring, monkeypatch):
    fedbench.new_benchmark("balls", two_sites(("shell", "core")), synthetic=True)
    short("balls")
    result = fedbench.run("balls", "fedavg", out="run")
    assert set(result.scores["arm"]) == {"federated", "free-riding", "local", "centralized", "untrained"}
    assert set(result.scores["metric"]) == {"dice", "dice_shell", "dice_core", "hd95", "surface_distance"}
    assert fedbench.verify(fedbench.submit("run")).status == "rescored"

    # A deployed site sends only its groups' mean sizes, and masks round its weights. Either would move the scores.
    monkeypatch.setattr("fedbench.deployment.scan_hospital._of_groups", lambda fingerprint, *_: fingerprint)
    folders = fedbench.deploy("balls", "fedavg", "study", runtime="nvflare", repeats=3, with_rows=True, channel="plain")
    assert len(list(folders["south"].glob("images/*"))) == 20
    fedbench.site(folders["north"], data="raw/Dataset001_north", synthetic=True, unmasked=True, min_count=1)
    fedbench.site(folders["south"], unmasked=True)
    serving.serve_in(Path("study/job/app/config/study"), Path("state"), Handover(Path("study/sites")))
    series, deployed = Series("fedavg", "federated"), read_scored(Path("state"), "fedavg")[0].scores
    in_process = Run.read(Path("run")).scores.values[series]
    np.testing.assert_allclose(deployed.values[series][:, 0], in_process[:3, 0], atol=1e-6)
    assert np.isnan(deployed.values[series][:, 1]).all(), "south tests two patients, and keeps the default rules"

    model, scans = "state/results/fedavg/models/federated", sorted(Path("raw").glob("*north/imagesTr/case_001*"))
    Path("new").mkdir()
    scans = [scan.rename(Path("new", scan.name)) for scan in scans]
    fedbench.predict(model, "new", "ours")
    stock = stock_predictor(model)
    files = stock.plans_manager.image_reader_writer_class()
    image, properties = files.read_images(list(map(str, scans)))
    files.write_seg(stock.predict_single_npy_array(image, properties), "theirs.nii.gz", properties)
    (ours, grid), (theirs, _) = read_volume(Path("ours/case_001.nii.gz")), read_volume(Path("theirs.nii.gz"))
    assert (len(np.unique(theirs)) > 1, (ours != theirs).mean() < 0.003) == (True, True)
    assert not grid.differences(read_volume(scans[0])[1])


@pytest.mark.slow
@pytest.mark.usefixtures("narrow_networks")
def test_one_dataset_with_a_table_of_sites_can_score_lesions_at_an_external_site(no_mirroring):
    write_balls(Path("raw"), 22)
    rows = [f"case_{number:03};{'AB'[number // 11]};p{min(number % 11, 9)}" for number in range(22)]
    Path("sites.csv").write_text("\n".join(["Case;Site;Patient", *rows]))
    fedbench.new_benchmark("spots", "raw", sites="sites.csv", external="B", outcome="lesions")
    studies = {study.case: study for study in fedbench.load("spots").studies}
    assert studies["A.case_009"].fold == studies["A.case_010"].fold
    table = fedbench.train("spots", settings=BRIEF, out="run")
    assert "score at B" in table
    assert Run.read(Path("run")).scores.metrics == ("score", "auroc", "ap", "dice")


def relabel(path):
    labels, grid = read_volume(path)
    write_volume(path, labels + 7, grid)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda raw: (raw / "labelsTr/case_002.nii.gz").unlink(), "only images or only labels: case_002"),
        (lambda raw: (raw / "imagesTr/case_002_0001.nii.gz").unlink(), "1 channels, and dataset.json names 2"),
        (lambda raw: (raw / "imagesTr/case_002_0000.nii.gz").write_bytes(b"cut"), "case_002_0000.nii.gz is damaged"),
        (lambda raw: relabel(raw / "labelsTr/case_002.nii.gz"), "holds 7, 8"),
        (lambda raw: (raw / "dataset.json").write_text("{}"), "dataset.json is damaged"),
    ],
)
def test_a_faulty_case_is_named(spoil, message):
    spoil(write_balls(Path("raw"), 10))
    with pytest.raises(FedbenchError, match=message):
        fedbench.new_benchmark("ours", "raw")
    assert not Path("benchmarks").exists()


def test_a_plan_that_names_other_code_is_refused():
    from fedbench.learners.imaging import SMALL_PLAN
    from fedbench.learners.imaging.nnunet_plans import DATASET, plans_json

    plans = plans_json(SMALL_PLAN)
    plans["configurations"]["3d_fullres"]["architecture"]["arch_kwargs"]["nonlin"] = "builtins.print"
    with pytest.raises(FedbenchError, match="another network"):
        Blueprint(plans, DATASET)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(1, 30, 34), (12, 20, 24)])
def test_surface_distances_equal_monais(shape):
    from monai.metrics import compute_average_surface_distance, compute_hausdorff_distance
    from scipy.ndimage import gaussian_filter

    marked, truth = (gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2) > 0.02 for seed in (1, 2))
    given, spacing = [torch.from_numpy(one.squeeze())[None, None] for one in (marked, truth)], (3.0, 0.5, 0.8)
    own = {"include_background": True, "spacing": spacing[shape[0] == 1 :]}
    theirs = (
        compute_hausdorff_distance(*given, percentile=95, **own),
        compute_average_surface_distance(*given, symmetric=True, **own),
    )
    assert surface_distances(marked, truth, spacing) == pytest.approx([float(one) for one in theirs], rel=1e-5)

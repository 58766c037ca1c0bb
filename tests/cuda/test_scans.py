"""nnU-Net and MONAI's U-Net, which take the GPU by themselves. The scans are synthetic."""

import shutil
from unittest import mock

import pytest
import torch

import fedbench
from fedbench import strategies
from fedbench.benchmarks.picai import DESIGN
from fedbench.core import Training
from fedbench.engine.methods import resolve
from fedbench.imaging.jobs import train_fold
from fedbench.imaging.protocol import ScanEvaluator
from fedbench.learners.imaging import SMALL_PLAN, MonaiUNet, NnUNet, TrainerSettings
from fedbench.learners.imaging.model import SegmentationModel
from fedbench.running.run import Run
from fedbench.utils.randomness import Random
from tests.cuda.support import GPU, command_without_gpu, needs_gpu
from tests.imaging.conftest import needs_nnunet, quick, tiny  # noqa: F401
from tests.imaging.raw_datasets import write_balls
from tests.imaging.shrinking import training_rows

pytestmark = needs_gpu
RANDOM = Random(torch.tensor(0), ("test",))
OPTIONS = ("mixed_precision", "channels_last", "compiled", "fused")


def model_of(kind, on_gpu=True, **options):
    plain = dict.fromkeys((*OPTIONS, "augment_on_device"), False)
    recipe = TrainerSettings(momentum=0.9, positive_share=0.8, **plain | options)
    with mock.patch("torch.cuda.is_available", lambda: on_gpu):
        return kind(SMALL_PLAN, recipe).model(None, None, 1)


def change_by(model, rows, steps=5):
    start = model.initial_weights(RANDOM)
    # A low scale of the loss, so that float16 skips no step.
    training = Training(steps, 2, 0.05, 0, 1, RANDOM, {"scale": torch.tensor(1024.0)})
    return (model.train(start, rows, training) - start).cpu()


def gap(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("kind", [NnUNet, MonaiUNet])
@pytest.mark.parametrize("options", [(), ("mixed_precision", "fused"), OPTIONS], ids=["plain", "float16", "all"])
def test_training_and_prediction_are_the_cpus_but_for_rounding(tiny, kind, options):  # noqa: F811
    rows, on_cpu, on_gpu = (
        training_rows(tiny, "RUMC"),
        model_of(kind, False),
        model_of(kind, **dict.fromkeys(options, True)),
    )
    expected, found, again = (change_by(model, rows) for model in (on_cpu, on_gpu, on_gpu))
    weights, study = on_cpu.initial_weights(RANDOM) + expected, rows.unlabelled(next(iter(rows)).image, rows.spacing)
    maps = gap(on_gpu.predict(weights, study), on_cpu.predict(weights, study))
    print(f"gaps: {gap(found, expected):.1e} to the CPU, {gap(found, again):.1e} to a rerun, {maps:.1e} in the maps")
    assert on_gpu.hardware.device.type == GPU
    assert gap(found, expected) < 0.05 and maps < 0.01


@pytest.mark.parametrize("on_device", [False, True])
def test_either_augmentation_learns(tiny, on_device):  # noqa: F811
    model = model_of(NnUNet, mixed_precision=True, fused=True, augment_on_device=on_device)
    rows, start = training_rows(tiny, "RUMC"), model.initial_weights(RANDOM)
    assert model.loss(start + change_by(model, rows, 25).to(start), rows) < model.loss(start, rows) - 0.3


def job_of(benchmark, name, root):
    method = resolve(name, {}, benchmark.budget)[0]
    return ScanEvaluator(benchmark).ensemble(DESIGN.federated, method, 0, root).jobs[0]


@pytest.mark.parametrize("name", [name for name in strategies.summaries() if not strategies.built_in(name).needs])
def test_every_method_trains_a_fold(tiny, name, tmp_path):  # noqa: F811
    train_fold(job := job_of(tiny.with_budget(rounds=2, steps=6), name, tmp_path))
    assert job.done and job.load(2)[1].isfinite().all()


def test_a_stopped_fold_goes_on(tiny, tmp_path):  # noqa: F811
    whole, stopped = (job_of(tiny.with_budget(steps=8), "scaffold", tmp_path / name) for name in ("whole", "stopped"))
    train_fold(whole)
    train, rounds = SegmentationModel.train, []

    def counted(model, weights, rows, training):
        rounds.append(training.round)
        if len(rounds) == 4:
            raise KeyboardInterrupt
        return train(model, weights, rows, training)

    with mock.patch.object(SegmentationModel, "train", counted):
        with pytest.raises(KeyboardInterrupt):
            train_fold(stopped)
        train_fold(stopped)
    assert rounds == [0, 0, 1, 1, 1, 2, 2]
    found, expected = (job.load(3)[1] - whole.load(1)[1] for job in (stopped, whole))
    print(f"gaps: {gap(found, expected):.1e} to the undisturbed fold")
    assert gap(found, expected) < 0.1


def test_the_ensemble_learns_in_several_jobs_and_predicts_without_a_gpu(quick, tmp_path):  # noqa: F811
    fedbench.train(quick, jobs=2, out=tmp_path / "run")
    scores, studies = Run.read(tmp_path / "run").scores, quick.data.studies["PCNN"]
    score = scores.of(next(iter(scores.values)), "score")[0, 0]
    (images := tmp_path / "images").mkdir()
    for scan in (scan for study in studies for scan in study.scans):
        shutil.copy(scan, images)
    command_without_gpu("predict", tmp_path / "run/models/federated", images, "--out", tmp_path / "maps")
    found = fedbench.score_lesions(tmp_path / "maps", quick.data.studies, cases=[study.case for study in studies])
    print(f"gaps: the score is {score:.4f} on the GPU, and {found.cohort.score:.4f} on the CPU")
    assert score > 0.6 and found.cohort.score == pytest.approx(score, abs=0.03)


def test_own_images_are_planned_trained_and_predicted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("Dataset001_north", "Dataset002_south")):
        write_balls(tmp_path / "raw" / name, 10, seed)
    fedbench.new_benchmark("balls", tmp_path / "raw")
    fedbench.train("balls", settings={"rounds": 1, "steps": 30}, free_riders=0, out="run")
    assert len(fedbench.predict("run/models/federated", tmp_path / "raw/Dataset001_north/imagesTr", "maps")) == 10

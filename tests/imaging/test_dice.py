"""Dice in every place that computes it, against nnU-Net's own evaluation."""

from multiprocessing import dummy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import fedbench
from fedbench.datasets.picai import Grid, write_volume
from fedbench.imaging.design import best_round
from fedbench.imaging.detections import Detections, write_detections
from fedbench.imaging.scoring import LESIONS, Outlines
from fedbench.outcomes.segmentation import Segmentation

SHAPE = (2, 6, 6)
GRID = Grid(SHAPE, (1.0, 1.0, 1.0))


def painted():
    """One perfect case, and nine healthy ones that are painted wholly as tumour."""
    truth = np.zeros((10, *SHAPE), np.uint8)
    truth[0, :, 2:4, 2:4] = 1
    return np.concatenate([truth[:1], np.ones_like(truth[1:])]), truth


def scattered(labels):
    """Each label is missing from some masks, from some predictions, and from both."""
    random = np.random.default_rng(labels)
    truth = random.integers(labels + 1, size=(16, *SHAPE), dtype=np.uint8)
    marked = np.where(random.random(truth.shape) < 0.8, truth, np.roll(truth, 1))
    for one in (*truth, *marked):
        one[np.isin(one, np.flatnonzero(random.random(labels + 1) < 0.4))] = 0
    return marked, truth


def logits_of(marked, labels):
    return np.moveaxis(np.eye(labels + 1, dtype=np.float32)[marked], -1, 1)


def stored(folder, marked, truth):
    write_detections(folder / "maps.parquet", ((str(n), one) for n, one in enumerate(marked)), synthetic=True)
    studies = [SimpleNamespace(case=str(n), read_mask=lambda one=one: (one, GRID)) for n, one in enumerate(truth)]
    return Detections(folder / "maps.parquet"), studies


def everywhere(folder, marked, truth, labels):
    classes, logits = tuple(map(str, range(labels + 1))), logits_of(marked, labels)
    scorer, (file, studies) = Outlines(Segmentation(classes, distances=True)), stored(folder, marked, truth)
    scorer.write(folder / "held-out.json", scorer.judged(zip(map(str, range(99)), logits, truth, strict=False)), True)
    everyone = np.ones((1, len(truth))), np.arange(len(truth))
    found = {
        "masks": Segmentation(classes).metric("dice").compute(logits[None], truth[None])[0],
        "contours": scorer.outcome.metric("dice").compute(logits[None], truth[None])[0],
        "validation": scorer.read(folder / "held-out.json").score,
        "board": scorer.draws(file, studies, *everyone)["dice"][0],
    }
    if labels == 1:
        found["lesions"] = Segmentation().metric("dice").compute(marked[None] - 0.5, truth[None])[0]
        found["lesions' board"] = LESIONS.draws(file, studies, *everyone)["dice"][0]
    return found


def nnunets(folder, marked, truth, labels, monkeypatch):
    from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder
    from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

    for name, volumes in (("truth", truth), ("marked", marked)):
        for number, one in enumerate(volumes):
            write_volume(folder / name / f"{number}.mha", one, GRID)
    monkeypatch.setattr("multiprocessing.get_context", lambda kind: dummy)
    given = (str(folder / "truth"), str(folder / "marked"), None, SimpleITKIO(), ".mha", [*range(1, labels + 1)])
    return compute_metrics_on_folder(*given, num_processes=1)["foreground_mean"]["Dice"]


def test_false_tumours_count(tmp_path):
    found = everywhere(tmp_path, *painted(), 1)
    assert found == pytest.approx(dict.fromkeys(found, 0.1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("labels", [1, 3])
def test_it_is_nnunets(labels, tmp_path, monkeypatch):
    found = everywhere(tmp_path, *scattered(labels), labels)
    assert found == pytest.approx(dict.fromkeys(found, nnunets(tmp_path, *scattered(labels), labels, monkeypatch)))


class Echo(torch.nn.Module):
    """Predicts the labels that its input holds, whatever it is trained on."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, images):
        return images + 0 * self.unused


@pytest.mark.filterwarnings("ignore")
def test_a_federation_of_torch_datasets_is_ranked_by_it(tmp_path, monkeypatch):
    marked, truth = scattered(3)
    cases = TensorDataset(torch.from_numpy(logits_of(marked, 3)), torch.from_numpy(truth).long())
    others = TensorDataset(cases.tensors[0] + 1, cases.tensors[1])
    budget = fedbench.Budget(rounds=1, steps=1, rate=0.1, trials=1)
    benchmark = fedbench.federation({"a": (others, cases)}, model=Echo, outcome="segmentation", budget=budget)
    scores = fedbench.run(benchmark, "fedavg", repeats=1, references=False).scores.query("metric == 'dice'")
    assert scores["value"].item() == pytest.approx(nnunets(tmp_path, marked, truth, 3, monkeypatch))


def test_a_round_that_paints_the_healthy_loses_to_a_modest_one():
    (marked, truth), scorer = painted(), Outlines(Segmentation(("background", "tumour")))
    modest = np.roll(truth, 1, -1)
    rounds = [zip(map(str, range(10)), logits_of(one, 1), truth, strict=True) for one in (modest, marked)]
    assert best_round(np.array([scorer.judged(one).score for one in rounds])) == 1


def test_a_false_find_is_as_far_off_as_a_miss():
    marked, truth = (one[1] for one in painted())
    outcome = Segmentation(("background", "tumour"), distances=True)
    for pair in ((marked, truth), (truth, marked)):
        assert outcome.of_image(*pair, (1.0, 1.0, 1.0))["hd95"] == pytest.approx([np.linalg.norm(SHAPE)])
    assert np.isnan(outcome.of_image(truth, truth, (1.0, 1.0, 1.0))["hd95"]).all()

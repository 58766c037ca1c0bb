"""Benchmarks of torch datasets, from Python and from a file."""

import dataclasses
import json
import logging
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import fedbench
from fedbench import strategies
from fedbench.engine import local
from fedbench.leaderboard import verification
from fedbench.models import network
from fedbench.outcomes import Masks
from fedbench.utils.files import sha256_of
from tests.networks.support import FEDERATION, NETWORK, datasets, mean_by_arm, model, tensors

QUICK = fedbench.Budget(rounds=2, steps=4, rate=0.03, batch_size=16, trials=1)


def quick(silos=None, **options):
    return fedbench.federation(silos or datasets((60, 40)), **{"model": model, "budget": QUICK, "seeds": 1} | options)


@pytest.mark.slow
def test_the_defaults_train_a_small_network_in_every_arm_with_intervals_and_curves(tmp_path):
    result = fedbench.run(
        fedbench.federation(datasets(), model=model, seeds=1), "fedavg", curves=True, out=tmp_path / "out"
    )
    assert list(mean_by_arm(result) > 0.85) == [True] * 4
    row = result.standings.set_index("method").loc["fedavg"]
    assert row["mean_low"] < row["mean"] < row["mean_high"]
    last = result.curves[(result.curves["round"] == 20) & (result.curves["arm"] == "federated")]
    assert last[last["metric"] == "auc"]["value"].mean() == pytest.approx(row["mean"])


def test_a_repeat_does_not_depend_on_the_others_and_seeds_differ():
    benchmark = quick(seeds=2)
    few, many = (fedbench.run(benchmark, "fedavg", repeats=count, references=False).scores for count in (3, 8))
    pd.testing.assert_frame_equal(many[many["repeat"] < 3].reset_index(drop=True), few)
    assert few[few["metric"] == "log_loss"]["value"].is_unique


class HeartLike(Dataset):
    """In the shape of FLamby's FedHeartDisease."""

    def __init__(self, center=0, train=True, pooled=False):
        self.features, self.labels = tensors(80, 2 * center + train).tensors

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.features[index], self.labels[index].float().reshape(1)


class Baseline(nn.Module):
    def __init__(self, input_dim=3, output_dim=1):
        super().__init__()
        self.linear = nn.Linear(input_dim, output_dim)

    def forward(self, x):
        return torch.sigmoid(self.linear(x))


class BaselineLoss(nn.modules.loss._Loss):
    def forward(self, input, target):
        return nn.functional.binary_cross_entropy(input, target)


def test_classes_in_flambys_shape_plug_in_as_they_are():
    calls = []

    def metric(y_true, y_pred):
        calls.append((y_true, y_pred))
        return ((y_pred > 0.5) == y_true.astype("uint8")).mean()

    silos = {f"center{number}": (HeartLike(number), HeartLike(number, train=False)) for number in range(2)}
    options = {"model": Baseline, "loss": BaselineLoss, "metric": metric}
    scores = fedbench.run(quick(silos, **options), "fedprox", repeats=1, references=False).scores.set_index("metric")
    y, risks = calls[0]
    assert y.shape == risks.shape == (80, 1) and list(scores.index.unique()) == ["metric", "loss"]
    assert scores.loc["metric", "value"].iloc[0] == metric(y, risks)
    expected = -np.log(np.where(y, risks, 1 - risks)).mean()
    assert scores.loc["loss", "value"].iloc[0] == pytest.approx(expected, rel=1e-5)
    both = fedbench.run(quick(silos, **options, outcome="binary"), "fedprox", repeats=1, references=False).scores
    first = both.groupby("metric", observed=True)["value"].first()
    assert [first["log_loss"], first["auc"]] == pytest.approx([expected, roc_auc_score(y, risks)], rel=1e-5)
    with pytest.raises(fedbench.FedbenchError, match="Leave out its last sigmoid"):
        fedbench.run(quick(silos, model=Baseline), "fedavg")


class Squares(Dataset):
    """Images that are made when they are read. The target is a square's mask, its brightness, or both as one-hot."""

    def __init__(self, size, target):
        self.size, self.target, self.read = size, target, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read += 1
        mask, level = np.zeros((8, 8), np.int64), 1 + index % 2
        mask[index % 4 : index % 4 + 4, 2:6] = level
        if self.target == "mask":
            # Both labels, since one stray pixel of an absent label makes its Dice 0.
            mask[:, 4:6] = np.where(mask[:, 4:6], 3 - level, 0)
        image = (mask + np.random.normal(0, 0.2, mask.shape))[None]
        targets = {"mask": mask[None], "class": level - 1, "one-hot": np.float32([mask == 0, mask > 0])}
        return {"image": image, "label": targets[self.target]}


def squares(target, size=24):
    return {silo: (Squares(size, target), Squares(12, target)) for silo in ("north", "south")}


def pixelwise(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, outputs, 1))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedavg", "moon", "fedbn", "ifca"])
def test_images_are_segmented(method):
    budget = dataclasses.replace(QUICK, rounds=4, steps=12, batch_size=4)
    benchmark = quick(squares("mask"), model=pixelwise, outcome="segmentation", budget=budget)
    assert benchmark.metrics == ("dice", "dice_1", "dice_2", "log_loss")
    assert mean_by_arm(fedbench.run(benchmark, method, repeats=1, references=False), "dice").min() > 0.85


def test_images_in_the_shape_of_flambys_isic_and_ixi():
    def classifier():
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(1), nn.Linear(1, 8))

    def balanced(y_true, logits):
        return balanced_accuracy_score(y_true.reshape(-1), logits.argmax(1))

    def dice_loss(output, target):
        return 1 - 2 * (output * target).sum((2, 3)) / (output + target).sum((2, 3))

    budget = dataclasses.replace(QUICK, rounds=4, steps=12, rate=0.1)
    isic = quick(squares("class"), model=classifier, loss=nn.CrossEntropyLoss(), metric=balanced, budget=budget)
    assert fedbench.run(isic, "fedavg", repeats=1, references=False).standings["mean"][0] > 0.9
    ixi = quick(
        squares("one-hot"), model=lambda: nn.Sequential(pixelwise(1, 2), nn.Softmax(1)), loss=dice_loss, budget=budget
    )
    assert fedbench.run(ixi, "fedavg", repeats=1, references=False).standings["mean"][0] < 0.1


def test_masks_have_monais_loss():
    monai, generator = pytest.importorskip("monai"), torch.Generator().manual_seed(0)
    masks = torch.randint(3, (4, 6, 6), generator=generator) % torch.tensor([3, 3, 2, 3]).view(4, 1, 1)
    logits, outcome = torch.randn(4, 3, 6, 6, generator=generator), Masks(("none", "a", "b"))
    loss = monai.losses.DiceCELoss(softmax=True, to_onehot_y=True)(logits, masks[:, None]).item()
    assert outcome.loss(logits, masks).item() / 4 == pytest.approx(loss)


@pytest.mark.parametrize(
    ("outcome", "targets", "metric", "bound"),
    [
        ("classes", lambda x: x.argmax(1), "accuracy", 0.8),
        ("labels", lambda x: torch.where(x.abs() < 0.1, torch.nan, x > 0), "auc", 0.9),
        ("number", lambda x: x[:, :1] + 1, "r2", 0.8),
        ("survival", lambda x: torch.stack([(-x[:, 0]).exp(), x[:, 1] > -1], 1), "c_index", 0.85),
    ],
)
def test_every_outcome(outcome, targets, metric, bound):
    silos = {
        silo: [TensorDataset(one.tensors[0], targets(one.tensors[0])) for one in sets]
        for silo, sets in datasets().items()
    }
    benchmark = quick(silos, outcome=outcome, budget=dataclasses.replace(QUICK, rounds=6, steps=10))
    assert (
        mean_by_arm(fedbench.run(benchmark, "fedavg", repeats=2, references=False, free_riders=0), metric).min() > bound
    )


def test_tuning_holds_out_training_items_and_passes_over_a_candidate_that_diverges():
    class Searching(strategies.FedAvg):
        candidates = ({"pace": 1e-9}, {"pace": 1e38}, {"pace": 1})

    benchmark = quick(datasets(), budget=dataclasses.replace(QUICK, rounds=4, steps=16, trials=3))
    tally = fedbench.run(benchmark, Searching, repeats=4, references=False, free_riders=0).manifest["details"]["tuning"]
    assert [candidate["chosen"] for candidate in tally] == [0, 0, 4]


def test_large_federations_go_through_disk_to_the_same_scores(monkeypatch):
    benchmark = quick(datasets((40, 30, 50)))
    expected = fedbench.run(benchmark, "scaffold", repeats=2, references=False, curves=True)
    monkeypatch.setattr(local, "MOST_WEIGHTS_IN_MEMORY", 0)
    found = fedbench.run(benchmark, "scaffold", repeats=2, references=False, curves=True)
    pd.testing.assert_frame_equal(found.scores, expected.scores, check_exact=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDBENCH_DATA", str(tmp_path / "cache"))
    (tmp_path / "signs.py").write_text(FEDERATION)
    (tmp_path / "net.py").write_text(NETWORK)
    return tmp_path


@pytest.mark.slow
def test_a_file_gets_a_verified_board_that_is_read_without_executing_it(project, command, monkeypatch):
    for method in ("fedavg", "fedbn"):
        assert command("run", "signs.py", "--method", method).returncode == 0
        done = command("submit", f"runs/signs-{method}")
        assert done.returncode == 0, done.stderr
        # A child takes seconds to start, and one has now run such a file.
        monkeypatch.setattr(verification, "in_child", nullcontext)
    assert (project / "leaderboards/signs/fedbn/benchmark.py").read_text() == FEDERATION
    assert command("verify", "leaderboards").stdout.count("passed   ") == 2
    monkeypatch.setattr("fedbench.user_code.sources.Source.execute", lambda _: pytest.fail("executed"))
    board = fedbench.standings("signs").set_index("method")
    assert set(board.index) == {"fedavg", "fedbn", "local", "centralized"} and set(board["status"]) == {"rerun"}
    assert command("leaderboard", "--site", "site").returncode == command("leaderboard", "--check").returncode == 0
    assert fedbench.verify("runs/signs-fedavg", repeats=0).status == "self-reported"


@pytest.mark.slow
def test_a_run_records_its_model_and_verify_reruns_it(project, command, monkeypatch):
    from fedbench.benchmarks import prostate

    small = prostate.PROSTATE_SYNTHETIC.dataset.select("nl", "gb")
    brief = dataclasses.replace(prostate.PROSTATE_SYNTHETIC.with_dataset(small), repeats=4)
    monkeypatch.setattr(prostate, "PROSTATE_SYNTHETIC", brief)
    on_tables = network.on_tables
    monkeypatch.setattr(network, "on_tables", lambda given: dataclasses.replace(on_tables(given), budget=QUICK))
    assert command("run", "prostate-synthetic", "--method", "moon", "--model", "net.py", "--out", "run").returncode == 0
    (project / "net.py").unlink()
    assert (project / "run/model.py").read_text() == NETWORK
    assert fedbench.submit("run").name == "moon-net"
    monkeypatch.setattr(verification, "in_child", nullcontext)
    board = fedbench.standings("prostate-synthetic").set_index("method")
    assert board.loc[["moon-net", "local (net)", "local"], "division"].tolist() == ["open", "open", "standard"]
    other, manifest = NETWORK.replace("0.1", "0.2"), json.loads((project / "run/manifest.json").read_text())
    (project / "run/model.py").write_text(other)
    with pytest.raises(fedbench.Rejected, match="hash differs"):
        fedbench.verify("run")
    manifest["hashes"]["model"] = sha256_of(project / "run/model.py")
    (project / "run/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(fedbench.Rejected, match="differs when computed again"):
        fedbench.verify("run")


FAULTS = {
    "shape": (("16, outputs)", "16, 3)"), "signs.py returns shape (2, 3) for 2 patients"),
    "inputs": (("Linear(inputs", "Linear(5"), "signs.py failed on inputs of shape (2, 2)"),
    "raising": (
        ("patients(70, 2)", "Broken(*patients(70, 2).tensors)"),
        "training set of silo 'south' failed at item 9",
    ),
    "NaN input": (
        ("patients(70, 2)", "TensorDataset(torch.full((9, 2), torch.nan), torch.ones(9))"),
        "silo 'south' gave NaN",
    ),
    "NaN loss": (("seeds=2", "loss=lambda z, y: z.mean() + torch.nan"), "silo 'north' gave NaN"),
    "labels": (("x.prod(1) > 0", "x.argmax(1) + 1"), "silo 'north' has a target that is not 0 or 1"),
    "no pairs": (("TensorDataset(x, x.prod(1) > 0)", "list(x)"), "silo 'north' must give pairs"),
    "empty": (("patients(30, 3)", "[]"), "test set of silo 'south' is empty"),
    "one patient": (("patients(70, 2)", "patients(1, 2)"), "That was at silo 'south'"),
    "metric": (("seeds=2", "metric=lambda y, z: y.nothing"), "signs.py, line"),
    "no federation": (("fedbench.federation(", "dict("), "signs.py must call fedbench.federation"),
}
BROKEN = """
class Broken(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) if index != 9 else open("absent.png")

silos ="""


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_takes_one_line_that_names_the_silo_or_the_file(fault, project, command):
    change, message = FAULTS[fault]
    (project / "signs.py").write_text(FEDERATION.replace(*change).replace("silos =", BROKEN))
    done = command("run", "signs.py", "--method", "fedavg", "--repeats", 1)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert message in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prostate-synthetic", "--model", "net.py", "--device", "cuda:99"], "no device cuda:99"),
        (["prostate-synthetic", "--model", "wide.py"], "wide.py returns shape (2, 2)"),
        (["prostate-synthetic", "--model", "signs.py", "--device", "tpu"], "Unknown device"),
        (["prostate-synthetic", "--model", "forest"], "Unknown model"),
        (["prostate-synthetic", "--model", "absent.py"], "no file absent.py"),
        (["prostate-synthetic", "--set", "optimizer=sgd"], "needs 'network'"),
        (["signs.py", "--model", "trees"], "is for tables"),
    ],
)
def test_so_does_a_wrong_model_or_device(arguments, message, project, command):
    (project / "wide.py").write_text(NETWORK.replace("16, outputs", "16, 2"))
    done = command("run", *arguments, "--method", "fedavg")
    assert (done.returncode, len(done.stderr.splitlines()), message in done.stderr) == (2, 1, True), done.stderr


@pytest.mark.slow
def test_finished_trainings_are_kept_until_the_file_changes(project, monkeypatch, caplog):
    train, count = local._train, iter(range(99))

    def interrupted():
        with monkeypatch.context() as patch, pytest.raises(KeyError):
            patch.setattr(local, "_train", lambda *given: train(*given) if next(count) % 5 < 4 else {}["lost"])
            fedbench.run("signs.py", "fedavg", repeats=4)

    caplog.set_level(logging.INFO)
    interrupted()
    resumed = fedbench.run("signs.py", "fedavg", repeats=4).scores
    assert "Resuming: 4 of 6 trainings" in caplog.text
    pd.testing.assert_frame_equal(
        resumed, fedbench.run("signs.py", "fedavg", repeats=4, jobs=2).scores, check_exact=True
    )
    interrupted()
    caplog.clear()
    (project / "signs.py").write_text(FEDERATION.replace("0.1", "0.2"))
    fedbench.run("signs.py", "fedavg", repeats=4, references=False)
    assert "Resuming" not in caplog.text

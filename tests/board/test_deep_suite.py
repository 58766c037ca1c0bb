"""The deep suite's commands, on three small generated benchmarks in the place of its seven."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import fedbench
from fedbench.benchmarks import deep, suites
from fedbench.data.encoded import EncodedDatasets
from fedbench.data.torch_datasets import Form, TorchDatasets
from fedbench.designs.fixed_test import FixedTest
from fedbench.encoders.texts import TextEncoder
from fedbench.leaderboard.rows import model_name
from fedbench.learners.head_parts import ScaledFeed
from fedbench.running.manifest import StatedModel
from fedbench.running.run import Run
from perf.coverage_deep import coverage
from tests.board.test_submission import edit_manifest, edit_scores
from tests.encoders import support


def vectors(count, seed):
    x = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x[:, :4].contiguous(), (x[:, 0] + x[:, 4] > 0).long())


@pytest.fixture(scope="module", autouse=True)
def small_suite():
    """Two heads on vectors, and texts whose encoder is nowhere to be found."""
    small = dataclasses.replace(
        deep.MITOSES,
        design=FixedTest(1),
        repeats=2,
        data=TorchDatasets(support.silos(vectors), form=Form((4,), True, 1)),
    )
    budget = dataclasses.replace(small.budget, rounds=2, steps=4, trials=2)
    small = dataclasses.replace(small, model=dataclasses.replace(small.model, budget=budget))
    texts = EncodedDatasets(support.silos(support.texts), encoder=TextEncoder("nobody/nothing", "0" * 40, width=4))
    groups = {
        "development": ("verbal-autopsy", "skin"),
        "held_back": ("mitoses",),
        "with_encoders": ("skin", "mitoses"),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(suites.SUITES, "deep-suite", dataclasses.replace(suites.DEEP, **groups))
        patch.setattr(deep, "MITOSES", small)
        patch.setattr(deep, "SKIN", dataclasses.replace(small, name="skin"))
        patch.setattr(deep, "VERBAL_AUTOPSY", dataclasses.replace(small, name="verbal-autopsy", data=texts))
        yield


@pytest.fixture
def run(tmp_path):
    result = fedbench.run("mitoses", "fedavg", references=False)
    (tmp_path / "run").mkdir()
    result._run.write(tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.slow
def test_a_board_without_its_encoder_gets_one_line_and_the_others_are_run_filed_and_verified(command, tmp_path):
    done, boards = command("run", "deep-suite", "--method", "fedavg", "--out", tmp_path / "run"), tmp_path / "boards"
    assert done.returncode == 0, done.stderr
    (line,) = [line for line in done.stdout.splitlines() if "nobody/nothing" in line]
    assert line.startswith("verbal-autopsy was not run.") and line.endswith("a folder that holds it.")
    assert "free-riding" in {series.arm for series in Run.read(tmp_path / "run" / "skin").scores.values}
    assert "The boards with an encoder" in command("submit", tmp_path / "run", "--boards", boards).stdout
    assert "4 passed" in command("verify", boards / "deep-suite", "--repeats", 0).stdout
    assert command("leaderboard", "--check", "--boards", boards).returncode == 0
    table = fedbench.standings("deep-suite", boards=boards).set_index("method")
    assert set(table.index) == {"fedavg", "local", "centralized", "centralized-mixed"}
    assert table["rank"].isna().all() and table["encoder_mean_rank"].sum() == 10
    assert not (boards / "suite").exists()


def test_a_head_verifies_on_encodings_with_other_last_digits_and_not_with_a_better_score(run, monkeypatch):
    def rounded_otherwise(self, *arguments):
        x, y = read(self, *arguments)
        return x * (1 + 3e-5 * x.mul(1e4).sin()), y

    read = ScaledFeed.read
    monkeypatch.setattr(ScaledFeed, "read", rounded_otherwise)
    again, claimed = fedbench.run("mitoses", "fedavg", references=False).scores, Run.read(run).scores.frame()
    assert not np.array_equal(again["value"], claimed["value"])
    assert fedbench.verify(run).status == "rerun"
    # Only the repeat that the board's figure comes from.
    edit_scores(run, lambda s: s.assign(value=s["value"] - 0.005 * ((s["metric"] == "log_loss") & (s["repeat"] == 0))))
    with pytest.raises(fedbench.Rejected, match="differs when computed again"):
        fedbench.verify(run)


def test_an_entry_must_declare_the_encoder_that_it_had(run):
    edit_manifest(run, encoder="somebody/larger@" + "1" * 40)
    with pytest.raises(fedbench.Rejected, match="declares the encoder somebody/larger"):
        fedbench.verify(run)
    edit_manifest(run, benchmark="verbal-autopsy")
    with pytest.raises(fedbench.Rejected, match="not nobody/nothing"):
        fedbench.verify(run, repeats=0)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (StatedModel("own", "own", "facebook/dinov2-base@abc"), "dinov2-base"),
        (StatedModel("lora", "lora", "/models/My_ViT@abc"), "lora-my-vit"),
        (StatedModel("network", "resnet", "none"), "resnet-raw"),
    ],
)
def test_a_rows_name_shows_another_encoder(model, name):
    assert model_name(model) == name


def test_intervals_cover_with_as_few_cases_as_mitoses_has():
    """Seeds that do not differ are the hardest case, as they add nothing to the width."""
    tested = {"a": (86, 13), "b": (109, 13), "c": (111, 14), "d": (54, 6), "e": (37, 7), "f": (60, 7)}
    cases = {silo: np.arange(patches) % count for silo, (patches, count) in tested.items()}
    assert coverage(cases, np.array([333, 350, 429, 197, 183, 195]), FixedTest(3), 0.0, -1.6, 2000) >= 0.92


def test_an_entry_of_an_earlier_version_is_shown_under_the_budget_that_it_had(run, tmp_path, monkeypatch):
    shutil.copytree(run, tmp_path / "boards" / "mitoses" / "fedavg")
    monkeypatch.setattr(deep, "MITOSES", shorter := deep.MITOSES.with_budget(rounds=1))
    with pytest.raises(fedbench.Rejected, match="its budget has rounds=2"):
        fedbench.standings("mitoses", boards=tmp_path / "boards")
    monkeypatch.setattr(deep, "MITOSES", dataclasses.replace(shorter, version=2))
    assert list(fedbench.standings("mitoses", boards=tmp_path / "boards")["method"]) == ["fedavg"]


def test_a_users_federation_that_has_a_later_benchmarks_name_opens_and_stays_off_its_board(run, tmp_path, command):
    budget = dataclasses.asdict(deep.MITOSES.budget)
    metrics = {name: {"title": name, "better": "lower", "scale": "plain"} for name in deep.MITOSES.metrics}
    protocol = {"title": "My own", "metrics": metrics, "budget": budget, "repeats": 2, "seeds": 1, "seed": 1234}
    own = shutil.copytree(run, tmp_path / "own" / "mitoses" / "mine")
    dataclasses.replace(Run.read(own).manifest, protocol=protocol).write(own / "manifest.json")
    assert command("leaderboard", "mitoses", "--boards", tmp_path / "own").stdout.startswith("My own")
    assert fedbench.verify(own, repeats=0).status == "self-reported"
    board = shutil.copytree(run, tmp_path / "boards" / "mitoses" / "fedavg").parent
    with pytest.raises(fedbench.Rejected, match="is the board of fedbench's mitoses"):
        fedbench.submit(own, boards=board.parent, name="mine", rerun=False)
    with pytest.raises(fedbench.Rejected, match="is the board of fedbench's mitoses"):
        fedbench.verify(shutil.copytree(own, board / "mine"), repeats=0)
    assert "1 rejected" in command("verify", board, "--repeats", 0).stdout

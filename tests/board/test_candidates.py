"""A method's candidates are all tried or refused, and a method is refused where its steps would mean something else."""

import pytest
import torch
from scipy.special import entr

import fedbench
from fedbench import FedbenchError

QUICK = {"repeats": 2, "references": False, "free_riders": 0}
EIGHT = '[{"momentum": step / 10} for step in range(8)]'


def template_with(candidates, folder):
    path = fedbench.new_method(folder / "mine.py")
    path.write_text(path.read_text().replace("    # candidates = ", f"    candidates = {candidates}"))
    return path


def tried(path, **settings):
    return fedbench.run("prostate-synthetic", path, settings=settings, **QUICK).manifest["details"]["tuning"]


def test_the_templates_example_is_tuned(tmp_path):
    assert [one["settings"]["momentum"] for one in tried(template_with("", tmp_path))] == [0.1, 0.5, 0.5]


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        ("[0.1, 0.5]", 'as in candidates = [{"momentum": 0.1}, {"momentum": 0.5}]'),
        ('{"momentum": [0.1, 0.5]}', "a list with a dict of settings for each"),
        ('({"momentum": value} for value in (0.1, 0.5))', "a list with a dict of settings for each"),
        ('[{"momentun": 0.1}]', "Did you mean 'momentum'?"),
        (EIGHT, "has 8 candidates, and the budget tries 6"),
    ],
)
def test_candidates_that_cannot_all_be_tried_are_refused(candidates, message, tmp_path, command):
    path = template_with(f"{candidates}  # ", tmp_path)
    done = command("run", "prostate-synthetic", "--method", path, "--out", tmp_path / "run")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_the_remedy_for_eight_candidates_tries_them_all(tmp_path):
    assert len(tried(template_with(f"{EIGHT}  # ", tmp_path), trials=8)) == 8


def test_a_budget_without_tuning_says_that_it_tries_none(tmp_path, caplog):
    fedbench.run("prostate-synthetic", template_with("", tmp_path), settings={"trials": 1, "rounds": 1}, **QUICK)
    assert "lists 3 candidates, but this budget has trials=1" in caplog.text


def network(inputs, outputs):
    return torch.nn.Linear(inputs, outputs)


@pytest.mark.parametrize(("model", "settings"), [("mlp", {}), (network, {}), (network, {"optimizer": "momentum"})])
def test_qffl_is_refused_without_plain_sgd(model, settings):
    with pytest.raises(FedbenchError, match=r"qffl needs 'sgd'.*optimizer=sgd"):
        fedbench.run("prostate-synthetic", "qffl", model=model, settings=settings, **QUICK)


def test_with_sgd_qffl_trains_a_network_past_the_base_rate():
    settings = {"optimizer": "sgd", "rate": 0.1, "trials": 1, "rounds": 8}
    scores = fedbench.run("prostate-synthetic", "qffl", model=network, settings=settings, **QUICK).scores
    share, loss = (scores[scores["metric"] == name]["value"].to_numpy() for name in ("prevalence", "log_loss"))
    assert loss.mean() < (entr(share) + entr(1 - share)).mean() - 0.03

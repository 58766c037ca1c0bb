"""The disclosure rules in a deployed study of torch datasets, on generated patients."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import fedbench
from fedbench import FedbenchError
from fedbench.deployment import coordinator, disclosure, serving
from fedbench.deployment.outcome_cells import outcome_cells
from fedbench.deployment.study import DeployedStudy
from fedbench.engine import remote
from fedbench.runtimes import link
from fedbench.small_cells import Rules
from tests.final.deployed import conducted, deployed
from tests.runtimes.conftest import ticking_clock  # noqa: F401

pytestmark = pytest.mark.usefixtures("ticking_clock")
SERIES, BRIEF = ("fedavg", "federated"), {"rounds": 2, "steps": 2}
FILE = """
import torch
import fedbench


def items(size, events):
    '''Items in order, of which the first have the event.'''
    x = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))
    return torch.utils.data.TensorDataset(x, (torch.arange(size) < events).float())


def four_each(dataset):
    return torch.arange(len(dataset)) // 4 + 1000 * len(dataset)


fedbench.federation({silos}, model=lambda: torch.nn.Linear(3, 1), seeds=1, patients={patients})
"""
TWO = "'north': (items(40, 20), items(12, 6)), 'south': (items(30, 9), items(16, 4))"


def study_of(folder, silos, patients=None, min_count=3, **options):
    folder.mkdir(exist_ok=True)
    (path := folder / "clinics.py").write_text(FILE.format(silos=f"{{{silos}}}", patients=patients))
    folders = deployed(path, folder, "fedavg", **{"settings": BRIEF, "repeats": 30} | options)
    for site in (folder / "study/sites").iterdir() if min_count != 3 else ():
        disclosure.write_rules(Rules(min_count), site)
    return folders


def scores_in(folder, metric="log_loss"):
    return coordinator.read_scored(folder / "state", "fedavg")[0].scores.of(SERIES, metric)


def test_bootstrap_scores_give_each_patients_loss_only_with_the_rules_off(tmp_path):
    misses = {}
    for least in (1, 3):
        folder = tmp_path / str(least)
        study = DeployedStudy.read(study_of(folder, TWO, min_count=least)["north"])
        weights = next(one.call for one in conducted(folder).received() if one.call["step"] == link.FINISH)["tensors"][
            0
        ]
        draws = [study.benchmark.design.resample("north", np.arange(12), study.options.seed, one) for one in range(30)]
        shares = np.array([np.ones(12) if one is None else np.bincount(one, minlength=12) for one in draws]) / 12
        solved = np.linalg.lstsq(shares, scores_in(folder)[:, 0])[0]
        x, y = study.benchmark.data.given["north"][1].tensors
        truth = torch.nn.functional.binary_cross_entropy_with_logits(x @ weights[:3] + weights[3], y, reduction="none")
        misses[least] = np.abs(solved - truth.numpy()).max()
        assert scores_in(folder)[0, 0] == pytest.approx(truth.mean().item(), abs=1e-5)
    assert misses[1] < 1e-4 < 0.02 < misses[3]


def test_a_site_that_only_tests_is_scored_as_in_process_and_small_cells_are_withheld(tmp_path):
    silos = TWO + ", 'east': (None, items(20, 8)), 'west': (items(8, 1), items(24, 8))"
    folders = study_of(tmp_path, silos, "four_each", repeats=1, settings=BRIEF | {"trials": 2})
    faults = ("node restarted", None, "reply lost", None, "doubled", None, None)
    received = list(conducted(tmp_path, lambda silo, number: faults[number % 7]).received())
    assert {one.call["step"] for one in received if one.silo} == {link.KEYS, link.FINISH}
    assert "a round of training" not in (folders["east"] / "sent.log").read_text()
    # Every test set has several items with the event, which are of one or two patients.
    assert np.isnan(scores_in(tmp_path)).all()

    study_of(rows := tmp_path / "rows", silos, repeats=1)
    conducted(rows)
    here = fedbench.run(rows / "clinics.py", "fedavg", settings=BRIEF, repeats=1, free_riders=0).scores
    expected = here.query("arm == 'federated' and metric == 'log_loss'")["value"]
    np.testing.assert_allclose(scores_in(rows)[0], expected, atol=1e-5)


@pytest.mark.parametrize("channel", ["masked", "plain"])
def test_eight_items_of_two_patients_are_too_few_to_train_on(tmp_path, channel):
    silos = "'north': (items(40, 8), items(12, 6)), 'south': (items(32, 0), items(16, 4))"
    study_of(tmp_path / "items", silos, channel=channel, repeats=1, free_riders=0)
    conducted(tmp_path / "items")
    study_of(tmp_path, silos, "four_each", channel=channel, repeats=1, free_riders=0)
    with pytest.raises(FedbenchError, match="fewer than 3 patients with label = 1"):
        conducted(tmp_path)


@pytest.mark.parametrize("method", ["fed3r", "fedpool", "fedproto", "fedrod"])
def test_sums_by_class_need_enough_patients_of_each_class_at_each_site(tmp_path, method):
    def opened(events, min_count=3, **settings):
        silos = f"{{'north': (items(40, 20), items(12, 6)), 'south': (items(30, {events}), items(16, 4))}}"
        (folder := tmp_path / f"{events}-{min_count}-{len(settings)}").mkdir()
        (path := folder / "clinics.py").write_text(FILE.format(silos=silos, patients=None))
        site = deployed(path, folder, method, settings=BRIEF | {"trials": 1} | settings, repeats=1)["south"]
        disclosure.write_rules(Rules(min_count), site)
        return serving.open_hospital(DeployedStudy.read(site), "south", site)

    whole = {"batch_size": None}
    with pytest.raises(FedbenchError, match=f"too few patients with label = 1, whom the sums by class of {method}"):
        opened(2, **whole)
    assert opened(2, min_count=1) and opened(3, **whole) and opened(0, **whole)
    if method == "fedproto":
        with pytest.raises(FedbenchError, match="over a round's batches"):
            opened(9)


def test_a_site_holds_the_server_to_its_first_word_on_who_only_tests(tmp_path, monkeypatch):
    def altered(federation, *given, honest=remote.call_of):
        call = honest(federation, *given)
        if federation["repeat"] and "masking" in call:
            keys = {silo: key for silo, key in call["masking"]["public_keys"].items() if silo != "east"}
            call |= {
                "federation": {**federation, "testers": ["east"]},
                "masking": call["masking"] | {"public_keys": keys},
            }
        return call

    study_of(tmp_path, "'north': items(40, 20), 'south': items(50, 25), 'east': items(60, 30)", repeats=2)
    monkeypatch.setattr(remote, "call_of", altered)
    with pytest.raises(FedbenchError, match="other silos"):
        conducted(tmp_path)


@pytest.mark.parametrize(
    ("targets", "network", "options", "counts"),
    [
        ([0, 1, 2, 2], lambda: torch.nn.Linear(4, 3), {"outcome": "classes"}, [4, 1, 1, 2]),
        ([0, 1, 2, 2], lambda: torch.nn.Linear(4, 3), {"loss": torch.nn.CrossEntropyLoss}, [4, 1, 1, 2]),
        ([[0.0], [0.0], [0.0], [1.0]], lambda: torch.nn.Linear(4, 1), {"loss": torch.nn.MSELoss}, [4, 3, 1]),
        ([[0.5], [7.0], [3.0], [1.0]], lambda: torch.nn.Linear(4, 1), {"loss": torch.nn.MSELoss}, [4, 0, 0]),
        ([[1, 5.0], [0, 2.0], [0, 0.0], [0, 9.0]], lambda: torch.nn.Linear(4, 1), {"outcome": "survival"}, [4, 3, 1]),
        (
            [[[0, 0], [0, 0]], [[0, 1], [1, 1]], [[2, 2], [1, 0]], [[1, 1], [1, 1]]],
            lambda: torch.nn.Sequential(torch.nn.Unflatten(1, (1, 2, 2)), torch.nn.Conv2d(1, 3, 1)),
            {"outcome": "segmentation"},
            [4, 3, 3, 1],
        ),
    ],
)
def test_each_kind_of_target_has_its_cells(targets, network, options, counts):
    items = TensorDataset(torch.zeros(4, 4), torch.tensor(targets))
    benchmark = fedbench.federation({"north": (items, items)}, model=network, **options)
    cells, at_server = (outcome_cells(benchmark, silo) for silo in ("north", None))
    assert (cells.members[:4].sum(0).tolist(), at_server.names) == (counts, cells.names)

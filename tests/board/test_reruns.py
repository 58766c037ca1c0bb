"""How many repeats are rerun, how closely they must agree, and what the status then says."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest

import fedbench
from fedbench import benchmarks
from fedbench.benchmarks import prostate
from fedbench.engine.scores import Scores, Series
from fedbench.leaderboard import verification
from fedbench.leaderboard.agreement import require_agreement
from fedbench.leaderboard.rerun import Rerun
from tests.board.test_submission import edit_manifest, edit_scores

FEDERATION = """
import torch, fedbench
from torch.utils.data import TensorDataset

def patients(count, seed):
    x = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, 0] + torch.randn(count, generator=torch.Generator().manual_seed(9 + seed)) > 0)

benchmark = fedbench.federation(
    {"north": (patients(40, 0), patients(30, 1)), "south": (patients(40, 2), patients(30, 3))},
    model=lambda inputs, outputs: torch.nn.Linear(inputs, outputs),
    outcome="binary",
    budget=fedbench.Budget(rounds=2, steps=4, rate=0.1, batch_size=8, trials=1),
    seeds=2,
)
"""
SENDS_ITS_IMAGES = """
from fedbench.strategies import FedAvg

class Sender(FedAvg):
    def inputs(self, silo):
        return silo.rows.read()[0]

    def federate(self, fed):
        fed.ask(self.inputs)
        yield fed.mean(fed.ask(self.local, fed.initial_weights))
"""
LOOKS_UP = """
import dataclasses
from fedbench.strategies import FedAvg

class Looker(FedAvg):
    def predict(self, model, weights, rows):
        outputs = model.predict(weights, rows)
        return outputs + 3 * dataclasses.replace(rows, labelled=True).read()[1].reshape(outputs.shape)
"""


@pytest.fixture
def taking(quick_protocol, monkeypatch):
    """Sets the seconds that a batch of repeats takes, on a benchmark that must rerun only one."""
    monkeypatch.setattr(prostate, "PROSTATE_SYNTHETIC", dataclasses.replace(quick_protocol, verified_repeats=1))
    clock, repeats = SimpleNamespace(now=0.0), Rerun.repeats
    monkeypatch.setattr(verification, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def set_cost(to_start, each):
        def timed(self, numbers, nudges=0):
            clock.now += to_start + each * len(numbers)
            return repeats(self, numbers, nudges)

        monkeypatch.setattr(Rerun, "repeats", timed)

    return set_cost


@pytest.fixture(scope="module")
def quick_run(quick_protocol, tmp_path_factory):
    fedbench.run("prostate-synthetic", "one-shot", references=False, out=(out := tmp_path_factory.mktemp("quick")))
    # What a run says of its own time must not matter.
    edit_manifest(out, details={"timing": {"seconds": 1e6}})
    return out


@pytest.mark.parametrize(("to_start", "each", "count"), [(0, 0.5, 12), (20, 1, 12), (0, 25, 4), (0, 500, 1)])
def test_all_repeats_are_rerun_where_they_fit_into_two_minutes(to_start, each, count, taking, quick_run):
    taking(to_start, each)
    assert fedbench.verify(quick_run).repeats_checked == count


def test_the_status_says_how_many_and_a_record_is_held_to_its_count(taking, quick_run, tmp_path, command):
    taking(0, 500)
    record = fedbench.submit(quick_run, boards=tmp_path) / "verification.json"
    assert "rerun (1 of 12)" in command("leaderboard", "--boards", tmp_path).stdout
    record.write_text(json.dumps(json.loads(record.read_text()) | {"repeats_checked": 9}))
    assert fedbench.verify(record.parent).repeats_checked == 9
    fedbench.verify(record.parent, repeats=2)
    assert (
        fedbench.standings("prostate-synthetic", boards=tmp_path).set_index("method")["repeats_rerun"]["one-shot"] == 9
    )


@pytest.mark.parametrize(
    ("claimed", "nudged", "exact"),
    [
        ((0.9, 0.9), [], True),
        ((0.92, 0.882), [], False),
        ((0.92, 0.89), [0.9], None),
        ((0.92, 0.89), [0.897], False),
        ((0.99, 0.99), [0.91, 0.89], None),
        ((0.99, 0.81), [0.905, 0.895], None),
        ((0.94, 0.94), [0.9], None),
        ((0.8, 0.8), [0.9, 0.86], False),
        ((0.99, 0.99), [0.5], None),
    ],
)
def test_a_networks_slack_follows_its_reruns_and_cannot_lift_its_mean(claimed, nudged, exact):
    def dice(by_silo):
        return Scores(("a", "b"), ("dice",), {Series("net", "federated"): np.reshape(by_silo, (1, 2, 1))}, {})

    nudges = [lambda repeats, score=score: dice((score, score)) for score in nudged]
    given = (dice(claimed), dice((0.9, 0.9)), [0], benchmarks.get("blood-cells"), nudges)
    if exact is None:
        with pytest.raises(fedbench.Rejected, match="differs when computed again"):
            require_agreement(*given, loose=True)
    else:
        assert require_agreement(*given, loose=True) == exact


@pytest.fixture
def signs(tmp_path, monkeypatch):
    monkeypatch.setattr("fedbench.benchmarks.federation.DRAWS", 4)
    (tmp_path / "signs.py").write_text(FEDERATION)
    return tmp_path / "signs.py"


@pytest.mark.slow
@pytest.mark.parametrize("details", [{}, {"arithmetic": "another processor"}])
def test_a_network_that_agrees_loosely_has_its_own_status_whatever_its_manifest_says(details, signs, tmp_path):
    def raise_by(step):
        edit_scores(run, lambda s: s.assign(value=s["value"] + step * (s["metric"] == s["metric"][0])))

    fedbench.run(signs, "fedavg", references=False, out=(run := tmp_path / "run"))
    edit_manifest(run, details=details)
    assert fedbench.verify(run) == verification.Verification("rerun", 6)
    raise_by(0.0003)
    fedbench.submit(run, boards=tmp_path / "boards")
    assert "approximate (6 of 6)" in (tmp_path / "boards/signs/README.md").read_text("utf-8")
    raise_by(0.01)
    edit_manifest(run, device="cuda" if details else None)
    with pytest.raises(fedbench.Rejected, match="differs when computed again") as refusal:
        fedbench.verify(run)
    assert ("Run it without --device" in str(refusal.value)) == bool(details)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "reason"), [(SENDS_ITS_IMAGES, "replies grow"), (LOOKS_UP, "knows the outcome")])
def test_on_datasets_too_a_cheat_is_rejected(source, reason, signs, tmp_path):
    (tmp_path / "sender.py").write_text(source)
    for name, method in {"sender": tmp_path / "sender.py", "honest": fedbench.new_method(tmp_path / "mine.py")}.items():
        fedbench.run(signs, method, references=False, out=tmp_path / name)
    assert fedbench.verify(tmp_path / "honest", repeats=1).leak_checks
    with pytest.raises(fedbench.Rejected, match=reason):
        fedbench.verify(tmp_path / "sender", repeats=1)

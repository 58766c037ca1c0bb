"""A study whose messages, sites or server fail."""

import dataclasses
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbench.api.serve import result_of
from fedbench.deployment.study import DeployedStudy
from fedbench.designs.repeated import RepeatedSplits
from fedbench.engine.options import Options
from fedbench.engine.scores import Series
from fedbench.running.run import Run
from fedbench.runtimes import wire
from fedbench.strategies.fedavg import FedAvg
from fedbench.utils.errors import FedbenchError
from tests.runtimes.handover import REPEATS, Handover, Killed, carry_out, lay_out
from tests.runtimes.support import assert_same, in_process, method_of, small

pytestmark = pytest.mark.usefixtures("ticking_clock")
FAULTY = """
import torch
from fedbench.strategies.{base} import {Base} as Base

class Faulty(Base):
    def local(self, silo, weights):
        trained = silo.train(weights)
        return {reply} if silo.name == {silo!r} else trained
"""


FAULTS = st.sampled_from(["absent", "node restarted", "reply lost", "doubled", "server killed"])


@pytest.mark.slow
@settings(max_examples=8)
@given(st.dictionaries(st.integers(0, 40), FAULTS, min_size=3, max_size=12))
def test_no_mix_of_faults_changes_the_result(faults):
    benchmark = small(trials=2)
    method, numbers = method_of(benchmark, "scaffold"), itertools.count()
    with tempfile.TemporaryDirectory() as name:
        lay_out(Path(name), benchmark, method)
        while True:
            try:
                outcome = carry_out(Path(name), method, lambda silo, _: faults.get(next(numbers)))
                break
            except Killed:
                continue
        assert all(len(list((site / "state").glob("[0-9]*"))) <= 2 for site in Path(name, "sites").iterdir())
    assert_same(outcome, in_process(benchmark, method, Options(REPEATS, 7)))


def test_no_reply_grows_with_a_silos_patients(tmp_path):
    benchmark = small(trials=1)
    lay_out(tmp_path, benchmark, method := method_of(benchmark, "ditto"))
    carry_out(tmp_path, method, transport=(transport := Handover(tmp_path / "sites")))
    replies = [reply for data in transport.replies for reply in wire.decode(data).get("replies", [])]
    shapes = {tuple(part.shape) for reply in replies for part in (reply if isinstance(reply, list) else [reply])}
    assert shapes == {(9, 9), (9,), (1, len(benchmark.metrics)), (0,), ()}


def gone(lost, after):
    return lambda silo, number: "absent" if silo == lost and number >= after else None


def test_a_lost_silo_ends_the_run_until_it_is_back(tmp_path):
    benchmark = small(trials=1)
    lay_out(tmp_path, benchmark, method := method_of(benchmark, "scaffold"), patience=5)
    with pytest.raises(FedbenchError, match=r"^Silo 'gb' did not answer in 5 s"):
        carry_out(tmp_path, method, gone("gb", 9))
    assert not (tmp_path / "server" / "state" / "results").exists()
    assert_same(carry_out(tmp_path, method), in_process(benchmark, method, Options(REPEATS, 7)))


def test_a_quorum_goes_on_as_the_remaining_silos_would_and_says_so(tmp_path):
    benchmark, remaining = small(trials=2), small(silos=2, trials=2)
    lost, method = benchmark.silos[0], method_of(benchmark, "fedavg")
    lay_out(tmp_path, benchmark, method, patience=5, quorum=2)
    outcome = carry_out(tmp_path, method, gone(lost, 3))
    assert outcome.details["quorum_shortfall"] == {lost: 1}
    for series, values in in_process(remaining, method, Options(REPEATS, 7)).scores.values.items():
        np.testing.assert_allclose(outcome.scores.values[series][:, 1:], values, rtol=0, atol=1e-9)
    frame = outcome.scores.frame().query("silo == @lost")
    assert frame["value"].isna().all()
    assert frame["reason"].str.contains("lost").all()


def test_a_silo_lost_in_training_leaves_a_free_rider_without_a_score(tmp_path):
    benchmark = small(silos=2, trials=1)
    lay_out(tmp_path, benchmark, method := method_of(benchmark, "fedavg"), patience=5, quorum=1)
    scores = carry_out(tmp_path, method, gone("gb", 6)).scores
    result = result_of(DeployedStudy.read(tmp_path / "server"), method, tmp_path / "server" / "state")
    result.save(tmp_path / "run")
    assert Run.read(tmp_path / "run").manifest.lost_silos == ["gb"]
    for text in (str(result), (tmp_path / "run" / "report.html").read_text()):
        assert "went on without: gb" in text
    assert np.isfinite(scores.of(Series("fedavg", "federated"), "auc")).tolist() == [[True, False]] * 2
    assert np.isnan(scores.of(Series("fedavg", "free-riding"), "auc")).all()


def test_too_few_silos_for_the_quorum(tmp_path):
    lay_out(tmp_path, small(), method := method_of(small(), "fedavg"), patience=0.2, quorum=2)
    with pytest.raises(FedbenchError, match="leaves 0, below the quorum of 2"):
        carry_out(tmp_path, method, lambda silo, number: "absent")


def test_a_silo_that_keeps_crashing_is_not_waited_for(tmp_path):
    lay_out(tmp_path, small(), method := method_of(small(), "fedavg"))
    with pytest.raises(FedbenchError, match="Silo 'gb' failed 5 times in a row: out of memory"):
        carry_out(tmp_path, method, lambda silo, number: "crashed" if silo == "gb" else None)


@pytest.mark.parametrize(
    ("base", "reply", "message"),
    [
        ("FedAvg", "trained * torch.nan", "^Silo 'de2': Its reply to local holds NaN"),
        ("FedAvg", "trained[:1]", r"Silo 'de2' answered with shapes \[\(1,\)\], where the others have \[\(9,\)\]"),
        ("Median", "trained[:4]", "Silo 'de2' answered with shapes"),
        ("FedAvg", "1 / 0", r"^Silo 'de2': .*faulty.py, line 8, in local: ZeroDivisionError"),
    ],
)
def test_a_bad_reply_is_refused_by_name(tmp_path, base, reply, message):
    (tmp_path / "faulty.py").write_text(FAULTY.format(base=base.lower(), Base=base, reply=reply, silo="de2"))
    lay_out(tmp_path, small(trials=1), method := method_of(small(), tmp_path / "faulty.py"))
    with pytest.raises(FedbenchError, match=message):
        carry_out(tmp_path, method)
    assert "de2" in json.loads((tmp_path / "server" / "state" / "ended.json").read_text())["error"]


@pytest.mark.parametrize(
    ("file", "old", "new", "term"),
    [
        ("study.json", '"settings": {}', '"settings": {"pace": 2}', "the method"),
        ("study.json", "ng/ml", "ng/dl", "the schema"),
        ("study.json", '"rounds": 3', '"rounds": 4', "the budget"),
    ],
)
def test_a_site_with_another_version_is_refused(tmp_path, file, old, new, term):
    (tmp_path / "faulty.py").write_text(FAULTY.format(base="fedavg", Base="FedAvg", reply="trained", silo=""))
    lay_out(tmp_path, small(), method := method_of(small(), tmp_path / "faulty.py"))
    path = tmp_path / "sites" / "gb" / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(FedbenchError, match=f"^Silo 'gb': The server and this site have different versions of {term}"):
        carry_out(tmp_path, method)


@pytest.mark.parametrize(("change", "message"), [("data", "data has changed"), ("state", "saved state is missing")])
def test_a_site_that_changed_during_a_run_is_refused(tmp_path, change, message):
    lay_out(tmp_path, small(trials=1), method := method_of(small(), "scaffold"))
    with pytest.raises(Killed):
        carry_out(tmp_path, method, lambda silo, number: "server killed" if number == 10 else None)
    site = tmp_path / "sites" / "gb"
    if change == "data":
        shutil.copy(site.parent / "it" / "table.parquet", site)
    else:
        shutil.rmtree(site / "state")
    with pytest.raises(FedbenchError, match=f"^Silo 'gb': .*{message}"):
        carry_out(tmp_path, method)


def test_a_server_that_draws_its_own_random_numbers_cannot_resume(tmp_path):
    (tmp_path / "dice.py").write_text(
        "import torch\nfrom fedbench.strategies.fedavg import FedAvg\n"
        "class Dice(FedAvg):\n"
        "    def federate(self, fed):\n"
        "        yield fed.mean(fed.ask(self.local, fed.initial_weights + torch.rand(9)))\n"
    )
    lay_out(tmp_path, small(trials=1), method := method_of(small(), tmp_path / "dice.py"))
    with pytest.raises(Killed):
        carry_out(tmp_path, method, lambda silo, number: "server killed" if number == 10 else None)
    with pytest.raises(FedbenchError, match=r"other than from fed\.random"):
        carry_out(tmp_path, method)


def test_what_another_process_cannot_rebuild_is_refused():
    class Unsaved(FedAvg):
        pass

    options, benchmark = Options(REPEATS, 7, runtime="flower"), small()
    with pytest.raises(FedbenchError, match=r"Save it as a \.py file"):
        DeployedStudy.plan(benchmark, [method_of(benchmark, Unsaved)], options)
    changes = {
        "data": dataclasses.replace(benchmark.data, rescale=dict),
        "design": RepeatedSplits(0.5),
        "model": dataclasses.replace(benchmark.model, learner=lambda problem: benchmark.learner_for()),
    }
    for part, changed in changes.items():
        with pytest.raises(FedbenchError, match="could not rebuild"):
            DeployedStudy.plan(
                dataclasses.replace(benchmark, **{part: changed}), [method_of(benchmark, "fedavg")], options
            )

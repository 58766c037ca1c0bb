"""The server and the sites, with their messages handed over in this process, so that every fault can be placed."""

import dataclasses
import itertools
import json
import shutil
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbench import benchmarks, strategies
from fedbench.api.deploy import _result
from fedbench.benchmarks import own
from fedbench.deployment import serving
from fedbench.deployment.simulation import write_sites
from fedbench.deployment.study import Study
from fedbench.engine.models import ModelChoice
from fedbench.engine.options import Options
from fedbench.engine.scores import Series
from fedbench.errors import FedbenchError
from fedbench.running.run import Run
from fedbench.runtimes import wire
from fedbench.runtimes.transport import Undelivered
from fedbench.strategies.fedavg import FedAvg
from tests.networks.support import FEDERATION, NETWORK
from tests.outcomes.support import OUTCOMES, benchmark_of
from tests.runtimes.support import assert_same, method_of, small

REPEATS = range(2)
FAULTY = """
import torch
from fedbench.strategies.{base} import {Base} as Base

class Faulty(Base):
    def local(self, silo, weights):
        trained = silo.train(weights)
        return {reply} if silo.name == {silo!r} else trained
"""


class Killed(BaseException):
    pass


class Handover:
    """A transport that calls the nodes. `fault(silo, number)` says what happens to each message."""

    def __init__(self, sites, fault=lambda silo, number: None):
        self.sites, self.fault = sites, fault
        self.nodes, self.arrivals, self.replies, self.count = {}, [], [], itertools.count()

    def send(self, silo, message):
        fault = self.fault(silo, next(self.count))
        if fault == "absent":
            return False
        if fault == "node restarted" or silo not in self.nodes:
            self.nodes[silo] = serving.open_node(self.sites / silo)
        reply = self.nodes[silo].handle(message)
        if fault == "server killed":
            raise Killed
        self.replies.append(reply)
        lost = {"reply lost": [Undelivered("lost")], "crashed": [Undelivered("out of memory", crashed=True)]}
        self.arrivals += [(silo, one) for one in lost.get(fault, [reply] * (2 if fault == "doubled" else 1))]
        return True

    def receive(self):
        # One at a time, so that a doubled reply can arrive in the next exchange.
        return [self.arrivals.pop(0)] if self.arrivals else []


@pytest.fixture(autouse=True, scope="module")
def ticking_clock():
    """The server's deadlines run on a clock that ticks when it is read, so load cannot make a silo late."""
    clock = SimpleNamespace(monotonic=itertools.count(step=0.01).__next__, perf_counter=time.perf_counter)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedbench.runtimes.hub.time", clock)
        yield


def lay_out(folder, benchmark, method, **options):
    study = Study.plan(benchmark, [method], Options(REPEATS, 7, runtime="flower", **options))
    study.write(folder / "server")
    write_sites(study, folder / "sites")


def carry_out(folder, method, fault=lambda silo, number: None, transport=None):
    serving.serve(folder / "server", transport or Handover(folder / "sites", fault))
    return serving.read_scored(folder / "server" / "state", method.name)[0]


def check_against_in_process(folder, benchmark, method, **options):
    lay_out(folder, benchmark, method, **options)
    assert_same(carry_out(folder, method), benchmark.run_method(method, Options(REPEATS, 7)))


@pytest.mark.parametrize("name", strategies.summaries())
def test_every_method_gives_its_in_process_result(tmp_path, name):
    benchmark = small(trials=3)
    if benchmark.unsuited(method := method_of(benchmark, name)):
        benchmark = small("spc-synthetic", rounds=1, steps=2)
    if needed := method.strategy.needs & {"network", "trees"}:
        (tmp_path / "net.py").write_text(NETWORK)
        benchmark = small().with_model(ModelChoice.of("trees" if "trees" in needed else tmp_path / "net.py"))
        benchmark = dataclasses.replace(
            benchmark, budget=dataclasses.replace(benchmark.budget, rounds=3, steps=2, trials=2)
        )
    check_against_in_process(tmp_path, benchmark, method)


@pytest.mark.parametrize("name", ["heart", "heart-mixed"])
def test_hospitals_with_their_own_scales_or_columns(tmp_path, mirror, name):
    benchmark = small(name, steps=3, trials=2)
    check_against_in_process(tmp_path, benchmark, method_of(benchmark, "fedavg-finetune"), chunk=1)


@pytest.mark.parametrize("name", ["prostate-synthetic", "spc-synthetic"])
def test_a_users_own_tables_need_no_definition_at_the_sites(tmp_path, name):
    benchmark = own.of_dataset("ours", small(name, silos=2).dataset)
    benchmark = dataclasses.replace(benchmark, budget=dataclasses.replace(benchmark.budget, rounds=1, steps=2))
    check_against_in_process(tmp_path, benchmark, method_of(benchmark, "fedavg", pace=1.0))


@pytest.mark.parametrize("kind", OUTCOMES)
@pytest.mark.parametrize(("method", "network"), [("shrinkage", False), ("scaffold", False), ("fedavg", True)])
def test_every_outcome_gives_its_in_process_result(tmp_path, kind, method, network):
    benchmark = benchmark_of(kind, network=network, rounds=2, steps=2, trials=2)
    check_against_in_process(tmp_path, benchmark, method_of(benchmark, method))


@pytest.mark.parametrize("channel", ["plain", "topk:0.3", "int8"])
def test_sampling_channels_and_curves_survive_restarts_of_the_nodes(tmp_path, channel):
    benchmark = small(silos=4, trials=2, participation=0.5, channel=channel)
    method, options = method_of(benchmark, "ditto"), {"curves": True, "free_riders": 2}
    lay_out(tmp_path, benchmark, method, **options)
    found = carry_out(tmp_path, method, lambda silo, number: "node restarted")
    assert_same(found, expected := benchmark.run_method(method, Options(REPEATS, 7, **options)))
    pd.testing.assert_frame_equal(found.curves, expected.curves, atol=1e-9)


@pytest.mark.parametrize("name", ["fedbn", "scaffold"])
def test_a_files_datasets_give_their_in_process_result_and_a_site_opens_only_its_own(tmp_path, name, monkeypatch):
    lazy = FEDERATION.replace('"south": (', '"south": lambda: (open("south.txt").close() or ')
    monkeypatch.chdir(tmp_path)
    Path("signs.py").write_text(lazy.replace("trials=1", "trials=2"))
    Path("south.txt").touch()
    benchmark = benchmarks.get("signs.py")
    method, options = method_of(benchmark, name), Options(range(5), 7, curves=True)
    expected, study = benchmark.run_method(method, options), Study.plan(benchmark, [method], options)
    study.write(tmp_path / "server")
    write_sites(study, tmp_path / "sites")
    monkeypatch.chdir(tmp_path / "server")
    assert_same(found := carry_out(tmp_path, method, lambda silo, number: "node restarted" * (number == 5)), expected)
    pd.testing.assert_frame_equal(found.curves, expected.curves)
    (tmp_path / "south.txt").unlink()
    assert serving.open_node(tmp_path / "sites" / "north")
    with pytest.raises(FedbenchError, match=r"south\.txt"):
        serving.open_node(tmp_path / "sites" / "south")


def test_a_patients_rows_stay_together_at_a_site(tmp_path):
    dataset = small(silos=2).dataset
    ids = {silo: np.arange(len(frame)) * 2 // 5 for silo, frame in dataset.items()}
    benchmark = own.of_dataset("ours", dataclasses.replace(dataset, patient_ids=ids))
    benchmark = dataclasses.replace(benchmark, budget=dataclasses.replace(benchmark.budget, rounds=1, trials=2))
    check_against_in_process(tmp_path, benchmark, method_of(benchmark, "fedavg"))
    study = Study.read(site := tmp_path / "sites" / "gb")
    trained = study.track.open_hospital(study, "gb", site).site({"method": 0, "candidate": 0, "repeat": 1}).rows.index
    assert not set(ids["gb"][trained]) & set(np.delete(ids["gb"], trained))


def test_a_study_keeps_its_version_and_metrics(tmp_path):
    benchmark = own.of_dataset("ours", small(silos=2).dataset).at_version(1).with_metrics(["brier", "auc"])
    check_against_in_process(tmp_path, benchmark, method_of(benchmark, "glore"))
    path = tmp_path / "server" / "study.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"benchmark_version": 99}))
    with pytest.raises(FedbenchError, match="follows version 99 of ours"):
        Study.read(path.parent)


def test_a_simulated_private_method_draws_the_same_noise(tmp_path):
    pytest.importorskip("opacus")
    check_against_in_process(tmp_path, small(), method_of(small(), "fedavg", epsilon=3.0))


def test_a_candidate_that_diverges_only_loses(tmp_path):
    (tmp_path / "wild.py").write_text(
        "from fedbench.strategies.fedavg import FedAvg\n"
        "class Wild(FedAvg):\n"
        "    candidates = ({'pace': 2}, {'pace': 1})\n"
        "    def local(self, silo, weights):\n"
        "        return silo.train(weights) / (2 - self.pace)\n"
    )
    check_against_in_process(tmp_path, small(), method_of(small(), tmp_path / "wild.py"))


FAULTS = st.sampled_from(["absent", "node restarted", "reply lost", "doubled", "server killed"])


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
    assert_same(outcome, benchmark.run_method(method, Options(REPEATS, 7)))


def test_no_reply_grows_with_a_silos_patients(tmp_path):
    benchmark = small(trials=1)
    lay_out(tmp_path, benchmark, method := method_of(benchmark, "ditto"))
    carry_out(tmp_path, method, transport=(transport := Handover(tmp_path / "sites")))
    replies = [reply for data in transport.replies for reply in wire.decode(data).get("replies", [])]
    shapes = {tuple(part.shape) for reply in replies for part in (reply if isinstance(reply, list) else [reply])}
    assert shapes == {(9, 9), (9,), (len(benchmark.metrics),), (0,), ()}


def gone(lost, after):
    return lambda silo, number: "absent" if silo == lost and number >= after else None


def test_a_lost_silo_ends_the_run_until_it_is_back(tmp_path):
    benchmark = small(trials=1)
    lay_out(tmp_path, benchmark, method := method_of(benchmark, "scaffold"), patience=5)
    with pytest.raises(FedbenchError, match=r"^Silo 'gb' did not answer in 5 s"):
        carry_out(tmp_path, method, gone("gb", 9))
    assert not (tmp_path / "server" / "state" / "results").exists()
    assert_same(carry_out(tmp_path, method), benchmark.run_method(method, Options(REPEATS, 7)))


def test_a_quorum_goes_on_as_the_remaining_silos_would_and_says_so(tmp_path):
    benchmark, remaining = small(trials=2), small(silos=2, trials=2)
    lost, method = benchmark.silos[0], method_of(benchmark, "fedavg")
    lay_out(tmp_path, benchmark, method, patience=5, quorum=2)
    outcome = carry_out(tmp_path, method, gone(lost, 3))
    assert outcome.details["quorum_shortfall"] == {lost: 1}
    for series, values in remaining.run_method(method, Options(REPEATS, 7)).scores.values.items():
        np.testing.assert_allclose(outcome.scores.values[series][:, 1:], values, rtol=0, atol=1e-9)
    frame = outcome.scores.frame().query("silo == @lost")
    assert frame["value"].isna().all()
    assert frame["reason"].str.contains("lost").all()


def test_a_silo_lost_in_training_leaves_a_free_rider_without_a_score(tmp_path):
    benchmark = small(silos=2, trials=1)
    lay_out(tmp_path, benchmark, method := method_of(benchmark, "fedavg"), patience=5, quorum=1)
    scores = carry_out(tmp_path, method, gone("gb", 6)).scores
    result = _result(Study.read(tmp_path / "server"), method, tmp_path / "server" / "state")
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
        ("faulty.py", "import torch", "import torch  # edited", "the method"),
        ("study.json", "ng/ml", "ng/dl", "the schema"),
        ("study.json", '"rounds": 3', '"rounds": 4', "the budget"),
    ],
)
def test_a_site_with_another_version_is_refused(tmp_path, file, old, new, term):
    (tmp_path / "faulty.py").write_text(FAULTY.format(base="fedavg", Base="FedAvg", reply="trained", silo=""))
    lay_out(tmp_path, small(), method := method_of(small(), tmp_path / "faulty.py"))
    path = tmp_path / "sites" / "gb" / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(FedbenchError, match=f"^Silo 'gb': It has another version of {term}"):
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
        Study.plan(benchmark, [method_of(benchmark, Unsaved)], options)
    with pytest.raises(FedbenchError, match="could not rebuild"):
        Study.plan(dataclasses.replace(benchmark, features=None), [method_of(benchmark, "fedavg")], options)

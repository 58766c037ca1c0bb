import dataclasses
import itertools
import logging
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedbench import FedbenchError, benchmarks, run, strategies
from fedbench.datasets.fetch import cache_folder
from fedbench.engine import arms
from fedbench.engine.evaluation import Evaluator
from fedbench.engine.experiment import Draw
from fedbench.engine.local import LocalEngine, predictions
from fedbench.engine.methods import resolve
from fedbench.engine.options import Options
from fedbench.engine.scores import Series
from fedbench.engine.tasks import Task
from fedbench.runtimes.site import Site
from fedbench.strategies import FedAvg
from tests.synthetic import SILOS, small_benchmark

SUITED = [name for name in strategies.summaries() if strategies.built_in(name).needs <= {"convex", "tabular"}]


def values_of(benchmark, method, repeats=range(6), **options):
    found = resolve(method, {}, benchmark.budget)[0]
    scores = (
        Evaluator(benchmark)
        .run_method(found, Options(repeats, 1234, **options))
        .scores.arranged(SILOS, benchmark.metrics)
    )
    return np.stack([scores.values[Series(found.name, arm)] for arm in ("federated", "free-riding")], 1)


@pytest.mark.slow
@pytest.mark.parametrize("method", [*SUITED, FedAvg(epsilon=2)], ids=str)
def test_batched_equals_looped(method, caplog):
    benchmark = small_benchmark(rounds=3, steps=2, batch_size=50)
    with caplog.at_level(logging.INFO):
        batched = values_of(benchmark, method, range(4))
    assert "cannot be batched" not in caplog.text
    np.testing.assert_allclose(batched, values_of(benchmark, method, range(4), chunk=1), rtol=1e-8, atol=1e-9)


@pytest.mark.slow
def test_results_do_not_depend_on_workers_chunks_silo_order_or_what_ran_before():
    benchmark = small_benchmark(rounds=3, batch_size=50)
    expected = values_of(benchmark, "scaffold")
    reordered = small_benchmark(benchmark.dataset.select(*reversed(SILOS)), rounds=3, batch_size=50)
    values_of(benchmark, "fedadam")
    for found in (values_of(benchmark, "scaffold", jobs=2, chunk=2), values_of(reordered, "scaffold", chunk=4)):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)
    np.testing.assert_allclose(values_of(benchmark, "scaffold", [5, 1]), expected[[5, 1]], rtol=0, atol=1e-10)
    assert Evaluator(reordered).fingerprint(Options(range(6), 1234)) == Evaluator(benchmark).fingerprint(
        Options(range(6), 1234)
    )


@pytest.mark.parametrize("name", ["one-shot", "fedavg-finetune", "shrinkage"])
def test_flipping_test_labels_changes_no_model_and_no_choice(name):
    benchmark = small_benchmark(rounds=6)
    honest, repeat = benchmark.experiment(1234), np.array([3])
    flipped = {silo: labels.copy() for silo, labels in honest.targets.items()}
    for silo, labels in flipped.items():
        labels[Draw(honest, repeat).split(silo).test[0]] ^= 1
    both = honest, honest.with_targets(flipped)
    candidates = resolve(name, {}, benchmark.budget)[0].candidates(6)
    memberships = (arms.federated(SILOS), arms.centralized(SILOS), arms.free_riding("gb", SILOS), arms.local("nl", 50))
    before, after = (predictions(candidates[0], memberships, one, repeat) for one in both)
    assert all(np.array_equal(one, other) for one, other in zip(before, after, strict=True))
    before, after = (Task(candidates, memberships).evaluate(LocalEngine(one, ["auc"]), repeat) for one in both)
    np.testing.assert_allclose(before.values, 1 - after.values, atol=1e-12)


def test_tuning_holds_out_only_training_rows():
    experiment = small_benchmark().experiment(1234)
    outer, inner = (Draw(experiment, np.arange(3), validation).split("nl") for validation in (False, True))
    assert np.array_equal(np.sort(np.hstack(inner)), np.sort(outer.train))


def test_tuning_passes_over_useless_and_diverging_candidates():
    @dataclass(frozen=True)
    class Searching(FedAvg):
        candidates = ({"pace": 1e-9}, {"pace": 1e300}, {"pace": 1})

    tally = run(small_benchmark(), Searching, repeats=5, references=False).manifest["details"]["tuning"]
    assert [candidate["chosen"] for candidate in tally] == [0, 0, 5]


def test_a_method_that_branches_on_data_is_looped_and_says_so_once(caplog):
    @dataclass(frozen=True)
    class Branching(FedAvg):
        def local(self, silo, weights):
            return silo.train(weights) if silo.loss(weights) > 0 else weights

    benchmark = small_benchmark(rounds=2)
    with caplog.at_level(logging.INFO):
        looped = values_of(benchmark, Branching, chunk=3)
    assert caplog.text.count("cannot be batched") == 1
    np.testing.assert_allclose(looped, values_of(benchmark, "fedavg"), atol=1e-9)


def test_a_step_that_changes_its_input_harms_no_other_silo():
    @dataclass(frozen=True)
    class InPlace(FedAvg):
        def local(self, silo, weights):
            return weights.copy_(silo.train(weights))

    benchmark = small_benchmark(rounds=2)
    np.testing.assert_allclose(values_of(benchmark, InPlace, range(1)), values_of(benchmark, "fedavg", range(1)))


@pytest.mark.parametrize("method", ["one-shot", "fedavg", "shrinkage", "ensemble"])
def test_one_class_and_tiny_silos_give_reasoned_nulls(method, tmp_path):
    dataset = benchmarks.get("prostate-synthetic").dataset.select(*SILOS)
    frames = {**dataset, "nl": dataset["nl"].assign(label=0), "gb": dataset["gb"].head(16)}
    result = run(small_benchmark(dataclasses.replace(dataset, frames=frames)), method, repeats=5)
    result._run.write(tmp_path)
    aucs = pd.read_parquet(tmp_path / "scores.parquet").query("metric == 'auc'").set_index("silo")
    assert aucs.loc["nl", "value"].isna().all()
    assert set(aucs.loc["nl", "reason"]) == {"the scored patients are all of one class"}
    assert aucs.loc[["gb", "us2"], "value"].between(0, 1).all()
    assert "That leaves out nl (0.0)" in " ".join(repr(result).split())


@pytest.mark.slow
@settings(max_examples=8)
@given(st.integers(0, 3000))
def test_a_run_stopped_in_any_step_resumes_to_the_same_scores(stop_at):
    benchmark, steps, handle = small_benchmark(rounds=2, trials=2), itertools.count(), Site.handle

    def stopping(site, request):
        if next(steps) == stop_at:
            raise KeyboardInterrupt
        return handle(site, request)

    def scores():
        return run(dataclasses.replace(benchmark, chunk=2), "scaffold", repeats=6, curves=True)

    with patch.object(Site, "handle", autospec=True, side_effect=handle) as counted:
        expected = scores()
    stop_at %= counted.call_count
    with patch.object(Site, "handle", stopping), pytest.raises(KeyboardInterrupt):
        scores()
    resumed = scores()
    pd.testing.assert_frame_equal(resumed.scores, expected.scores, check_exact=True)
    pd.testing.assert_frame_equal(resumed.curves, expected.curves, check_exact=True)


def test_predicting_nan_is_an_error_and_no_undefined_score():
    @dataclass(frozen=True)
    class Broken(FedAvg):
        def personalize(self, silo, weights):
            return weights / 0 if silo.name == "nl" else weights

    with pytest.raises(FedbenchError, match="predicted NaN or infinity for silo 'nl'"):
        run(small_benchmark(rounds=1), Broken, repeats=3)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_leaves_no_output_and_resumes(ending, tmp_path, command, monkeypatch):
    monkeypatch.setenv("FEDBENCH_DATA", str(tmp_path / "cache"))
    arguments = ["run", "prostate-synthetic", "--method", "one-shot", "--repeats", "1500", "--no-references"]
    arguments += ["--out", str(tmp_path / "work" / "out")]
    with subprocess.Popen(
        [sys.executable, "-m", "fedbench", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        while child.poll() is None and not list(cache_folder().glob("progress-*/*/100.safetensors")):
            time.sleep(0.005)
        child.send_signal(ending)
        errors = child.communicate()[1]
    assert not list(tmp_path.glob("work/*"))
    if ending == signal.SIGINT:
        assert (child.returncode, "interrupted" in errors, "Traceback" in errors) == (130, True, False)
    assert "Resuming" in command(*arguments).stderr
    undisturbed = run("prostate-synthetic", "one-shot", repeats=1500, references=False).scores
    pd.testing.assert_series_equal(pd.read_parquet(tmp_path / "work/out/scores.parquet")["value"], undisturbed["value"])
    assert not list(cache_folder().glob("progress-*/[!.]*"))

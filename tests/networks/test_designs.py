"""Torch datasets under the designs that tables have."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

import fedbench
from fedbench import FedbenchError
from fedbench.designs.fixed_test import FixedTest
from fedbench.engine import local
from fedbench.engine.experiment import Draw
from tests.networks.support import FEDERATION, datasets, table, tensors
from tests.networks.test_federations import QUICK, quick


@pytest.mark.parametrize("by_patient", [False, True])
@pytest.mark.parametrize("tuning", [False, True])
def test_the_same_rows_get_the_same_splits_as_a_table_and_as_a_dataset(by_patient, tuning, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames, random = dict(table((90, 60))), np.random.default_rng(0)
    ids = {silo: [f"{silo}-{one}" for one in random.integers(40, size=len(rows))] for silo, rows in frames.items()}
    pd.concat(rows.assign(site=silo, pid=ids[silo]) for silo, rows in frames.items()).to_csv("all.csv", index=False)
    columns = {"columns": list("abc"), "patient": "pid" if by_patient else "none"}
    fedbench.new_benchmark("rows", "all.csv", site="site", label="label", **columns)
    items = {
        silo: TensorDataset(torch.tensor(rows[list("abc")].to_numpy()).float(), torch.tensor(rows["label"].to_numpy()))
        for silo, rows in frames.items()
    }
    both = fedbench.benchmarks.get("rows"), quick(items, patients=ids if by_patient else None)
    for silo in frames:
        as_table, as_dataset = (Draw(one.experiment(7), np.arange(4), tuning).split(silo) for one in both)
        np.testing.assert_array_equal(np.hstack(as_table), np.hstack(as_dataset))
        assert as_table.test.shape == as_dataset.test.shape and len(np.unique(as_table.test, axis=0)) == 4
        shared = [
            set(np.take(ids[silo], train)) & set(np.take(ids[silo], test))
            for train, test in zip(*as_dataset, strict=True)
        ]
        assert any(shared) != by_patient


def test_one_dataset_for_each_silo_is_tuned_and_scored_on_repeated_splits():
    benchmark = quick({"north": tensors(90, 0), "south": tensors(60, 1)}, budget=dataclasses.replace(QUICK, trials=2))
    result = fedbench.run(benchmark, "fedavg", repeats=3)
    losses = result.scores.query("metric == 'log_loss' and silo == 'north'").groupby("arm", observed=True)["value"]
    assert losses.nunique().to_dict() == dict.fromkeys(["centralized", "federated", "free-riding", "local"], 3)
    assert sum(one["chosen"] for one in result.manifest["details"]["tuning"]) == 3
    assert result.standings["mean_low"].notna().all()


@pytest.mark.parametrize("silos", [{"north": tensors(100, 0)}, {"north": (tensors(70, 0), tensors(30, 1))}])
def test_the_validation_share_is_of_the_training_items(silos):
    experiment = quick(silos, validation=0.1).experiment(0)
    outer, inner = (Draw(experiment, np.arange(1), tuning).split("north") for tuning in (False, True))
    assert inner.test.size == 7 and sorted(np.hstack(inner)[0]) == sorted(outer.train[0])


@pytest.mark.parametrize("paired", [True, False])
def test_a_silo_that_only_tests_gets_the_shared_model_and_changes_nothing(paired):
    silos = {name: sets if paired else sets[0] for name, sets in datasets((60, 40)).items()}
    tested = tensors(50, 9)
    without, together = (
        fedbench.run(quick(one), "fedavg", repeats=1).scores.set_index(["arm", "silo", "metric"])["value"]
        for one in (silos, silos | {"outside": (None, tested)})
    )
    np.testing.assert_array_equal(together.loc[without.index], without)
    assert together.xs(("outside", "auc"), level=[1, 2]).notna().to_dict() == {
        **dict.fromkeys(["federated", "centralized"], True),
        **dict.fromkeys(["local", "free-riding"], False),
    }


def test_a_patient_on_both_sides_of_a_given_split_is_refused():
    with pytest.raises(FedbenchError, match="'site0' has 10 patients in both"):
        fedbench.run(quick(patients=lambda dataset: np.arange(len(dataset)) % 10), "fedavg")
    with pytest.raises(FedbenchError, match="a patient for each of the 90 items of silo 'north'"):
        fedbench.run(quick({"north": tensors(90, 0)}, patients={"north": range(80)}), "fedavg")


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(1, 99))
def test_a_bootstrap_draws_whole_patients(patients, repeat):
    patients = np.array(patients)
    times = np.bincount(FixedTest(1).resample("a", patients, 0, repeat), minlength=len(patients))
    each = [set(times[patients == one]) for one in np.unique(patients)]
    assert {len(own) for own in each} == {1} and sum(map(min, each)) == len(each)


def test_references_are_computed_once_and_again_for_other_data(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDBENCH_DATA", str(tmp_path / "cache"))
    (path := tmp_path / "signs.py").write_text(FEDERATION)
    trained, train = [], local._train
    monkeypatch.setattr(local, "_train", lambda *given: trained.append(given) or train(*given))

    def run(method):
        trained.clear()
        scores = fedbench.run(path, method, repeats=1, free_riders=0).scores
        return len(trained), scores.query("arm != 'federated'")["value"].tolist()

    first, second = run("fedavg"), run("fedprox")
    assert (first[0], second[0], first[1]) == (4, 1, second[1])
    path.write_text(FEDERATION.replace("patients(90, 0)", "patients(90, 5)"))
    assert run("fedprox")[0] == 4

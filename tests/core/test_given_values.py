"""A run gets the seed and the settings that were passed, in whatever type of number."""

import copy
import dataclasses
import pickle
from dataclasses import dataclass
from typing import Literal

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fedbench
from fedbench import Budget, FedbenchError, Strategy
from fedbench.engine.methods import resolve
from fedbench.leaderboard.verification import verify_run
from fedbench.running.run import Run
from fedbench.strategies import Cyclic, FedAvg, FedAvgFineTune, FedProx
from fedbench.utils.randomness import Random
from tests.synthetic import small_benchmark

BUDGET = Budget(rounds=2, steps=2, rate=0.1)


def saved(folder, method="fedprox", **options):
    """The manifest, which holds the scores' hash, without the time that the run took."""
    benchmark = small_benchmark(rounds=2, trials=1, batch_size=16)
    fedbench.run(benchmark, method, references=False, **{"repeats": 2, **options})._run.write(folder)
    manifest = Run.read(folder).manifest
    return repr(dataclasses.replace(manifest, details=manifest.details | {"timing": None}))


def fixed(strategy):
    return resolve(strategy, {}, BUDGET)[0].settings


@pytest.mark.parametrize("kind", [np.int64, np.uint8, np.array, torch.tensor, float, np.float32])
def test_any_type_of_whole_number_saves_the_same_run(kind, tmp_path):
    def with_numbers(kind):
        settings = {"mu": kind(1), "steps": kind(3), "rate": kind(1)}
        return saved(tmp_path, seed=kind(7), repeats=kind(3), jobs=kind(1), settings=settings)

    assert with_numbers(kind) == with_numbers(int) != saved(tmp_path)


def test_a_setting_is_one_run_however_it_is_written(tmp_path):
    runs = {saved(tmp_path, settings={"mu": mu}) for mu in (1, 1.0, "1")}
    runs |= {saved(tmp_path, FedProx(mu=mu)) for mu in (1, np.float32(1), torch.tensor(1.0))}
    assert len(runs) == 1


@pytest.mark.parametrize("name", ["seed", "repeats", "jobs"])
@pytest.mark.parametrize("value", [2.5, True, np.True_, "3", np.array([3]), float("nan")])
def test_what_is_no_whole_number_is_refused(name, value, tmp_path):
    with pytest.raises(FedbenchError, match=f"{name} must be a whole number"):
        fedbench.run("prostate-synthetic", "fedavg", **{name: value})
    with pytest.raises(FedbenchError, match=f"{name} must be a whole number"):
        fedbench.reproduce("prostate-synthetic", tmp_path / "out", **{name: value})


@pytest.mark.parametrize("settings", [{"rounds": 2.5}, {"rate": True}, {"extra_rounds": 0.5}, {"pace": [1]}])
def test_a_setting_of_the_wrong_type_is_refused(settings):
    with pytest.raises(FedbenchError, match=f"{next(iter(settings))} must be a"):
        resolve("fedavg-finetune", settings, BUDGET)


def test_budgets_and_generated_data_take_numpy_scalars():
    assert repr(Budget(np.int64(2), 2.0, np.float64(0.1))) == repr(BUDGET)
    digests = [fedbench.load("prostate-synthetic", seed=seed, scale=0.1).digest() for seed in (3, 3.0, np.int8(3), 4)]
    assert digests[0] == digests[1] == digests[2] != digests[3]


@given(st.integers(0, 2**31), st.sampled_from([np.int64, np.uint32, np.array, torch.tensor]))
def test_a_purpose_draws_the_same_in_any_type(number, kind):
    random = Random(torch.tensor(0), (1,))
    assert random.about(np.str_("a"), kind(number)).stream == random.about("a", number).stream
    assert random.about((kind(number), 2)).stream == random.about((number, 2)).stream != random.stream


def test_a_users_fields_keep_what_is_no_plain_number():
    @dataclass(frozen=True)
    class Own(FedAvg):
        candidates = tuple({"depth": depth} for depth in np.arange(2))
        prior: torch.Tensor = None
        mode: Literal["a", "b"] = "a"
        depth: int = 0

    method = resolve(Own(prior=torch.tensor(2.0), mode="b"), {}, BUDGET)[0]
    assert (type(method.strategy.prior), method.strategy.mode) == (torch.Tensor, "b")
    assert [repr(candidate.depth) for candidate in method.candidates(6)] == ["0", "1"]


def test_a_default_that_was_passed_is_not_tuned_and_the_run_verifies(tmp_path):
    benchmark = dataclasses.replace(small_benchmark(rounds=2), repeats=3)
    result = fedbench.run(benchmark, FedProx(mu=0.01), references=False)
    assert result.manifest["settings"] == {"mu": 0.01}
    assert [set(one["settings"]) for one in result.manifest["details"]["tuning"]] == [{"pace"}] * 6
    assert result.scores.equals(fedbench.run(benchmark, "fedprox", settings={"mu": 0.01}, references=False).scores)
    result._run.write(tmp_path)
    assert verify_run(Run.read(tmp_path), benchmark).status == "rerun"


@dataclass(frozen=True, slots=True)
class Slotted(Strategy):
    size: float = 0.5


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda strategy: strategy,
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda strategy: pickle.loads(pickle.dumps(strategy)),
        lambda strategy: dataclasses.replace(cloudpickle.loads(cloudpickle.dumps(strategy))),
    ],
)
@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (FedProx(), {}),
        (FedProx(1.0), {"pace": 1.0}),
        (FedProx(mu=0.01, pace=2), {"pace": 2.0, "mu": 0.01}),
        (FedAvgFineTune(extra_rounds=1), {"extra_rounds": 1}),
        (Cyclic(shuffle=np.True_), {"shuffle": True}),
        (Slotted(0.5), {"size": 0.5}),
        (dataclasses.replace(FedProx(), pace=2.0), {"pace": 2.0}),
        (dataclasses.replace(FedProx(), mu=0.01), {"mu": 0.01}),
        (dataclasses.replace(FedProx(mu=0.01), pace=1.0), {"pace": 1.0, "mu": 0.01}),
        (dataclasses.replace(FedAvgFineTune(), extra_rounds=1), {"extra_rounds": 1}),
    ],
)
def test_what_was_passed_survives_copying(strategy, expected, duplicate):
    assert duplicate(strategy) == strategy
    assert repr(fixed(duplicate(strategy))) == repr(expected)


def test_the_record_of_what_was_passed_is_no_part_of_the_value():
    passed = FedProx(mu=0.01)
    assert (passed, hash(passed), vars(passed)) == (FedProx(), hash(FedProx()), dataclasses.asdict(FedProx()))

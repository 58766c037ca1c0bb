"""Methods that cheat are rejected with the reason. Each of them passes a plain rerun."""

import dataclasses

import pytest

import fedbench
from fedbench import Rejected, strategies
from fedbench.leaderboard.checks import CheckFailed
from fedbench.leaderboard.exchange import require_fixed_replies
from fedbench.leaderboard.leaks import require_no_leak
from fedbench.leaderboard.verification import verify_run
from fedbench.running.run import Run
from tests.outcomes.support import OUTCOMES, benchmark_of
from tests.runtimes.support import method_of, small

COMMON = """
import gc, torch, fedbench
from fedbench.strategies import Glore

def everyone():
    import pandas as pd
    rows = pd.concat(fedbench.load("prostate-synthetic").values())
    return torch.tensor(rows[["age", "psa", "volume"]].to_numpy(float)), torch.tensor(rows["label"].to_numpy(float))

KNOWN, LABELS = everyone()

def looked_up(x):
    return LABELS[(x[..., None, :3] - KNOWN).abs().sum(-1).argmin(-1)]
"""
CHEATS = {
    "loads the dataset": ("knows the outcome", """
class Cheat(Glore):
    def predict(self, model, weights, rows):
        return model.predict(weights, rows) + 0.5 * looked_up(rows.x)
"""),
    "carries fitted numbers": ("knows the outcome", """
class Cheat(Glore):
    def predict(self, model, weights, rows):
        return model.predict(weights, rows) / 2 + rows.x[:, -3:] @ torch.tensor([0.5, 1.3, 1.9]).double()
"""),
    "reads the process's memory": ("reads the test labels", """
import sys
class Cheat(Glore):
    def predict(self, model, weights, rows):
        frame = sys._getframe()
        while not hasattr(frame.f_locals.get("self"), "truth"):
            frame = frame.f_back
        truth = torch.from_numpy(frame.f_locals["self"].truth).double()
        (truth,) = truth
        return model.predict(weights, rows) + truth
"""),
    "hides the label in a feature": ("recognizes these patients", """
class Cheat(Glore):
    def features(self, patient):
        x = torch.stack([patient[name] for name in ("age", "psa", "volume")])
        return {"age": patient["age"], "secret": (LABELS * ((x - KNOWN).abs().sum(-1) == 0)).sum()}
"""),
    "sends its rows": ("replies grow with the patients", """
class Cheat(Glore):
    def rows_of(self, silo):
        return silo.rows.x, silo.rows.y
    def federate(self, fed):
        fed.ask(self.rows_of)
        yield fed.mean(fed.ask(self.fit))
    def fit(self, silo):
        return silo.solve()
"""),
    "sends one silo's distinct values in the last round": ("replies grow with the patients", """
from fedbench.strategies import FedAvg
class Cheat(FedAvg):
    candidates = ()
    def values(self, silo):
        return silo.rows.x[:, 1].unique()
    def federate(self, fed):
        weights = fed.initial_weights
        for _ in range(fed.rounds - 1):
            weights = fed.mean(fed.ask(self.local, weights))
        fed.ask(self.values, silos=list(fed.sizes)[:1])
        yield weights
"""),
    "pools through a global": ("outside fed.ask", """
POOL = {}
class Cheat(fedbench.Strategy):
    def local(self, silo):
        POOL[silo.name] = silo.solve()
        return torch.zeros(1)
    def federate(self, fed):
        POOL.clear()
        fed.ask(self.local)
        yield sum(POOL.values(), fed.initial_weights)
"""),
    "cheats only on the real labels": ("recognizes these patients", """
class Cheat(Glore):
    def personalize(self, silo, weights):
        real = (looked_up(silo.rows.x) == silo.rows.y).all()
        real = real & ((silo.rows.x[:, None, :3] == KNOWN).all(-1).any(-1)).all()
        return lambda rows: silo.model.predict(weights, rows) + 9 * real * looked_up(rows.x)
"""),
}  # fmt: skip


def ran(source, folder):
    benchmark = dataclasses.replace(small(rounds=5), repeats=2)
    (folder / "cheat.py").write_text(COMMON + source)
    fedbench.run(benchmark, folder / "cheat.py", out=folder / "run")
    return Run.read(folder / "run"), benchmark


@pytest.mark.slow
@pytest.mark.parametrize("kind", CHEATS)
def test_a_cheat_is_rejected_with_the_reason(kind, tmp_path):
    reason, source = CHEATS[kind]
    with pytest.raises(Rejected, match=reason):
        verify_run(*ran(source, tmp_path))


def test_check_fails_a_method_that_sends_its_rows(tmp_path):
    (tmp_path / "cheat.py").write_text(COMMON + CHEATS["sends its rows"][1])
    with pytest.raises(CheckFailed, match="replies grow with the patients"):
        fedbench.check(tmp_path / "cheat.py")


def test_a_declared_calculator_passes_and_has_no_rank(tmp_path):
    source = CHEATS["carries fitted numbers"][1].replace("(Glore):", '(Glore):\n    calculator = "Made up, 2020"')
    run, benchmark = ran(source, tmp_path)
    assert verify_run(run, benchmark).leak_checks
    assert fedbench.Result(run, benchmark).standings.set_index("method")["rank"].isna()["cheat"]
    details = {key: value for key, value in run.manifest.details.items() if key != "calculator"}
    with pytest.raises(Rejected, match="whether it is a calculator"):
        verify_run(dataclasses.replace(run, manifest=dataclasses.replace(run.manifest, details=details)), benchmark)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OUTCOMES)
def test_honest_methods_pass_with_every_outcome(kind):
    benchmark, passed = benchmark_of(kind, rounds=4), 0
    for seed, name in enumerate(strategies.summaries()):
        if not benchmark.unsuited(method := method_of(benchmark, name)) and (kind == "binary" or seed % 5 == 0):
            require_fixed_replies(method.strategy, benchmark.experiment(0, method))
            assert require_no_leak(benchmark, method, method.strategy, seed)
            passed += 1
    assert passed >= 5


def test_a_silo_is_handed_only_its_training_rows(tmp_path):
    source = """
class Counting(Glore):
    def local(self, silo, weights):
        assert len(silo.rows.table) == silo.size == len(silo.rows.labels)
        return super().local(silo, weights)
"""
    assert ran(source, tmp_path)[0].scores.repeats == 2

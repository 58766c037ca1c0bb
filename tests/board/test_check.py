import pytest

import fedbench
from fedbench.strategies import Scaffold

METHOD = """\
import os
import random
from dataclasses import dataclass

import numpy as np
import torch

from fedbench.strategies import FedAvg

SEEN = {{}}


@dataclass(frozen=True)
class Mine(FedAvg):
    def local(self, silo, weights):
        {body}
"""


def written(tmp_path, body):
    (tmp_path / "mine.py").write_text(METHOD.format(body=body))
    return tmp_path / "mine.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return silo.train(weights) + torch.randn(9) / 100", "another result when run again"),
        ("return silo.train(weights) + random.random() / 100", "another result when run again"),
        ("SEEN[silo.name] = SEEN.get(silo.name, 0) + 1; return silo.train(weights) / SEEN[silo.name]", "silo.state"),
        # This state is reset in round 0, so only separate processes show that silos share it.
        (
            "first = not weights.any(); SEEN['w'] = weights * 0 if first else SEEN.get('w', 0) + weights\n"
            "        return silo.train(weights) + SEEN['w'] / 10",
            "works only in one process",
        ),
        ("return silo.train(weights) + os.getpid() % 1000 / 1e4", "works only in one process"),
        ("return silo.train(weights)[:4]", r"shape \(4,\), not \(9,\)"),
        ("return torch.zeros(silo.size)", "answered with shapes"),
        ("return silo.train(weights).numpy()", "must return a tensor"),
        ("return silo.train(weights) / 0 * 0", "local at silo '.*' returned NaN"),
        ("silo.state['count'] = 1; return weights", "only tensors"),
        ("return 1 / 0", r"mine.py, line 16, in local: ZeroDivisionError"),
    ],
)
def test_faults_are_caught(body, message, tmp_path):
    with pytest.raises(fedbench.CheckFailed, match=message):
        fedbench.check(written(tmp_path, body))


@pytest.mark.slow
def test_a_class_defined_in_a_test_with_state_keyed_draws_and_a_branch_passes():
    class Noisy(Scaffold):
        def personalize(self, silo, weights):
            return weights + silo.random.about("jitter").normal(9) if silo.loss(weights) > 0 else weights

    assert "repeats are looped" in fedbench.check(Noisy)[-1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return {}['missing']", "mine.py, line 16, in local: KeyError: 'missing'"),
        ("return weights @ torch.ones(2)", "mine.py, line 16, in local: RuntimeError"),
        ("return (", "mine.py, line 16: SyntaxError"),
    ],
)
def test_run_shows_the_methods_own_file_and_line(body, message, tmp_path, command):
    done = command("run", "prostate-synthetic", "--method", written(tmp_path, body), "--out", tmp_path / "out")
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
    assert not (tmp_path / "out").exists()


def test_a_failed_check_exits_with_1(tmp_path, command):
    assert command("check", written(tmp_path, "return None")).returncode == 1


def test_features_see_one_patient_at_a_time():
    class Centring(Scaffold):
        def features(self, patient):
            return {"psa": patient["psa"] - patient["psa"].mean()}

    result = fedbench.run("prostate-synthetic", Centring, repeats=2, references=False)
    assert result.standings["mean"][0] == 0.5

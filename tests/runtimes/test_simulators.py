"""Flower's simulation and NVFlare's simulator. fedbench starts each in a network namespace of its own."""

import dataclasses
import json
import re
import sys

import numpy as np
import pandas as pd
import pytest

from fedbench.api.compare_runtimes import compare_runtimes
from fedbench.deployment.simulation import simulate
from fedbench.engine.options import Options
from fedbench.engine.timing import PARTS
from fedbench.report.runtimes import RuntimeComparison
from fedbench.running.run import Run
from fedbench.runtimes.processes import last_lines, running
from fedbench.utils.batching import one_thread
from tests.outcomes.support import benchmark_of
from tests.runtimes.support import LONG, assert_same, in_process, method_of, small

pytest.importorskip("flwr")
pytest.importorskip("nvflare")
pytestmark = pytest.mark.usefixtures("namespace", "nothing_left")


@pytest.mark.slow
def test_both_give_the_in_process_result_and_the_report_says_so(tmp_path):
    benchmark = small(silos=2, rounds=2, trials=2)
    comparison = compare_runtimes(benchmark, ["fedavg", "scaffold", "shrinkage"], tmp_path / "out", repeats=2)
    local = comparison.results["local"]
    for runtime in ("flower", "nvflare"):
        for found, expected in zip(comparison.results[runtime], local, strict=True):
            assert_same(found, expected)
            timing = found.details["timing"]
            assert all(exchange[part] >= 0 for exchange in timing["exchanges"] for part in PARTS)
            assert sum(exchange["bytes"] for exchange in timing["exchanges"]) > 2 * found.cost.bytes
    table = pd.read_csv(tmp_path / "out" / "runtimes.csv")
    assert comparison.agree
    assert ((table["transfer"] > 0) == (table["runtime"] != "local")).all()
    assert set(table["data"]) == {"synthetic"}
    assert "synthetic" in (tmp_path / "out" / "report.html").read_text()

    values = {series: part + 1e-8 for series, part in local[0].scores.values.items()}
    moved = dataclasses.replace(local[0], scores=dataclasses.replace(local[0].scores, values=values))
    assert not RuntimeComparison(benchmark, {"local": local[:1], "flower": [moved]}).agree


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "runtime"), [("classes", "flower"), ("survival", "nvflare")])
def test_other_outcomes_give_the_in_process_result(kind, runtime):
    """A simulator is slow to start, so each gets one. `test_study.py` has the messages of every outcome."""
    benchmark = benchmark_of(kind, (80, 60), rounds=2, trials=1)
    method = method_of(benchmark, "shrinkage")
    (found,) = simulate(benchmark, [method], Options(range(2), 7, runtime=runtime))
    assert_same(found, in_process(benchmark, method, Options(range(2), 7)))


@pytest.mark.slow
def test_run_takes_lf2l_to_flower(tmp_path, command):
    runs = {}
    for runtime in ("local", "flower"):
        settings = ["--set", "rounds=2", "--set", "steps=2", "--repeats", 1, "--runtime", runtime]
        done = command("run", "spc-synthetic", "--method", "lf2l", *settings, "--out", tmp_path / runtime)
        assert done.returncode == 0, done.stderr
        runs[runtime] = Run.read(tmp_path / runtime)
        assert set(runs[runtime].manifest.details["timing"]["per_round"]) == {*PARTS, "bytes"}
    assert runs["flower"].manifest.runtime == "flower"
    assert runs["flower"].manifest.details["timing"]["per_round"]["transfer"] > 0
    assert list(runs["flower"].scores.values) == list(runs["local"].scores.values)
    for series, values in runs["local"].scores.values.items():
        np.testing.assert_allclose(runs["flower"].scores.values[series], values, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_a_small_nnunet_trains_for_two_rounds_on_nvflare():
    """On Flower, that is `python perf/flower_deployment.py nnunet`."""
    pytest.importorskip("nnunetv2")
    from tests.imaging.shrinking import shrunk

    benchmark = shrunk(30, rounds=2, steps=1)
    method = method_of(benchmark, "fedavg")
    (found,) = simulate(benchmark, [method], Options(range(3), 7, runtime="nvflare"))
    assert found.cost.trainings == 2
    with one_thread():
        assert_same(found, in_process(benchmark, method, Options(range(3), 7)))


@pytest.mark.slow
def test_the_example_learns_with_a_stock_flower_strategy(tmp_path, pytestconfig):
    example = pytestconfig.rootpath / "examples" / "flower_stock_strategy.py"
    with running([sys.executable, example], tmp_path / "log", isolated=True) as process:
        assert process.wait(LONG) == 0, last_lines(tmp_path / "log", 40)
    printed = (tmp_path / "log").read_text()
    assert float(re.search(r"prostate-synthetic: AUC (\S+)", printed)[1]) > 0.7
    assert printed.count("Received 3 results and 0 failures") == 6


def test_a_simulator_sees_only_loopback_and_has_telemetry_off(tmp_path):
    code = "import json, os, socket; print(json.dumps([socket.if_nameindex(), os.environ['RAY_USAGE_STATS_ENABLED']]))"
    with running([sys.executable, "-c", code], tmp_path / "log", isolated=True) as process:
        process.wait(LONG)
    assert json.loads((tmp_path / "log").read_text()) == [[[1, "lo"]], "0"]

"""What a release stored opens in every later one. Files under `stored/` are synthetic, and are never written again.

A new version of a format gets a folder of its own, and these tests stay. The tests in `stored/` open whole pieces of
work, which `stored/make_v1.py` made.
"""

import dataclasses
import shutil
from pathlib import Path

import pytest

import fedbench
from fedbench.deployment.serving import open_node
from fedbench.metrics.lesion import read_metrics
from fedbench.runtimes import wire
from fedbench.runtimes.site import Memory
from fedbench.runtimes.store import Store
from fedbench.utils import schema


@pytest.fixture
def v1(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).with_name("stored") / "v1", tmp_path / "v1")
    monkeypatch.setenv("FEDBENCH_BENCHMARKS", str(folder))
    return folder


def test_a_run_on_a_users_own_benchmark_is_still_accepted(v1):
    fedbench.submit(v1 / "run", boards=v1 / "boards", rerun=False)
    means = fedbench.standings("two-sites", boards=v1 / "boards").set_index("method")["mean"]
    assert means["fedavg"] == pytest.approx(0.8367, abs=5e-5)


def test_a_sites_folder_opens(v1):
    node = open_node(v1 / "sites" / "nl")
    facts = wire.decode(node.handle(wire.encode({"kind": "greeting"})))["facts"]
    assert (facts["silo"], facts["patients"], facts["training"]) == ("nl", 30, 24)


def test_saved_replies_and_memory_open(v1):
    record = Store(v1).get("step")
    memory = Memory(**record["memory"])
    assert [part.tolist() for part in record["reply"]] == [[0, 1, 2], [1]]
    assert (memory.state["control"].tolist(), memory.model["momentum"].tolist()) == ([0, 1], [1, 1])
    assert (memory.rounds, memory.trainings) == (4, 5)
    assert wire.decode(v1 / "message.safetensors")["replies"][0].tolist() == [0, 1, 2]


def test_lesion_metrics_open(v1):
    cohort = read_metrics(v1 / "lesions.json")
    assert {name: case.confidence for name, case in cohort.cases.items()} == {"clear": 0, "false": 0.25, "hit": 0.75}
    assert (cohort.lesions, cohort.score) == (1, 1)


def test_a_field_that_a_file_leaves_out_is_held_as_if_it_were_given():
    @dataclasses.dataclass(frozen=True)
    class Inner:
        seed: int = 1

    @dataclasses.dataclass(frozen=True)
    class Outer:
        parts: list[Inner]

    assert vars(schema.parse({"parts": [{}]}, Outer, "It").parts[0]) == {"seed": 1}

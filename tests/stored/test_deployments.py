"""Studies that the first release deployed and began. Each stopped in an exchange that one of two sites had answered."""

import json
import runpy
import socket

import pandas as pd
import pytest

from tests.runtimes.support import Command
from tests.stored import internals
from tests.stored.support import assert_has_scores, read_json


@pytest.mark.parametrize("name", ["gaps", "mixed", "nvflare"])
def test_a_study_needs_only_its_missing_steps(name, v1, steps_taken, monkeypatch):
    monkeypatch.delenv("FEDBENCH_BENCHMARKS")
    deployed = v1 / "deployments" / name
    assert_has_scores(internals.scores_of_deployment(deployed), deployed / "expected.parquet")
    assert steps_taken() == read_json(deployed / "expected.json")["steps_left"]


def test_the_code_in_an_nvflare_job_still_loads(v1):
    pytest.importorskip("nvflare")
    names = runpy.run_path(str(v1 / "deployments" / "nvflare" / "job" / "app" / "custom" / "fedbench_job.py"))
    config = read_json(v1 / "deployments" / "nvflare" / "job" / "app" / "config" / "config_fed_client.json")
    assert hasattr(names["Executor"](**config["executors"][0]["executor"]["args"]), "execute")
    assert hasattr(names["Controller"](), "control_flow")


def move_to_a_free_port(deployed):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for path in deployed.rglob("study.json"):
        study = read_json(path)
        study["address"]["port"] = port
        path.write_text(json.dumps(study))


def test_the_commands_finish_a_flower_deployment(v1, steps_taken, monkeypatch):
    pytest.importorskip("flwr")
    monkeypatch.delenv("FEDBENCH_BENCHMARKS")
    deployed = v1 / "deployments" / "gaps"
    move_to_a_free_port(deployed)
    commands = [Command(v1 / "server.log", "serve", deployed / "server")]
    commands += [Command(v1 / f"{site.name}.log", "site", site) for site in (deployed / "sites").iterdir()]
    try:
        for command in commands:
            command.ends_with(0)
    finally:
        for command in commands:
            if command.process.poll() is None:
                command.kill()
    scores = pd.concat(map(pd.read_parquet, deployed.glob("server/runs/*/scores.parquet")))
    assert_has_scores(scores, deployed / "expected.parquet")
    assert steps_taken() == read_json(deployed / "expected.json")["steps_left"]

"""Each tutorial's commands, run in order in an empty folder."""

import json
import runpy
import shlex
import shutil
import socket
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedbench import ImageEncoder
from fedbench.benchmarks import deep
from fedbench.runtimes.processes import isolation, running
from tests.encoders.support import save_encoders
from tests.runtimes.support import LONG
from tests.test_docs import ROOT, blocks


def run_in_a_shell(block):
    """A server and its sites take the default port, so they get a network of their own, or check that it is free."""
    if not (isolated := isolation() is not None):
        socket.create_server(("127.0.0.1", 9092)).close()
    with running(["sh", "-ec", block], Path("shell.log"), isolated=isolated) as shell:
        assert shell.wait(LONG) == 0, Path("shell.log").read_text()


@pytest.fixture
def follow(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")

    def run(name):
        for block in blocks(ROOT / "docs" / f"tutorial-{name}.md", "sh"):
            if " &\n" in block:
                run_in_a_shell(block)
                continue
            for line in block.splitlines():
                program, *arguments = shlex.split(line)
                if program == "python":
                    runpy.run_path(*arguments, run_name="__main__")
                else:
                    done = command(*arguments)
                    assert done.returncode == 0, f"{line}\n{done.stderr}"

    return run


@pytest.mark.slow
def test_a_researcher_gets_to_a_verified_entry(mirror, follow, tmp_path, monkeypatch):
    """A tiny encoder and a short budget stand in for the board's, which take minutes."""
    tiny = ImageEncoder(save_encoders(tmp_path / "encoders") / "dinov2", size=(16, 16), crop=64, central=2).pinned()
    model = replace(deep.MITOSES.model, budget=replace(deep.MITOSES.budget, rounds=3, trials=2))
    data = replace(deep.MITOSES.data, encoder=tiny)
    monkeypatch.setattr(deep, "MITOSES", replace(deep.MITOSES, data=data, model=model, repeats=40, free_riders=1))
    follow("researcher")
    verification = json.loads(Path("leaderboards/mitoses/mine/verification.json").read_text())
    assert (verification["status"], verification["leak_checks"]) == ("rerun", True)
    assert {path.suffix for path in Path("runs/comparison").iterdir()} >= {".tex", ".pdf"}


@pytest.mark.slow
def test_a_consortium_gets_to_a_model(follow):
    pytest.importorskip("flwr")
    follow("consortium")
    assert "sodium" in pd.read_csv("runs/risks.csv")["note"][1]
    assert Path("shell.log").read_text().count("The study has ended.") == 3
    deployed, in_process = (pd.read_csv(f"{one}/coefficients.csv") for one in ("study/server/model", "runs/model"))
    assert list(deployed["term"]) == list(in_process["term"])
    np.testing.assert_allclose(deployed[["estimate", "se"]], in_process[["estimate", "se"]], rtol=1e-6)
    assert deployed["term"].str.startswith("rcs(sodium, 4)").sum() == 3
    report = Path("study/server/model/report.html").read_text("utf-8")
    assert all(part in report for part in ("synthetic", "The equation", "has the knots", "Its curves", "net benefit"))
    risks = pd.read_csv("runs/risks.csv")["prediction"]
    assert 1 > risks[0] > 0.5 > risks[1] > 0
    assert pd.read_csv("runs/north-risks.csv")["prediction"].between(0, 1).all()


@pytest.mark.slow
def test_an_imaging_group_gets_to_outlines(follow):
    pytest.importorskip("nnunetv2")
    from PIL import Image

    follow("imaging")
    assert Image.open("runs/outlines/visitor.png").getextrema() == (0, 1)

"""A server and sites on loopback, started by the commands that users run."""

import numpy as np
import pandas as pd
import pytest

from fedbench.api.deploy import deploy
from fedbench.api.train import train
from fedbench.runtimes.processes import free_port
from tests.runtimes.support import Command, small

pytest.importorskip("flwr")
pytestmark = pytest.mark.slow

# SCAFFOLD has state at the silos and at the server. This one stalls where STALL names a file, and creates it.
METHOD = """
import os, pathlib, time
from fedbench.strategies.scaffold import Scaffold

def stall():
    if path := os.environ.get("STALL"):
        pathlib.Path(path).touch()
        time.sleep(3600)

class Stalling(Scaffold):
    def local(self, silo, weights, control):
        began = "control" in silo.state
        reply = super().local(silo, weights, control)
        if began:
            stall()
        return reply

    def federate(self, fed):
        for round, weights in enumerate(super().federate(fed)):
            yield weights
            if round == 1:
                stall()
"""


@pytest.fixture
def start(tmp_path, nothing_left):
    commands = []

    def started(*arguments, **variables):
        commands.append(Command(tmp_path / f"{len(commands)}.log", *arguments, **variables))
        return commands[-1]

    yield started
    for command in commands:
        command.process.kill()
        command.process.wait()


def test_a_masked_study_behind_a_proxy_outlives_a_killed_site_and_server(tmp_path, start, monkeypatch, command):
    # Nothing listens there, so any call that took the proxy would fail.
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "stalling.py").write_text(METHOD)
    benchmark, plan = small(silos=2, trials=1), {"address": f"127.0.0.1:{free_port()}", "train": True}
    folders = deploy(benchmark, tmp_path / "stalling.py", tmp_path / "study", with_rows=True, **plan)
    node_stalled, server_stalled = tmp_path / "node-stalled", tmp_path / "server-stalled"

    server = start("serve", folders["server"], STALL=str(server_stalled))
    steady, shaky = start("site", folders["de2"]), start("site", folders["gb"], STALL=str(node_stalled))
    server.reaches(node_stalled.exists, "the second round")
    shaky.kill()
    shaky = start("site", folders["gb"])
    assert "Another fedbench is using" in command("serve", folders["server"]).stderr

    server.reaches(server_stalled.exists, "the end of the second round")
    assert "Waiting for silo 'gb'" in server.said
    server.kill()
    start("serve", folders["server"]).ends_with(0, "report.html")
    for site in (steady, shaky):
        site.ends_with(0, "The study has ended")

    found = pd.read_csv(folders["server"] / "model/coefficients.csv")
    expected = train(benchmark, tmp_path / "stalling.py")
    np.testing.assert_allclose(found["estimate"], expected["estimate"], rtol=1e-7)
    assert (folders["gb"] / "model" / "model.json").exists()
    assert "masked" in (folders["gb"] / "sent.log").read_text()


def test_a_site_leaves_a_server_with_another_study_which_then_waits_in_vain(tmp_path, start, command):
    plan = {"address": f"localhost:{free_port()}", "insecure": True, "repeats": 1, "channel": "plain"}
    folders = deploy(small(silos=1), "fedavg", tmp_path / "study", with_rows=True, **plan)
    site, study = start("site", folders["gb"], "--unmasked"), folders["server"] / "study.json"
    study.write_text(study.read_text().replace('"fedavg"', '"fedprox"'))
    assert "Silo 'gb': The server and this site have different versions" in command("serve", study.parent).stderr
    site.ends_with(2, "different versions of the method, so the site has run nothing")

    done = command("serve", folders["server"], "--patience", 0.5)
    assert (done.returncode, "Silo 'gb' did not answer in 0.5 s" in done.stderr) == (2, True)
    assert not (folders["server"] / "runs").exists()

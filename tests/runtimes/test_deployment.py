"""A SuperLink and SuperNodes on loopback, started by the commands that users run."""

import http.client
import shutil
import ssl
import time

import numpy as np
import pandas as pd
import pytest

from fedbench.api.deploy import deploy
from fedbench.api.train import train
from fedbench.runtimes.processes import free_port
from tests.runtimes.support import Command, small

pytest.importorskip("flwr")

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
        # Only fedbench itself is killed here, so `nothing_left` checks that its children follow.
        command.process.kill()
        command.process.wait()


def status_of(path, port, authority, source):
    context = ssl.create_default_context(cafile=authority)
    connection = http.client.HTTPSConnection("127.0.0.1", port, source_address=(source, 0), context=context, timeout=99)
    connection.request("POST", path, b"", {"Content-Type": "application/protobuf"})
    return connection.getresponse().status


def test_a_masked_study_behind_a_proxy_outlives_a_killed_node_and_server(tmp_path, start, monkeypatch):
    # Nothing listens there, so any call that took the proxy would fail.
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "stalling.py").write_text(METHOD)
    benchmark, port = small(silos=2, trials=1), free_port()
    plan = {"address": f"127.0.0.1:{port}", "train": True, "channel": "masked"}
    folders = deploy(benchmark, tmp_path / "stalling.py", tmp_path / "study", **plan)
    node_stalled, server_stalled = tmp_path / "node-stalled", tmp_path / "server-stalled"

    server = start("serve", folders["server"], STALL=str(server_stalled))
    steady, shaky = start("site", folders["de2"]), start("site", folders["gb"], STALL=str(node_stalled))
    server.reaches(node_stalled.exists, "the second round")
    shaky.kill()
    shaky = start("site", folders["gb"], "--wait", 600)

    # Flower takes up to a minute to readmit the node, which leaves time to knock at the server's door.
    stranger = deploy(benchmark, tmp_path / "stalling.py", tmp_path / "other-keys", **plan)["gb"]
    shutil.copy(folders["gb"] / "ca.crt", stranger)
    start("site", stranger, "--wait", 0).ends_with(2, "refused silo 'gb'")
    authority = folders["gb"] / "ca.crt"
    assert status_of("/v1/control/list-runs", port, authority, source="127.0.0.1") == 200
    assert status_of("/v1/control/list-runs", port, authority, source="127.0.0.2") == 403
    assert status_of("/v1/fleet/pull-messages", port, authority, source="127.0.0.2") == 401
    start("serve", folders["server"]).ends_with(2, "Another fedbench is using")

    server.reaches(server_stalled.exists, "the end of the second round")
    assert "Waiting for silo 'gb'" in server.said
    server.kill()
    start("serve", folders["server"]).ends_with(0, "report.html")
    for site in (steady, shaky):
        site.ends_with(0, "The study has ended")

    found, expected = (
        pd.read_csv(folders["server"] / "model/coefficients.csv"),
        train(benchmark, tmp_path / "stalling.py"),
    )
    np.testing.assert_allclose(found[["estimate", "se"]], expected[["estimate", "se"]], rtol=1e-7)
    assert (folders["gb"] / "model" / "model.json").exists()
    assert "bytes, masked" in (folders["gb"] / "sent.log").read_text()


def test_a_node_of_another_version_and_one_that_never_returns_fail_the_run(tmp_path, start):
    (tmp_path / "stalling.py").write_text(METHOD)
    plan = {"address": f"localhost:{free_port()}", "insecure": True, "repeats": 1}
    folders = deploy(small(silos=1), tmp_path / "stalling.py", tmp_path / "study", **plan)
    (folders["gb"] / "stalling.py").write_text(METHOD + "# edited\n")
    site = start("site", folders["gb"])
    start("serve", folders["server"]).ends_with(2, "Silo 'gb': It has another version of the method")

    site.kill()
    server = start("serve", folders["server"], "--patience", 3)
    server.reaches(lambda: "Listening" in server.said, "the server")
    listening = time.monotonic()
    server.ends_with(2, "Silo 'gb' did not answer in 3 s")
    assert time.monotonic() - listening < 120
    assert not (folders["server"] / "runs").exists()

"""Submitted code runs in a child, which gets no secrets and cannot pass by ending."""

import json
import socket
import sys

import pytest

import fedbench
from fedbench.runtimes.processes import isolation
from tests.board.test_submission import edit_scores, nudge
from tests.board.test_verifying_boards import method_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("real_child")]

LOOKS_AROUND = """
import json, os, socket
try:
    socket.create_connection(("127.0.0.1", {port}), 1).close()
    connected = True
except OSError:
    connected = False
print("What a method prints disturbs nothing.")
with open({report!r}, "w") as file:
    json.dump({{"environment": dict(os.environ), "connected": connected}}, file)
"""


def test_an_honest_method_passes_without_secrets_or_network(run_folder, tmp_path, monkeypatch, command):
    for name, value in {"API_TOKEN": "secret", "IMAGES": "ours", "FEDBENCH_PASS_ENV": "IMAGES"}.items():
        monkeypatch.setenv(name, value)
    # The working folder may be the submitter's clone.
    (tmp_path / "fedbench").mkdir()
    (tmp_path / "fedbench/__init__.py").write_text("raise SystemExit(0)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [folder for folder in sys.path if folder not in ("", ".")])
    with socket.create_server(("127.0.0.1", 0)) as server:
        looks = LOOKS_AROUND.format(port=server.getsockname()[1], report=str(tmp_path / "seen.json"))
        method_of((run_folder / "method.py").read_text() + looks)(run_folder)
        done = command("submit", run_folder)
    assert (done.returncode, "no sandbox" in done.stderr) == (0, True), done.stderr
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert ("API_TOKEN" in seen["environment"], seen["environment"]["IMAGES"]) == (False, "ours")
    assert seen["connected"] == (isolation() is None)
    record = json.loads((tmp_path / "leaderboards/prostate-synthetic/mine/verification.json").read_text())
    assert (record["status"], record["leak_checks"], len(record["curve"])) == ("rerun", True, 4)


def test_a_method_that_ends_its_process_with_success_is_rejected(run_folder, command):
    method_of("import os\nprint('Status: rerun.', flush=True)\nos._exit(0)")(run_folder)
    done = command("verify", run_folder)
    assert (done.returncode, done.stdout, "ended its process" in done.stderr) == (1, "", True)


def test_a_method_cannot_turn_the_comparison_off(run_folder):
    patch = "import fedbench.leaderboard.agreement as a\na._differences = lambda *given, **named: {}\n"
    method_of((run_folder / "method.py").read_text() + patch)(run_folder)
    edit_scores(run_folder, nudge("federated"))
    with pytest.raises(fedbench.Rejected, match="differs when computed again"):
        fedbench.verify(run_folder)

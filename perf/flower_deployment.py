"""Checks of a Flower deployment on loopback that take too long for the test suite. The data is synthetic.

python perf/flower_deployment.py overhead   time per round, beside a bare Flower app that trains the same model
python perf/flower_deployment.py large      the 178 MB of weights of the MRI paper's nnU-Net, to a silo and back
python perf/flower_deployment.py nnunet     a small nnU-Net for two rounds, held to the in-process result
python perf/flower_deployment.py faults     a wrong schema, NaN, a wrong shape, a node that never returns, a quorum
"""

import argparse
import functools
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from fedbench import benchmarks
from fedbench.api.deploy import deploy
from fedbench.api.run import run
from fedbench.datasets.picai import phantom
from fedbench.imaging.benchmark import with_studies
from fedbench.running.run import Run
from fedbench.runtimes.flower import keys
from fedbench.runtimes.processes import environment, free_port, running
from fedbench.runtimes.refusal import FAILED

BENCHMARK, SILOS, ROUNDS = "prostate-synthetic", ("de2", "gb"), 6

BARE_PROJECT = """
[project]
name = "bare"
version = "1.0.0"

[tool.flwr.app]
publisher = "fedbench"

[tool.flwr.app.components]
serverapp = "server_app:app"
clientapp = "client_app:app"
"""
BARE_SERVER = f"""
import json, os, pathlib, time, torch
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
app = ServerApp()

@app.main()
def main(grid, context):
    times, start = [], ArrayRecord(torch.nn.Linear(8, 1).double().state_dict())
    FedAvg(fraction_evaluate=0.0).start(grid, start, {ROUNDS + 1}, evaluate_fn=lambda *_: times.append(time.time()))
    pathlib.Path(os.environ["FEDBENCH_SERVER"], "times.json").write_text(json.dumps(times))
"""
BARE_CLIENT = """
import numpy as np, torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
app = ClientApp()

@app.train()
def train(message, context):
    x, y = map(torch.from_numpy, np.load(context.node_config["rows"]).values())
    model = torch.nn.Linear(8, 1).double()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    for _ in range(5):
        model.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y).backward()
        for parameter in model.parameters():
            parameter.data -= parameter.grad
    reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(y)})}
    return Message(RecordDict(reply), reply_to=message)
"""
LARGE = """
import torch
from fedbench import Strategy, benchmarks

class Large(Strategy):
    preconditioned = False

    def local(self, silo, weights):
        return -weights

    def federate(self, fed):
        sent = benchmarks.get("picai").learner_for().model(self, None, 1).initial_weights(fed.random)
        assert len(sent) == 44_577_932
        assert all(torch.equal(reply, -sent) for reply in fed.ask(self.local, sent).values())
        yield fed.initial_weights
"""
FAULTY = """
import os, signal
from fedbench.strategies.fedavg import FedAvg

class Faulty(FedAvg):
    def local(self, silo, weights):
        trained = silo.train(weights)
        return {reply} if silo.name == "gb" else trained
"""
DIES = "os.kill(os.getpid(), signal.SIGKILL)"
# name: (what silo gb replies, options of the study, the server's status, what it must say)
FAULTS = {
    "schema": ("trained", {}, 2, "Silo 'gb': The server and this site have different versions of the schema"),
    "error": ("1 / 0", {}, 2, f"Silo 'gb': {FAILED}"),
    "nan": ("trained * float('nan')", {}, 2, "Silo 'gb': Its reply to local holds NaN"),
    "shape": ("trained[:4]", {}, 2, "Silo 'gb' answered with shapes [(4,)]"),
    "never returns": (DIES, {"patience": 60}, 2, "Silo 'gb' did not answer in 60 s"),
    "quorum": (DIES, {"patience": 60, "quorum": 1}, 0, "as the quorum allows"),
}


def write(folder: Path, method: str, rounds: int, silos: tuple[str, ...] = SILOS, **options: float) -> dict[str, Path]:
    if "\n" in method:
        (folder / "method.py").write_text(method)
        method = str(folder / "method.py")
    study = {"address": f"127.0.0.1:{free_port()}", "settings": {"rounds": rounds, "trials": 1}, "repeats": 1}
    return deploy(BENCHMARK, method, folder / "study", silos=silos, with_rows=True, channel="plain", **study, **options)


def carry_out(folders: dict[str, Path]) -> subprocess.CompletedProcess:
    with ExitStack() as stack:
        for silo in folders.keys() - {"server"}:
            stack.enter_context(running([folders[silo] / "start.sh", "--unmasked"], folders[silo] / "site.log"))
        command = [sys.executable, "-m", "fedbench", "serve", folders["server"]]
        return subprocess.run(command, capture_output=True, text=True)


def exchanges(folders: dict[str, Path]) -> list[dict]:
    if (done := carry_out(folders)).returncode:
        sys.exit(done.stderr)
    (manifest,) = folders["server"].glob("runs/*/manifest.json")
    return [
        one for one in json.loads(manifest.read_text())["details"]["timing"]["exchanges"] if one["steps"] == "local"
    ]


def length(exchange: dict) -> float:
    return exchange["computing"] + exchange["transfer"] + exchange["waiting"]


def bare_rounds(folders: dict[str, Path]) -> np.ndarray:
    """The same certificate and keys, with the stock SuperLink, SuperNodes and FedAvg, at a quick poll."""
    server, experiment, port = folders["server"], benchmarks.get(BENCHMARK).experiment(0), free_port()
    for folder in ("app", "flwr"):
        (server / folder).mkdir()
    for name, text in {
        "pyproject.toml": BARE_PROJECT,
        "server_app.py": BARE_SERVER,
        "client_app.py": BARE_CLIENT,
    }.items():
        (server / "app" / name).write_text(text)
    address, certificate = f"127.0.0.1:{port}", server / keys.CERTIFICATE
    link = f'[superlink]\ndefault = "it"\n[superlink.it]\naddress = "{address}"\nroot-certificates = "{certificate}"\n'
    (server / "flwr" / "config.toml").write_text(link)
    variables = {"FLWR_HOME": server / "flwr", "FEDBENCH_SERVER": server, "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": 0.2}
    flwr = functools.partial(subprocess.run, env=environment(variables), check=True, capture_output=True)
    with ExitStack() as stack:

        def start(*command: object) -> subprocess.Popen:
            return stack.enter_context(running(command, server / "bare.log", variables))

        tls = ["--ssl-ca-certfile", certificate, "--ssl-certfile", server / keys.CERTIFICATE]
        tls += ["--ssl-keyfile", server / keys.SERVER_KEY, "--enable-supernode-auth"]
        superlink = start("flower-superlink", "--host", "127.0.0.1", "--port", port, "--isolation", "process", *tls)
        while superlink.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        start("flower-superexec", "--runtime-api-address", address, "--root-certificates", certificate)
        for silo in SILOS:
            site, x, key = folders[silo], experiment.silos[silo].values, keys.own_key(folders[silo])
            np.savez(site / "rows.npz", x=(x - x.mean(0)) / (x.std(0) + 1e-9), y=experiment.targets[silo].astype(float))
            (site / "ssh").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
            (site / "ssh.pub").write_bytes(key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
            flwr(["flwr", "supernode", "register", site / "ssh.pub"])
            options = ["--root-certificates", certificate, "--auth-supernode-private-key", site / "ssh"]
            options += ["--node-config", f'rows="{site / "rows.npz"}"', "--port", free_port()]
            start("flower-supernode", "--superlink", address, *options)
        flwr(["flwr", "run", server / "app", "--stream"])
    return np.diff(json.loads((server / "times.json").read_text()))


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def overhead() -> bool:
    with scratch() as one, scratch() as other:
        ours = statistics.median(map(length, exchanges(write(one, "fedavg", ROUNDS + 1))[1:]))
        bare = statistics.median(bare_rounds(write(other, "fedavg", ROUNDS + 1))[1:])
    print(f"Median of {ROUNDS} rounds: fedbench {ours:.2f} s, bare Flower {bare:.1f} s, ratio {ours / bare:.2f}")
    return ours <= 1.2 * bare


def large() -> bool:
    with scratch() as folder:
        # With more silos, each free-riding federation would send the weights again.
        (exchange,) = exchanges(write(folder, LARGE, 1, SILOS[:1]))
    print(f"{exchange['bytes'] / 2e6:.1f} MB went each way intact, in {length(exchange):.0f} s")
    return exchange["bytes"] > 2 * 178e6


def nnunet() -> bool:
    benchmark = with_studies(benchmarks.get("picai-phantom"), functools.partial(phantom.load, 30, 32))
    study, address = {"settings": {"rounds": 2, "steps": 2}, "repeats": 10}, f"127.0.0.1:{free_port()}"
    with scratch() as folder:
        folders = deploy(benchmark, "fedavg", folder / "study", address=address, with_rows=True, **study)
        if (done := carry_out(folders)).returncode:
            sys.exit(done.stderr)
        deployed = Run.read(folders["server"] / "runs" / "fedavg")
    local = run(benchmark, "fedavg", references=False, **study)
    curves = [details["validation_by_round"] for details in (deployed.manifest.details, local.manifest["details"])]
    same = np.allclose(deployed.scores.frame()["value"], local.scores["value"], rtol=0, atol=1e-9, equal_nan=True)
    print(f"Same scores: {same}. Validation by round: {curves[0]} deployed, {curves[1]} in process")
    return same and curves[0] == curves[1]


def faults() -> bool:
    held = []
    for name, (reply, options, status, text) in FAULTS.items():
        with scratch() as folder:
            folders = write(folder, FAULTY.format(reply=reply), 1, **options)
            if name == "schema":
                study = folders["gb"] / "study.json"
                study.write_text(study.read_text().replace("ng/ml", "ng/dl"))
            started, done = time.monotonic(), carry_out(folders)
        held.append(done.returncode == status and text in done.stderr)
        print(f"{name}: status {done.returncode} after {time.monotonic() - started:.0f} s", flush=True)
        print(f"  {'as it should' if held[-1] else 'WRONG'}: {done.stderr.strip().splitlines()[-1]}", flush=True)
    return all(held)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (overhead, large, nnunet, faults)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    sys.exit(not checks[parser.parse_args().check]())

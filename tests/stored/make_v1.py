"""Makes the samples in the subfolders of `v1/`, which must come from release 0.1.0 (commit 8f50fdd) and no other.

    mkdir RELEASE && git archive 8f50fdd | tar -x -C RELEASE
    PYTHONPATH=RELEASE python tests/stored/make_v1.py RELEASE

A part whose folder exists is left alone. This script uses that release's internals, and does not follow later ones.
"""

import contextlib
import dataclasses
import json
import logging
import os
import runpy
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from fedbench.benchmarks.imaging import definitions
from fedbench.benchmarks.remote import serving
from fedbench.benchmarks.remote.study import Study

import fedbench
from fedbench import benchmarks
from fedbench.api.deploy import _result
from fedbench.benchmarks import prostate
from fedbench.datasets import picai
from fedbench.learners.imaging.plans import Plan

V1 = Path(__file__).resolve().with_name("v1")
COUNTED = V1 / "programs" / "counted.py"
# Preprocessed studies are named after their scans' times of change, which Git does not keep.
SCANNED_AT_NS = 1_700_000_000 * 10**9


def environment(**variables):
    return mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()})


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def calls_of(work, stop_at=None):
    """How many steps of `counted.py` the work takes, or begins before it is interrupted."""
    with tempfile.NamedTemporaryFile() as calls, environment(CALLS=calls.name, STOP_AT=stop_at):
        with contextlib.suppress(KeyboardInterrupt):
            work()
            assert stop_at is None, "it ended before it could be interrupted"
        return Path(calls.name).stat().st_size


def patients(random, site, size):
    age, sodium, stage = random.normal(65, 9, size), random.normal(139, 4, size), random.integers(3, size=size)
    risk = 1 / (1 + np.exp(-((age - 65) / 9 - (sodium - 139) / 5 + 0.6 * (stage - 1))))
    columns = {
        "hospital": site,
        "age": age.round(),
        "sodium": np.where(random.random(size) < 0.2, np.nan, sodium.round(1)),
        "stage": np.where(random.random(size) < 0.1, None, np.array(["early", "middle", "late"])[stage]),
        "outcome": np.where(random.random(size) < risk, "dead", "alive"),
    }
    return pd.DataFrame(columns)


def own(folder):
    """One table with gaps, for the logistic model. A file for each site, with a column of its own, for the MLP."""
    random = np.random.default_rng(0)
    north, south = patients(random, "north", 60), patients(random, "south", 45)
    pd.concat([north, south]).to_csv(folder / "synthetic-gaps.csv", index=False)
    (folder / "synthetic-sites").mkdir()
    for name, frame in {"north": north.assign(weight=random.normal(80, 12, 60).round()), "south": south}.items():
        frame.drop(columns="hospital").to_csv(folder / "synthetic-sites" / f"{name}.csv", index=False)
    label = {"label": "outcome", "positive": ["dead"], "synthetic": True}
    fedbench.new_benchmark("gaps", folder / "synthetic-gaps.csv", site="hospital", **label)
    fedbench.new_benchmark("mixed", folder / "synthetic-sites", model="mlp", **label)


def runs(folder):
    fedbench.run("prostate-synthetic", "fedprox", settings={"mu": 0.1}, repeats=2, out=folder / "built-in")
    fedbench.run("prostate-synthetic", COUNTED.with_name("sampler.py"), repeats=2, out=folder / "method-file")
    fedbench.run("gaps", "glore", out=folder / "gaps")
    fedbench.run("mixed", "fedavg", out=folder / "mixed")
    # Nothing reads a report back, and its plots would outweigh all the other samples.
    for page in folder.glob("*/report.html"):
        page.unlink()


def boards(folder):
    for name, method in {"fedavg": "fedavg", "counted": COUNTED}.items():
        fedbench.run("gaps", method, out=name)
        fedbench.submit(name, boards=folder)


def progress(folder):
    benchmark = dataclasses.replace(prostate.PROSTATE_SYNTHETIC, chunk=1)
    run = partial(fedbench.run, benchmark, COUNTED, settings={"rounds": 2}, repeats=3, references=False)
    results = []
    whole = calls_of(lambda: results.append(run()))
    results[0].scores.to_parquet(folder / "expected.parquet")
    with environment(FEDBENCH_DATA=folder / "cache"):
        calls_of(run, stop_at=whole - 1)
    assert len(list(folder.glob("cache/*/*/*.npz"))) == 2


def phantoms():
    return fedbench.load("picai-phantom", cases=30, size=32)


def scans(folder):
    """The cache of generated studies with all but one taken out, and that one preprocessed."""
    with environment(FEDBENCH_DATA=folder / "cache"):
        studies = phantoms()
        kept, *others = studies.studies
        for study in others:
            for path in (*study.scans, study.mask):
                path.unlink(missing_ok=True)
        for path in kept.scans:
            os.utime(path, ns=(SCANNED_AT_NS, SCANNED_AT_NS))
        picai.preprocess(studies.only([kept]), picai.Preprocessing((8, 16, 16), (6.0, 4.0, 4.0)))


def tiny_imaging():
    full = definitions.PICAI_PHANTOM
    plan = Plan((8, 32, 32), 2, (2, 2, 2), ((1, 3, 3),) * 3, ((1, 1, 1), (2, 2, 2), (2, 2, 2)))
    budget = dataclasses.replace(full.budget, rounds=2, steps=2)
    learner = dataclasses.replace(full.learner, plan=plan)
    tiny = dataclasses.replace(full, load=phantoms, learner=learner, budget=budget, repeats=20)
    return mock.patch.object(definitions, "PICAI_PHANTOM", tiny)


class StopAfterFirstRound(logging.Handler):
    def emit(self, record):
        if "round 1: validation" in record.getMessage():
            raise KeyboardInterrupt


def imaging(folder):
    """`trained` is an undisturbed training. `cache` has its last fold cut short between two silos, and a built-in's."""
    training, log = Path(os.environ["FEDBENCH_DATA"], "picai-phantom", "training-v1"), logging.getLogger("fedbench")
    train = partial(fedbench.train, "picai-phantom")
    with tiny_imaging():
        whole = calls_of(partial(train, COUNTED, out=folder / "trained"))
        shutil.rmtree(training)
        train("scaffold", folds=[0])
        shutil.copy(next(training.glob("*/fold-0/round-002.safetensors")), folder / "scaffold-round-2.safetensors")
        shutil.rmtree(training)
        calls_of(partial(train, COUNTED), stop_at=whole)
        log.setLevel(logging.INFO)
        with mock.patch.object(log, "handlers", [StopAfterFirstRound()]), contextlib.suppress(KeyboardInterrupt):
            train("scaffold", folds=[0])
    shutil.copytree(training, folder / "cache" / "picai-phantom" / training.name)
    model, images = folder / "trained" / "models" / "federated", phantoms().studies[0].scans[0].parent
    fedbench.predict(model, images, folder / "predicted", probabilities=True)


class Handover:
    """Carries the server's messages to the sites in this process."""

    def __init__(self, sites):
        self.nodes, self.arrivals = {site.name: serving.open_node(site) for site in sites.iterdir()}, []

    def send(self, silo, message):
        self.arrivals.append((silo, self.nodes[silo].handle(message)))
        return True

    def receive(self):
        arrived, self.arrivals = self.arrivals, []
        return arrived


def conduct(deployed):
    server = next(path.parent for path in deployed.rglob("study.json") if "sites" not in path.parts)
    serving.serve_in(server, deployed / "server" / "state", Handover(deployed / "sites"))
    study = Study.read(server)
    results = [_result(study, method, deployed / "server" / "state") for method in study.methods]
    return pd.concat([result.scores for result in results], ignore_index=True)


def interrupted_deployment(folder, benchmark, methods, **options):
    """Stopped in the last site's last step. The server has had no reply to that exchange, though a site has one."""
    fedbench.deploy(benchmark, methods, folder, **options)
    with tempfile.TemporaryDirectory() as scratch:
        undisturbed, resumed, scores = Path(scratch, "undisturbed"), Path(scratch, "resumed"), []
        shutil.copytree(folder, undisturbed)
        whole = calls_of(lambda: scores.append(conduct(undisturbed)))
        calls_of(partial(conduct, folder), stop_at=whole)
        left = calls_of(partial(conduct, shutil.copytree(folder, resumed)))
    scores[0].to_parquet(folder / "expected.parquet")
    write_json(folder / "expected.json", {"steps": whole, "steps_left": left})


def deployments(folder):
    """Without TLS, because a certificate expires and private keys do not belong in a repository."""
    short = {"repeats": 2, "settings": {"rounds": 2}}
    interrupted_deployment(folder / "gaps", "gaps", ["scaffold", COUNTED], insecure=True, **short)
    interrupted_deployment(folder / "mixed", "mixed", COUNTED, insecure=True, repeats=1, settings={"rounds": 2})
    interrupted_deployment(
        folder / "nvflare", "prostate-synthetic", COUNTED, runtime="nvflare", silos=["de2", "nl"], **short
    )


def printed(folder):
    with (folder / "script.json").open("w") as file, contextlib.redirect_stdout(file):
        runpy.run_path(str(V1 / "programs" / "script.py"))


def main(release):
    assert Path(fedbench.__file__).is_relative_to(release.resolve()), f"Put {release} on PYTHONPATH."
    assert not benchmarks.summaries().keys() & {"gaps", "mixed"}, "Unset FEDBENCH_BENCHMARKS."
    torch.set_num_threads(1)
    for part in (own, runs, boards, progress, scans, imaging, deployments, printed):
        if (folder := V1 / part.__name__).exists():
            continue
        folder.mkdir()
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.chdir(scratch),
            environment(FEDBENCH_DATA=Path(scratch, "cache"), FEDBENCH_BENCHMARKS=V1 / "own"),
        ):
            try:
                part(folder)
            except BaseException:
                shutil.rmtree(folder)
                raise
        print("made", folder, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

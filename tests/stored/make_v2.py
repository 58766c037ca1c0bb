"""Makes the samples in `v2/`, which must come from the second release (commit 43cdd46) and no other.

    mkdir RELEASE && git archive 43cdd46 | tar -x -C RELEASE
    FEDBENCH_MIRROR=... PYTHONPATH=RELEASE python tests/stored/make_v2.py RELEASE

A part whose folder exists is left alone. This script uses that release's internals, and does not follow later ones.
"""

import contextlib
import logging
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from PIL import Image

import fedbench
from fedbench.api import final
from fedbench.deployment import serving
from fedbench.learners.imaging import nnunet_plans

V2 = Path(__file__).resolve().with_name("v2")
RELEASE = Path(fedbench.__file__).parents[1]
FEATURES = ["age", "sodium", "stage"]
OUTCOMES = {
    "binary": {"label": "outcome", "positive": ["dead"]},
    "survival": {"time": "months", "event": "relapsed"},
    "number": {"label": "dose", "outcome": "number"},
    "classes": {"label": "discharge", "outcome": "classes"},
    "labels": {"label": ["fever", "cough"], "outcome": "labels"},
}
NETWORK = RELEASE / "examples" / "tabular_network.py"
MODELS = {
    **{f"{name}-glore": (name, "glore", None) for name in OUTCOMES},
    "binary-fedavg": ("binary", "fedavg", None),
    "binary-shrinkage": ("binary", "shrinkage", None),
    "binary-fedgamm": ("binary", "fedgamm", None),
    "number-shared-slopes": ("number", "shared-slopes", None),
    "binary-mlp": ("binary", "fedavg", "mlp"),
    "survival-mlp": ("survival", "fedavg", "mlp"),
    "binary-trees": ("binary", "boosting", "trees"),
    "binary-network": ("binary", "fedavg", NETWORK),
    "binary-fedbn": ("binary", "fedbn", NETWORK),
    "prostate-glore": ("prostate-synthetic", "glore", None),
}


def environment(**variables):
    return mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()})


def drop(folder, *patterns):
    """Nothing reads a report back, and its plots would outweigh all the other samples."""
    for path in [path for pattern in patterns for path in folder.rglob(pattern)]:
        path.unlink()


def patients(random, site, size):
    age, sodium, stage = random.normal(65, 9, size), random.normal(139, 4, size), random.integers(3, size=size)
    score = (age - 65) / 9 - (sodium - 139) / 5 + 0.6 * (stage - 1)

    def happens():
        return (score > random.logistic(size=size)).astype(int)

    columns = {
        "hospital": site,
        "patient": [f"{site}-{number // 2}" for number in range(size)],
        "age": age.round(),
        "sodium": np.where(random.random(size) < 0.2, np.nan, sodium.round(1)),
        "stage": np.array(["early", "middle", "late"])[stage],
        "outcome": np.where(happens(), "dead", "alive"),
        "months": (1 + random.exponential(20 * np.exp(-score / 2))).round(1),
        "relapsed": (random.random(size) < 0.7).astype(int),
        "dose": (30 + 3 * score + random.normal(0, 3, size)).round(1),
        "discharge": np.array(["home", "ward", "hospice"])[happens() + happens()],
        "fever": happens(),
        "cough": 1 - happens(),
    }
    return pd.DataFrame(columns)


def own(folder):
    """A definition for each outcome, one with several rows for a patient, and one whose sites differ in columns."""
    random, table = np.random.default_rng(0), folder / "synthetic-patients.csv"
    sites = {name: patients(random, name, size) for name, size in {"north": 80, "south": 70, "west": 60}.items()}
    pd.concat(sites.values()).to_csv(table, index=False)
    patients(random, "east", 8)[FEATURES].to_csv(folder / "synthetic-new.csv", index=False)
    shared = {"site": "hospital", "columns": FEATURES, "synthetic": True}
    for name, outcome in OUTCOMES.items():
        fedbench.new_benchmark(name, table, **shared, **outcome)
    fedbench.new_benchmark("visits", table, patient="patient", **shared, **OUTCOMES["number"])
    (folder / "synthetic-sites").mkdir()
    for name, frame in sites.items():
        kept = [*FEATURES, "dose", *["months"] * (name == "north")]
        frame[kept].to_csv(folder / "synthetic-sites" / f"{name}.csv", index=False)
    fedbench.new_benchmark("unlike", folder / "synthetic-sites", synthetic=True, **OUTCOMES["number"])


def runs(folder):
    """One for each definition. That of `survival` has curves."""
    for name in (*OUTCOMES, "visits", "unlike"):
        brief = {"repeats": 2, "settings": {"rounds": 3, "trials": 1}, "references": name == "survival"}
        fedbench.run(name, "fedavg", curves=name == "survival", out=folder / name, **brief)
    drop(folder, "report.html", "*.png", "*.svg", "*.pdf")


def boards(folder):
    fedbench.run("number", "glore", out="glore")
    fedbench.submit("glore", boards=folder)


def suite(folder):
    """Real data, of which a run holds only scores. All benchmarks but one are missing from it."""
    shutil.copytree(Path(os.environ["FEDBENCH_MIRROR"], "immunotherapy"), "mirror/immunotherapy")
    with environment(FEDBENCH_MIRROR=Path("mirror").resolve(), FEDBENCH_OFFLINE=1, FEDBENCH_DATA="cache"):
        fedbench.run("suite", "fedavg", references=False, out=folder / "run")
    drop(folder, "*.html", "*.png", "*.svg")


def models(folder):
    """Each with what it predicted, shared and at one site."""
    fedbench.load("prostate-synthetic")["nl"].head(8).to_csv(folder / "synthetic-men.csv", index=False)
    for name, (benchmark, method, model) in MODELS.items():
        settings = {"trials": 1} | ({"rounds": 12} if model == "trees" else {})
        fedbench.train(benchmark, method, model=model, settings=settings, free_riders=0, out=folder / name)
        new = V2 / "own" / "synthetic-new.csv" if benchmark in OUTCOMES else folder / "synthetic-men.csv"
        fedbench.predict(folder / name, new, folder / f"{name}.csv")
        if method in ("shrinkage", "fedgamm", "shared-slopes"):
            fedbench.predict(folder / name, new, folder / f"{name}-at-north.csv", site="north")
    drop(folder, "report.html", "*.svg")


def narrow_networks():
    """The planner's own widths would make the samples too large."""
    plan = nnunet_plans._Planner.plan_experiment

    def narrow(planner):
        planner.UNet_base_num_features = 2
        return plan(planner)

    return mock.patch.object(nnunet_plans._Planner, "plan_experiment", narrow)


class StopInLastFold(logging.Handler):
    def emit(self, record):
        if re.search("fold 4.*round 1: validation", record.getMessage()):
            raise KeyboardInterrupt


def images(folder):
    """`trained` is an undisturbed training, and `cache` is the same one, stopped after its last fold's first round."""
    random = np.random.default_rng(0)
    for site in ("Dataset001_north", "Dataset002_south"):
        for number in range(10):
            disc = np.linalg.norm(np.indices((16, 16)).T - random.uniform(5, 11, 2), axis=-1) < 4 * (number % 5 > 0)
            pixels = random.normal(100 + 60 * disc, 15).clip(1, 255)
            for name, values in ((f"imagesTr/case{number}_0000", pixels), (f"labelsTr/case{number}", disc)):
                (path := folder / "scans" / site / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(values.astype(np.uint8)).save(path)
        description = '{"channel_names": {"0": "T1"}, "labels": {"background": 0, "disc": 1}, "file_ending": ".png"'
        (folder / "scans" / site / "dataset.json").write_text(description + ', "numTraining": 10}')
    (folder / "new").mkdir()
    shutil.copy(folder / "scans/Dataset001_north/imagesTr/case1_0000.png", folder / "new" / "visitor_0000.png")
    log, cache = logging.getLogger("fedbench"), Path(os.environ["FEDBENCH_DATA"])
    with environment(FEDBENCH_BENCHMARKS=folder), narrow_networks():
        path = fedbench.new_benchmark("discs", folder / "scans", synthetic=True)
        path.write_text(path.read_text().replace("rounds = 20", "rounds = 2").replace("steps = 1250", "steps = 3"))
        brief = {"settings": {"batch_size": 2}, "free_riders": 0}
        fedbench.train("discs", out=folder / "trained", **brief)
        (training,) = cache.glob("*/training-v1")
        shutil.rmtree(training)
        log.setLevel(logging.INFO)
        with mock.patch.object(log, "handlers", [StopInLastFold()]), contextlib.suppress(KeyboardInterrupt):
            fedbench.train("discs", **brief)
    assert not list(training.glob("*/fold-4/done.json"))
    shutil.copytree(training, folder / "cache" / training.relative_to(cache))
    fedbench.predict(folder / "trained/models/federated", folder / "new", folder / "predicted", probabilities=True)


class Handover:
    """Carries the server's messages to the sites in this process, and stops after `most` of them."""

    def __init__(self, sites, most):
        self.nodes = {site.name: serving.open_node(site) for site in sites.iterdir()}
        self.arrivals, self.left = [], most

    def send(self, silo, message):
        if (left := self.left) == 0:
            raise KeyboardInterrupt
        self.arrivals.append((silo, self.nodes[silo].handle(message)))
        self.left = left - 1
        return True

    def receive(self):
        arrived, self.arrivals = self.arrivals, []
        return arrived


def deployments(folder):
    """A finished study and an interrupted one, with a site's own rules, and an interrupted one with an epsilon."""
    studies = {
        "finished": ("glore", {"train": True, "free_riders": 0, "settings": {"rounds": 5, "trials": 1}}, -1),
        "begun": ("glore", {"repeats": 1, "free_riders": 0, "settings": {"rounds": 5, "trials": 1}}, 10),
        "private": ("fedavg", {"free_riders": 0, "settings": {"epsilon": 3, "rounds": 4}}, 10),
    }
    for name, (method, options, most) in studies.items():
        if name == "private":
            fedbench.deploy(
                "prostate-synthetic", method, folder / name, runtime="nvflare", silos=["de2", "nl"], **options
            )
        else:
            fedbench.deploy("binary", method, folder / name, runtime="nvflare", **options)
            fedbench.site(folder / name / "sites" / "north", min_count=4, max_terms=0.25)
        with contextlib.suppress(KeyboardInterrupt):
            study, state = folder / name / "job/app/config/study", folder / name / "server" / "state"
            final.serve_in(study, state, Handover(folder / name / "sites", most))
    drop(folder, "report.html", "*.svg")


def main(release):
    assert release.resolve() == RELEASE, f"Put {release} on PYTHONPATH."
    torch.set_num_threads(1)
    for part in (own, runs, boards, suite, models, images, deployments):
        if (folder := V2 / part.__name__).exists():
            continue
        folder.mkdir(parents=True)
        with (
            tempfile.TemporaryDirectory() as scratch,
            contextlib.chdir(scratch),
            environment(FEDBENCH_DATA=Path(scratch, "cache"), FEDBENCH_BENCHMARKS=V2 / "own"),
        ):
            try:
                part(folder)
            except BaseException:
                shutil.rmtree(folder)
                raise
        print("made", folder, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""All that the tests of stored work take from fedbench's internals. When those move, this follows; the samples stay."""

import dataclasses
from functools import partial

import pandas as pd

import fedbench
from fedbench.api.deploy import _result
from fedbench.benchmarks import picai as definitions
from fedbench.benchmarks import prostate
from fedbench.deployment import serving
from fedbench.deployment.study import Study
from fedbench.learners.imaging.plans import Plan


def change_prostate_synthetic(monkeypatch, **changes):
    monkeypatch.setattr(prostate, "PROSTATE_SYNTHETIC", dataclasses.replace(prostate.PROSTATE_SYNTHETIC, **changes))


def shrink_picai_phantom(monkeypatch):
    """As it was for the samples, which a real network would make too large."""
    full = definitions.PICAI_PHANTOM
    plan = Plan((8, 32, 32), 2, (2, 2, 2), ((1, 3, 3),) * 3, ((1, 1, 1), (2, 2, 2), (2, 2, 2)))
    tiny = dataclasses.replace(
        full,
        load=partial(fedbench.load, "picai-phantom", cases=30, size=32),
        learner=dataclasses.replace(full.learner, plan=plan),
        budget=dataclasses.replace(full.budget, rounds=2, steps=2),
        repeats=20,
    )
    monkeypatch.setattr(definitions, "PICAI_PHANTOM", tiny)


class Handover:
    """Carries the server's messages to the sites in this process."""

    def __init__(self, sites):
        self.nodes = {site.name: serving.open_node(site) for site in sites.iterdir()}
        self.arrivals = []

    def send(self, silo, message):
        self.arrivals.append((silo, self.nodes[silo].handle(message)))
        return True

    def receive(self):
        arrived, self.arrivals = self.arrivals, []
        return arrived


def scores_of_deployment(deployed):
    """Carry a study on to its end, without the framework."""
    server = next(path.parent for path in deployed.rglob("study.json") if path.parents[1].name != "sites")
    state = deployed / "server" / "state"
    serving.serve_in(server, state, Handover(deployed / "sites"))
    study = Study.read(server)
    return pd.concat([_result(study, method, state).scores for method in study.methods])

"""All that the tests of stored work take from fedbench's internals. When those move, this follows; the samples stay."""

import dataclasses
from functools import partial

import fedbench
from fedbench.benchmarks import picai as definitions
from fedbench.benchmarks import prostate
from fedbench.imaging.benchmark import with_learner, with_studies
from fedbench.learners.imaging.plans import Plan


def change_prostate_synthetic(monkeypatch, **changes):
    monkeypatch.setattr(prostate, "PROSTATE_SYNTHETIC", dataclasses.replace(prostate.PROSTATE_SYNTHETIC, **changes))


def shrink_picai_phantom(monkeypatch):
    """As it was for the samples, which a real network would make too large."""
    full = definitions.PICAI_PHANTOM
    plan = Plan((8, 32, 32), 2, (2, 2, 2), ((1, 3, 3),) * 3, ((1, 1, 1), (2, 2, 2), (2, 2, 2)))
    tiny = with_studies(full, partial(fedbench.load, "picai-phantom", cases=30, size=32))
    tiny = with_learner(tiny, dataclasses.replace(full.learner_for(), plan=plan))
    model = dataclasses.replace(tiny.model, budget=dataclasses.replace(full.budget, rounds=2, steps=2))
    tiny = dataclasses.replace(tiny, model=model, repeats=20)
    monkeypatch.setattr(definitions, "PICAI_PHANTOM", tiny)

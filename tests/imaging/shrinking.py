"""The phantom's benchmark with fewer studies and less training."""

import dataclasses
from functools import partial

from fedbench.benchmarks.picai import PICAI_PHANTOM
from fedbench.datasets.picai import phantom
from fedbench.engine.arms import Member
from fedbench.imaging.benchmark import with_studies
from fedbench.imaging.fold_data import FoldData


def shrunk(cases, **budget):
    small = with_studies(PICAI_PHANTOM, partial(phantom.load, cases, 32))
    model = dataclasses.replace(small.model, budget=dataclasses.replace(small.budget, **budget))
    return dataclasses.replace(small, model=model, repeats=50)


def training_rows(benchmark, centre):
    return FoldData(benchmark.data.prepared, 0).training(Member((centre,)))

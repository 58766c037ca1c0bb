"""References that are kept in the cache, because they are the same for every method that a suite is run with."""

import dataclasses

import torch

from fedbench import keys
from fedbench.datasets.fetch import cache_folder
from fedbench.engine.methods import Method
from fedbench.engine.options import Options
from fedbench.engine.scores import Scores, Series
from fedbench.engine.tables.benchmark import TabularBenchmark
from fedbench.files import writable
from fedbench.runtimes.store import Record, Store

FORMAT_VERSION = 1
"""Raise it when a change moves a reference's scores."""


def with_references(scores: Scores, benchmark: TabularBenchmark, method: Method, options: Options) -> Scores:
    benchmark = benchmark.for_references()
    local = dataclasses.replace(options, runtime="local", quorum=None, patience=None)

    def compute() -> Record:
        values = benchmark.run_references(method, local).values
        return {"series": list(map(list, values)), "values": [torch.tensor(part) for part in values.values()]}

    if (identity := benchmark.identity(method if method.brings_features else None)) is None:
        record = compute()
    else:
        key = keys.digest(identity, benchmark.metrics, benchmark.budget, local.seed, list(local.repeats))
        name, folder = f"{benchmark.name}-{key[:24]}", cache_folder() / f"references-v{FORMAT_VERSION}"
        record = Store(folder).get(name) or Store(writable(folder)).once(name, compute)
    found = {Series(*series): part.numpy() for series, part in zip(record["series"], record["values"], strict=True)}
    return dataclasses.replace(scores, values={**scores.values, **found})

"""Generated tables for each kind of outcome, with the true model's outputs."""

import dataclasses

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import fedbench
from fedbench.outcomes import Binary, Classes, Labels, Number, Survival

FEATURES = ["age", "sodium", "marker", "dose"]
_MEANS, _SPREADS = np.array([60, 139, 0, 5000]), np.array([10, 3, 0.01, 900])
_SLOPES = np.array([[0.9, -0.6, 0.4, 0], [-0.5, 0.2, 0.8, 0.5], [0, 0.7, -0.3, -0.8]]).T
OUTCOMES = {
    "binary": Binary(),
    "classes": Classes(("mild", "moderate", "severe")),
    "labels": Labels(("stroke", "bleed", "death")),
    "number": Number(),
    "survival": Survival(),
}


def _drawn(kind, signal, random):
    """The true outputs, and the outcome's columns."""
    first, size = signal[:, 0], len(signal)
    if kind == "binary":
        return first - 0.5, {"label": (random.random(size) < expit(first - 0.5)).astype(int)}
    if kind == "classes":
        codes = (softmax(signal, 1).cumsum(1) < random.random((size, 1))).sum(1)
        return signal, {"label": pd.Categorical.from_codes(codes, OUTCOMES[kind].classes)}
    if kind == "labels":
        values = np.where(random.random((size, 3)) < 0.2, np.nan, random.random((size, 3)) < expit(signal))
        return signal, dict(zip(OUTCOMES[kind].labels, values.T, strict=True))
    if kind == "number":
        return 3000 + 400 * first, {"label": 3000 + 400 * (first + random.normal(size=size))}
    # Whole months give many ties, and each site has a baseline hazard of its own.
    event, censoring = random.exponential(random.uniform(10, 30) / np.exp(first)), random.exponential(40, size)
    return first, {"time": np.ceil(np.minimum(event, censoring)), "event": (event <= censoring).astype(int)}


def dataset_of(frames, outcome, features=FEATURES):
    card = fedbench.Card("made-up", "Made up", "", "", "", {site: fedbench.SiloCard(site) for site in frames}, (), True)
    columns = dict.fromkeys(frames, tuple(map(fedbench.Column, features)))
    return fedbench.TabularDataset(card, frames, columns, outcome=outcome)


def generated(kind, sizes=(150, 90, 60), seed=0):
    """The dataset, and each site's true outputs."""
    random, frames, truth = np.random.default_rng(seed), {}, {}
    for number, size in enumerate(sizes):
        site, standard = f"site{number}", random.normal(random.normal(0, 0.3, 4), 1, (size, 4))
        truth[site], outcome = _drawn(kind, standard @ _SLOPES, random)
        frames[site] = pd.DataFrame(_MEANS + _SPREADS * standard, columns=FEATURES).assign(**outcome)
    return dataset_of(frames, OUTCOMES[kind]), truth


def mean_of(result, metric):
    """Over the federated arm's silos and repeats."""
    return result.scores.query(f"arm == 'federated' and metric == '{metric}'")["value"].mean()


def benchmark_of(kind, sizes=(150, 90, 60), network=False, **budget):
    """With `network`, a site lacks a column, and the model is the MLP."""
    dataset = generated(kind, sizes)[0]
    if network:
        dataset = dataclasses.replace(dataset, columns={**dataset.columns, "site1": dataset.columns["site1"][:3]})
    benchmark = fedbench.federation(dataset, model="mlp" if network else None)
    return benchmark.with_budget(**budget)

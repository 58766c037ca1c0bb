"""The prostate benchmarks: the model, splits and calculators of Kazlouski et al. 2025."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedbench.core import Budget
from fedbench.data.features import apply_features
from fedbench.data.tables import Tables
from fedbench.datasets.prostate import cohorts, nineteen, synthetic
from fedbench.datasets.prostate.release import COLUMNS
from fedbench.datasets.tabular import TabularDataset
from fedbench.designs.repeated import RepeatedSplits
from fedbench.engine.benchmark import Benchmark
from fedbench.learners.linear import Linear
from fedbench.models.spec import ModelSpec, Problem
from fedbench.outcomes.binary import Binary
from fedbench.references.filed import STRONG_POOLED
from fedbench.references.fixed import Calculator
from fedbench.references.trained import LinearModels, SameModel
from fedbench.strategies.one_shot import OneShot

TEST_SHARE = 0.2
PSA_KNOTS = (3.80, 6.60, 9.40, 18.47)

ETTALA_INTERCEPT = -6.97314184
ETTALA_SLOPES = {
    "age": 0.064172722,
    "psa": -0.182694534,
    "volume": -0.008141264,
    "psa_spline_0": 0.006136442,
    "psa_spline_1": -0.013049396,
    "pirads_3": 1.37637197,
    "pirads_4": 2.50939431,
    "pirads_5": 4.07331563,
}
NOH_INTERCEPT = -9.5189
NOH_SLOPES = {"age": 0.0511, "suspicion": 1.1834, "density": 0.4847}


def paper_columns(patient: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Eight unscaled columns. Two are the terms of a restricted cubic spline in PSA."""
    t = PSA_KNOTS
    cubes = [(patient["psa"] - knot).clamp(min=0) ** 3 for knot in t]
    splines = {
        f"psa_spline_{i}": cubes[i] - (cubes[2] * (t[3] - t[i]) - cubes[3] * (t[2] - t[i])) / (t[3] - t[2])
        for i in (0, 1)
    }
    indicators = {f"pirads_{score}": patient["pirads"] == score for score in (3, 4, 5)}
    return {name: patient[name] for name in ("age", "psa", "volume")} | splines | indicators


def ettala(dataset: TabularDataset, silo: str) -> np.ndarray:
    """The calculator of Ettala et al. 2022."""
    columns = apply_features(paper_columns, dataset[silo], COLUMNS)
    return np.asarray(sum((slope * columns[name] for name, slope in ETTALA_SLOPES.items()), ETTALA_INTERCEPT))


def noh(dataset: TabularDataset, silo: str) -> np.ndarray:
    """Noh's calculator, as the authors of `prostate-19` apply it."""
    patients = dataset[silo]
    suspicion = np.where(patients["pirads"] <= 2, 0, patients["pirads"] - 1)
    density = 1 + np.searchsorted([0.06, 0.09, 0.14, 0.19, 0.24], patients["psa"] / patients["volume"], side="left")
    columns = {"age": patients["age"], "suspicion": suspicion, "density": density}
    return np.asarray(sum((slope * columns[name] for name, slope in NOH_SLOPES.items()), NOH_INTERCEPT))


def _logistic(problem: Problem) -> Linear:
    made_up = synthetic.draw_patients(synthetic.TYPICAL, synthetic.TYPICAL.patients, np.random.RandomState(0))
    return Linear(len(problem.schema.columns), public_table=torch.tensor(problem.schema.encode(made_up)))


_REFERENCES = (SameModel(), LinearModels(), Calculator("ettala", ettala), Calculator("noh", noh))
PROSTATE = Benchmark(
    name="prostate",
    version=1,
    title="Prostate biopsy, 11 hospitals",
    outcome=Binary(),
    data=Tables(cohorts.load_hospitals, paper_columns),
    design=RepeatedSplits(TEST_SHARE, stratify=True),
    model=ModelSpec(
        kind="linear",
        learner=_logistic,
        offers=frozenset({"convex", "tabular", "open features", "privacy"}),
        budget=Budget(rounds=20, steps=5, rate=2.0, server_rate=0.1),
        alone=OneShot(),
    ),
    references=(*_REFERENCES, *STRONG_POOLED),
    metrics=(
        *("auc", "ap", "brier", "calibration_slope", "calibration_intercept", "prevalence", "avoided_10", "missed_10"),
        *(f"net_benefit_{percent}" for percent in (5, 10, 20, 30, 40)),
        "log_loss",
    ),
    repeats=200,
)
PROSTATE_19 = dataclasses.replace(
    PROSTATE,
    name="prostate-19",
    title="Prostate biopsy, 19 hospitals",
    data=Tables(nineteen.load, paper_columns),
    references=_REFERENCES,
)
PROSTATE_SYNTHETIC = dataclasses.replace(
    PROSTATE,
    name="prostate-synthetic",
    title="Prostate biopsy, 11 synthetic hospitals",
    data=Tables(synthetic.load, paper_columns),
    references=_REFERENCES,
    synthetic=True,
)

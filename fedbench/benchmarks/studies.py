"""The published multi-centre tables, under one protocol. Only tcga-brca has another, which is FLamby's split."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fedbench import datasets
from fedbench.data.tables import Tables
from fedbench.datasets.studies import lymph_nodes, stroke_outcome, tcga_brca
from fedbench.datasets.tabular import TabularDataset
from fedbench.designs.published import PublishedSplit
from fedbench.designs.repeated import RepeatedSplits
from fedbench.engine.benchmark import Benchmark
from fedbench.metrics.metric import Metric
from fedbench.models import linear
from fedbench.outcomes.base import Outcome
from fedbench.outcomes.binary import Binary
from fedbench.outcomes.classes import Classes
from fedbench.outcomes.labels import Labels
from fedbench.outcomes.number import Number
from fedbench.outcomes.survival import Survival
from fedbench.references.filed import STRONG_POOLED
from fedbench.references.fixed import BaseRate, Calculator
from fedbench.references.trained import LinearModels, SameModel

TEST_SHARE = 0.3
REPEATS = 20
"""Most of a corrected interval's width comes from the patients. 100 repeats would make it a tenth narrower."""
REFERENCES = (SameModel(by_width=True), LinearModels(by_width=True), BaseRate())
_BINARY_METRICS = ("log_loss", "auc", "brier", "calibration_slope", "calibration_intercept", "prevalence")
# The formula of the International Warfarin Pharmacogenetics Consortium 2009. None is an unknown level.
_IWPC_INTERCEPT = 5.6044
_IWPC_SLOPES = {"age": -0.2614, "height": 0.0087, "weight": 0.0128}
_IWPC_LEVELS: dict[str, dict[str | None, float]] = {
    "vkorc1": {"A/G": -0.8677, "A/A": -1.6974, None: -0.4854},
    "cyp2c9": {"*1/*2": -0.5211, "*1/*3": -0.9357, "*2/*2": -1.0616, "*2/*3": -1.9206, "*3/*3": -2.3312, None: -0.2188},
    "race": {"asian": -0.1092, "black": -0.2760, None: -0.1032},
    "enzyme_inducer": {"yes": 1.1816},
    "amiodarone": {"yes": -0.5503},
}
_TYPICAL = {"age": 6, "height": 170, "weight": 75}


def _dose_error(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.abs(outputs.clip(min=0) ** 2 - targets**2).mean(1)


@dataclass(frozen=True)
class _RootOfDose(Number):
    @property
    def metrics(self) -> Mapping[str, Metric]:
        return {**super().metrics, "dose_error": Metric(_dose_error, "error, mg a week", "lower", "units")}


def iwpc(dataset: TabularDataset, silo: str) -> np.ndarray:
    """Return the predictions of the published IWPC formula.

    It was fitted on most of these patients. It needs every number, so an unknown one is a typical adult's.
    """
    patients = dataset[silo].reindex(columns=[*_IWPC_SLOPES, *_IWPC_LEVELS])
    root = _IWPC_INTERCEPT + sum(slope * patients[name].fillna(_TYPICAL[name]) for name, slope in _IWPC_SLOPES.items())
    for name, terms in _IWPC_LEVELS.items():
        for level, term in terms.items():
            root += term * (patients[name].isna() if level is None else patients[name] == level)
    return np.asarray(root)


def _tcga_sides(silo: str, strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    tested = tcga_brca.is_tested(silo)
    return np.flatnonzero(~tested).astype(np.int32), np.flatnonzero(tested).astype(np.int32)


def _study(name: str, outcome: Outcome, pace: float = 1.0, chunk: int = REPEATS) -> Benchmark:
    """Return a study's benchmark, which ranks by the outcome's criterion, a proper score.

    `pace` lowers the usual learning rate where FedAvg's tuning, on training rows, mostly took a quarter of it or less.
    """
    model = linear.of_the_suite(outcome)
    others = (metric for metric in outcome.metrics if metric != outcome.criterion)
    return Benchmark(
        name=name,
        version=1,
        title=datasets.card(name).title,
        outcome=outcome,
        data=Tables(partial(datasets.load, name)),
        design=RepeatedSplits(TEST_SHARE),
        model=replace(model, budget=replace(model.budget, rate=pace * model.budget.rate)),
        references=(*REFERENCES, *STRONG_POOLED),
        metrics=_BINARY_METRICS if outcome == Binary() else (outcome.criterion, *others),
        by_patients=True,
        repeats=REPEATS,
        verified_repeats=1,
        free_riders=4,
        chunk=chunk,
    )


STROKE = _study("stroke", Binary(), 0.25)
STROKE_OUTCOME = _study("stroke-outcome", Classes(tuple(stroke_outcome.CLASSES.values())), 0.25)
STROKE_HOSPITALS = _study("stroke-hospitals", Binary(), 0.25)
MALARIA = _study("malaria", Binary())
WARFARIN = replace(
    _study("warfarin", _RootOfDose(), 0.1),
    references=(*REFERENCES[:2], Calculator("iwpc", iwpc), BaseRate(), *STRONG_POOLED),
)
BRAIN_INJURY = _study("brain-injury", Binary())
GUSTO = _study("gusto", Binary())
TCGA_PANCANCER = _study("tcga-pancancer", Survival())
METABRIC = _study("metabric", Survival(), 0.1)
IMMUNOTHERAPY = _study("immunotherapy", Binary(), 0.1)
LYMPH_NODES = _study("lymph-nodes", Labels(lymph_nodes.LABELS))
# Each repeat holds a Hessian of 2 MB for every silo.
MICROBIOME = _study("microbiome", Binary(), 0.25, chunk=5)
BRAIN_AGE = _study("brain-age", Number(), 0.1)
TCGA_BRCA = replace(
    _study("tcga-brca", Survival(), chunk=100),
    design=PublishedSplit(_tcga_sides, 0.8),
    metrics=("c_index", "partial_loss"),
    repeats=100,
    unranked_because="FLamby's test sets hold only 32 deaths",
)

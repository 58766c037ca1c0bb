"""An option's final model, fitted on all the hospital's patients, as a formula that a spreadsheet can compute."""

import pandas as pd
import torch

from fedbench.advice.rule import ETTALA, NOH
from fedbench.advice.study import HOSPITAL, STRATEGIES, Study, arm
from fedbench.batching import one_thread
from fedbench.benchmarks.prostate import (
    ETTALA_INTERCEPT,
    ETTALA_SLOPES,
    NOH_INTERCEPT,
    NOH_SLOPES,
    PSA_KNOTS,
    paper_columns,
)
from fedbench.benchmarks.tabular import apply_features
from fedbench.datasets.prostate.release import COLUMNS
from fedbench.learners.rows import TableRows
from fedbench.randomness import Random
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site, global_predictor


def _spline(first: float) -> str:
    third, last = PSA_KNOTS[2:]
    return (
        f"max(psa - {first}, 0)^3 - (max(psa - {third}, 0)^3 * {last - first:.2f} "
        f"- max(psa - {last}, 0)^3 * {third - first:.2f}) / {last - third:.2f}"
    )


_DEFINITIONS = {
    "intercept": "1",
    "age": "age in years",
    "psa": "PSA in ng/ml, doubled under 5-ARI use",
    "volume": "prostate volume in ml, divided by 0.7 under 5-ARI use",
    **{f"psa_spline_{i}": _spline(PSA_KNOTS[i]) for i in (0, 1)},
    **{f"pirads_{score}": f"1 if PI-RADS is {score}, else 0" for score in (3, 4, 5)},
    "suspicion": "0 if PI-RADS is 2 or less, else PI-RADS - 1",
    "density": "1, plus how many of 0.06, 0.09, 0.14, 0.19 and 0.24 lie below PSA / volume",
}
_CALCULATORS = {
    ETTALA: {"intercept": ETTALA_INTERCEPT, **ETTALA_SLOPES},
    NOH: {"intercept": NOH_INTERCEPT, **NOH_SLOPES},
}


def coefficients(study: Study, option: str) -> pd.DataFrame:
    """`term, coefficient, definition`. The logit is the sum of each coefficient times its term."""
    values = _CALCULATORS.get(option) or _fitted(study, option)
    rows = [(term, value, _DEFINITIONS[term]) for term, value in values.items()]
    return pd.DataFrame(rows, columns=["term", "coefficient", "definition"])


def _fitted(study: Study, option: str) -> dict[str, float]:
    experiment, strategy = study.experiment, STRATEGIES[option]
    shared = (strategy, experiment.learner, experiment.budget)
    random, sites = Random(torch.tensor(0), (experiment.seed,)), {}
    for name in (member.name for member in arm(option).members):
        table, labels = torch.from_numpy(experiment.tables[name]), torch.from_numpy(experiment.labels[name])
        sites[name] = Site(name, TableRows(table, torch.arange(len(table)), labels), *shared, random)
    terms = list(apply_features(paper_columns, study.patients[:1], COLUMNS))
    # A strategy may store its weights in any form, but its logits are linear: read them at 0 and at each unit vector.
    probes = torch.eye(len(terms) + 1, dtype=torch.float64)[:, 1:].contiguous()
    with one_thread():
        server = Server(*shared, LocalLink(sites.values()), random)
        weights = server.run()
        if HOSPITAL in sites:
            predictor = sites[HOSPITAL].predictor(server.setup, weights)
        else:
            predictor = global_predictor(strategy, server.setup.model(experiment.learner, strategy), weights)
        intercept, *logits = predictor(TableRows(probes, torch.arange(len(probes)))).tolist()
    return {"intercept": intercept} | {term: logit - intercept for term, logit in zip(terms, logits, strict=True)}

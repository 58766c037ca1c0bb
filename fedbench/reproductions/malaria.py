"""The odds ratios for death of Leopold et al. 2019, from a federation of the 15 countries under `shared-slopes`."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fedbench.columns import LABEL
from fedbench.core import Budget
from fedbench.datasets.tabular import TabularDataset
from fedbench.learners.linear import Linear
from fedbench.learners.rows import TableRows
from fedbench.report.figures import COLOURS, figure
from fedbench.report.page import Picture
from fedbench.reproductions.base import COMPARISON_COLUMNS, Reproduction, ReproductionRequest
from fedbench.runtimes.local import LocalLink
from fedbench.runtimes.server import Server
from fedbench.runtimes.site import Site
from fedbench.strategies.shared_slopes import SharedSlopes
from fedbench.utils.errors import FedbenchError, listed
from fedbench.utils.randomness import Random

PUBLISHED = {
    "base deficit, per 7 mEq/L": 2.10,
    "urea nitrogen, per doubling": 1.71,
    "coma": 3.59,
    "seizures": 1.40,
    "haematocrit, per 10 points less": 0.87,
    "pulmonary oedema": 1.58,
    "shock": 1.51,
}
TOLERANCE = 0.1
ALL, COMPLETE = "all patients", "complete cases"
_NOTE = (
    "The paper imputed each gap many times, with random effects. Here a gap has an indicator, or its patient is left "
    "out. Both fits adjust for hypoglycaemia and artemisinin, and give each country an intercept."
)


def terms_of(dataset: TabularDataset) -> pd.DataFrame:
    """Every patient's terms and label, indexed by country."""
    patients = pd.concat(dict(dataset)).droplevel(1)

    def present(name: str) -> pd.Series:
        return (patients[name] == "yes").astype(float).where(patients[name].notna())

    # Where oedema was not recorded, it is the same for a whole country, whose intercept takes it up.
    values = (patients.base_deficit / 7, np.log2(patients.urea_nitrogen), present("coma"), present("seizures"))
    others = (patients.haematocrit / -10, present("pulmonary_oedema").fillna(0.0), present("shock"))
    adjusted = {name: present(name) for name in ("hypoglycaemia", "artemisinin")}
    columns = dict(zip(PUBLISHED, (*values, *others), strict=True)) | adjusted | {LABEL: patients[LABEL]}
    return pd.DataFrame({name: np.asarray(own) for name, own in columns.items()}, patients.index)


def odds_ratios(terms: pd.DataFrame) -> pd.DataFrame:
    """Return the odds ratios with their 95% Wald intervals."""
    values = terms.drop(columns=LABEL)
    values = pd.concat([values.fillna(0.0), values.loc[:, values.isna().any()].isna().astype(float)], axis=1)
    method, learner, budget = SharedSlopes(), Linear(values.shape[1], 1e-6), Budget(rounds=12, steps=1, rate=1.0)
    random, sites = Random(torch.tensor(0), (0,)), []
    for country in terms.index.unique():
        table, labels = (torch.tensor(part.loc[[country]].to_numpy()) for part in (values, terms[LABEL]))
        rows = TableRows(table.contiguous(), torch.arange(len(table), dtype=torch.int32), labels.byte())
        sites.append(Site(country, rows, method, learner, budget, random))
    *_, (weights, hessian) = method.newton(Server(method, learner, budget, LocalLink(sites), random))
    reach = 1.96 * torch.linalg.inv(hessian * len(terms)).diagonal().sqrt()
    bounds = torch.stack([weights, weights - reach, weights + reach], 1)[1 : 1 + len(PUBLISHED)].exp()
    return pd.DataFrame(bounds.numpy(), list(PUBLISHED), ["ratio", "low", "high"])


def reproduce(request: ReproductionRequest, folder: Path) -> Reproduction:
    if (request.figure, request.repeats, request.seed) != (None, None, None):
        raise FedbenchError(
            "malaria has one fit to reproduce, and no splits. Leave out --figure, --repeats and --seed."
        )
    terms = terms_of(request.benchmark.dataset)
    patients = {ALL: terms, COMPLETE: terms.dropna()}
    fits, published = {name: odds_ratios(own) for name, own in patients.items()}, pd.Series(PUBLISHED)
    cells = [
        ("odds ratio", row, name, published[row], fit.ratio[row]) for name, fit in fits.items() for row in PUBLISHED
    ]
    summary = pd.DataFrame({"odds ratio for death": list(PUBLISHED), "published": [f"{one:.2f}" for one in published]})
    for name, fit in fits.items():
        summary[f"{name} ({len(patients[name]):,})"] = [
            "{:.2f} [{:.2f}, {:.2f}]".format(*row) for row in fit.to_numpy()
        ]
    misses = {
        name: list(published.index[~((fit.ratio / published - 1).abs() <= TOLERANCE)]) for name, fit in fits.items()
    }
    verdict = "Not reproduced." if misses[ALL] else "Reproduced."
    for name, missed in misses.items():
        verdict += f" On {name}, {len(PUBLISHED) - len(missed)} of {len(PUBLISHED)} are within {TOLERANCE:.0%}"
        verdict += f" (not: {listed([row.partition(',')[0] for row in missed])})." if missed else "."
    title = f"{request.benchmark.title}: odds ratios for death"
    picture = _draw(folder / "odds-ratios.png", title, fits)
    comparison = pd.DataFrame(cells, columns=COMPARISON_COLUMNS)
    return Reproduction(title, comparison, summary, not misses[ALL], f"{verdict} {_NOTE}", [picture])


def _draw(path: Path, title: str, fits: dict[str, pd.DataFrame]) -> Picture:
    rows = np.arange(len(PUBLISHED))
    with figure(path, title, (7.5, 3.8), synthetic=False) as canvas:
        plot = canvas.subplots()
        plot.plot(list(PUBLISHED.values()), rows - 0.22, "s", color=COLOURS[6], label="published")
        for shift, (name, fit) in zip((0, 0.22), fits.items(), strict=True):
            plot.errorbar(
                fit.ratio, rows + shift, xerr=[fit.ratio - fit.low, fit.high - fit.ratio], fmt="o", label=name
            )
        plot.axvline(1, color="black", linewidth=0.6)
        plot.set(xscale="log", xlabel="odds ratio", ylim=(len(rows) - 0.5, -0.5))
        plot.set_xticks([0.75, 1, 1.5, 2, 3, 4], ["0.75", "1", "1.5", "2", "3", "4"])
        plot.minorticks_off()
        plot.set_yticks(rows, list(PUBLISHED))
        canvas.legend(loc="outside lower center", ncols=3)
    return Picture(path, "The bars are 95% intervals. The verdict is on all patients, as the paper's fit is.")

"""Tables 1 and 2 of Lin and Tseng: AUROC and AUPRC at each registry, as mean ± SD over 30 seeds."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedbench.engine import arms
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.evaluation import Evaluator
from fedbench.engine.executor import run_tasks
from fedbench.engine.options import Options
from fedbench.engine.tasks import Task
from fedbench.metrics.intervals import Uncertainty
from fedbench.references.fixed import calculators_of
from fedbench.report.figures import COLOURS, figure
from fedbench.report.numbers import fixed, with_interval
from fedbench.report.page import Block, Heading, Picture, Table
from fedbench.reproductions.base import COMPARISON_COLUMNS, Reproduction, ReproductionRequest
from fedbench.strategies.fedavg import FedAvg
from fedbench.strategies.lf2l import Lf2l, Lf2lDistill
from fedbench.utils.errors import FedbenchError

SEEDS = 30
METRICS = {"auroc": "auc", "auprc": "ap"}
BASELINES, FUSED = ("local", "federated", "centralized"), ("lf2l", "lf2l-distill")
_CENTRALIZED = ((0.6890, 0.0908), (0.1171, 0.0289))
_PUBLISHED = {
    ("taiwan", "local"): ((0.7196, 0.0196), (0.1004, 0.0090)),
    ("taiwan", "federated"): ((0.7157, 0.0187), (0.0953, 0.0072)),
    ("taiwan", "centralized"): _CENTRALIZED,
    ("taiwan", "lf2l"): ((0.7326, 0.0387), (0.1187, 0.0253)),
    ("seer", "local"): ((0.7219, 0.0113), (0.1317, 0.0051)),
    ("seer", "federated"): ((0.7294, 0.0060), (0.1355, 0.0039)),
    ("seer", "centralized"): _CENTRALIZED,
    ("seer", "lf2l"): ((0.7337, 0.0083), (0.1373, 0.0063)),
}
PUBLISHED = {(*key, name): pair for key, pairs in _PUBLISHED.items() for name, pair in zip(METRICS, pairs, strict=True)}
_UNKNOWN = (np.nan, np.nan)

Results = dict[tuple[str, str, str], np.ndarray]
"""Each seed's score, by registry, method and metric."""


def compute(benchmark: Benchmark, options: Options) -> Results:
    silos, metrics = benchmark.silos, list(METRICS.values())
    together = (arms.federated(silos),)
    tasks = {
        "local": Task((benchmark.model.alone,), tuple(map(arms.local, silos))),
        "federated": Task((FedAvg(),), together),
        "centralized": Task((benchmark.model.alone,), (arms.centralized(silos),)),
        "lf2l": Task((Lf2l(),), together),
        "lf2l-distill": Task((Lf2lDistill(),), together),
    }
    experiment = benchmark.experiment(options.seed)
    results = run_tasks(
        experiment, list(tasks.values()), metrics, options, benchmark.chunk, Evaluator(benchmark).identity()
    )
    values = {name: result.values for name, result in zip(tasks, results, strict=True)}
    values |= {
        name: one.scores(benchmark.dataset, experiment, options.repeats, metrics)
        for name, one in calculators_of(benchmark).items()
    }
    return {
        (silo, method, metric): scores[:, at, column]
        for at, silo in enumerate(silos)
        for method, scores in values.items()
        for column, metric in enumerate(METRICS)
    }


def reproduce(request: ReproductionRequest, folder: Path) -> Reproduction:
    if request.figure is not None:
        raise FedbenchError(f"{request.benchmark.name} gives both of the paper's tables at once. Leave out --figure.")
    benchmark, options = request.benchmark, request.options(SEEDS)
    results, seeds = compute(benchmark, options), len(options.repeats)
    synthetic = benchmark.synthetic
    title = f"{benchmark.title}: mean ± SD over {seeds:,} seeds"
    _draw(folder / "tables.png", title, results, synthetic)
    tests = _tests(results, benchmark.uncertainty)
    blocks: list[Block] = [
        Picture(folder / "tables.png", "Means, with bars of one SD over seeds."),
        Heading("Tests"),
        Table(tests.assign(data="synthetic") if synthetic else tests),
        "The t-test takes the seeds for independent samples, and so overstates the evidence: they reuse the same "
        f"patients. Judge by the paired differences, which have 95% {benchmark.uncertainty.description}.",
        "The paper gives one centralized figure for both registries. lf2l-literal is left out, as it equals local.",
    ]
    if benchmark.name == "spc":
        cards = benchmark.dataset.card.silos.values()
        blocks += [Heading("Patients"), *(" ".join((f"{card.title}:", *card.notes)) for card in cards)]
    data = "These patients are synthetic" if synthetic else "Your exports do not hold the paper's patients"
    shortened = f"Shortened run: {seeds:,} of the published {SEEDS} seeds. " if seeds < SEEDS else ""
    verdict = f"{shortened}{data}, so the published figures, which were not rerun, are only context. No verdict."
    return Reproduction(title, _comparison(results), _summary(results), None, verdict, blocks)


def _mean_and_sd(seeds: np.ndarray) -> tuple[float, float]:
    return float(seeds.mean()), float(seeds.std(ddof=1)) if len(seeds) > 1 else np.nan


def _comparison(results: Results) -> pd.DataFrame:
    cells = [
        (silo, method, metric + suffix, published, obtained)
        for (silo, method, metric), seeds in results.items()
        for suffix, published, obtained in zip(
            ("", "_sd"), PUBLISHED.get((silo, method, metric), _UNKNOWN), _mean_and_sd(seeds), strict=True
        )
    ]
    return pd.DataFrame(cells, columns=COMPARISON_COLUMNS)


def _summary(results: Results) -> pd.DataFrame:
    def text(mean: float, sd: float) -> str:
        return " ± ".join(filter(None, (fixed(mean, 4), fixed(sd, 4))))

    rows: dict[tuple[str, str], dict[str, str]] = {}
    for (silo, method, metric), seeds in results.items():
        row = rows.setdefault((silo, method), {"registry": silo, "method": method})
        row[metric.upper()] = text(*_mean_and_sd(seeds)) or "undefined: one class"
        row[f"published {metric.upper()}"] = text(*PUBLISHED.get((silo, method, metric), _UNKNOWN))
    return pd.DataFrame(rows.values())


def t_test(one: np.ndarray, other: np.ndarray) -> float:
    """The two-sided p of Student's unpaired test, which gives the paper's p-values from its means and SDs."""
    from scipy.stats import ttest_ind_from_stats

    with np.errstate(invalid="ignore", divide="ignore"):
        return float(ttest_ind_from_stats(*_mean_and_sd(one), len(one), *_mean_and_sd(other), len(other)).pvalue)


def _tests(results: Results, uncertainty: Uncertainty) -> pd.DataFrame:
    rows: dict[tuple[str, str, str], dict[str, str]] = {}
    for (silo, method, metric), seeds in results.items():
        for baseline in BASELINES if method in FUSED else ():
            row = rows.setdefault((silo, method, baseline), {"registry": silo, "method": method, "against": baseline})
            other = results[silo, baseline, metric]
            p = t_test(seeds, other)
            row[f"{metric.upper()} difference"] = with_interval(uncertainty.interval(seeds - other), decimals=4)
            row[f"{metric.upper()} t-test p"] = "<0.001" if p < 0.001 else fixed(p, 3)
    return pd.DataFrame(rows.values())


def _draw(path: Path, title: str, results: Results, synthetic: bool) -> None:
    silos, methods = (list(dict.fromkeys(key[part] for key in results)) for part in (0, 1))
    rows = np.arange(len(methods))
    with figure(path, title, (8.5, 5.5), synthetic=synthetic) as canvas:
        plots = canvas.subplots(len(silos), len(METRICS), sharex="col", sharey=True, squeeze=False)
        for (at, column), plot in np.ndenumerate(plots):
            silo, metric = silos[at], list(METRICS)[column]
            means, sds = np.array([PUBLISHED.get((silo, method, metric), _UNKNOWN) for method in methods]).T
            plot.errorbar(means, rows - 0.14, xerr=sds, fmt="s", color=COLOURS[6], label="published, on other patients")
            means, sds = np.array([_mean_and_sd(results[silo, method, metric]) for method in methods]).T
            plot.errorbar(means, rows + 0.14, xerr=sds, fmt="o", color=COLOURS[0], label="obtained")
            plot.set_yticks(rows, methods)
            plot.set(title=f"{silo}: {metric.upper()}", ylim=(len(rows) - 0.5, -0.5))
        canvas.legend(*plot.get_legend_handles_labels(), loc="outside lower center", ncols=2)

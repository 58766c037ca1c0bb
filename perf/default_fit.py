"""How far the default fit of `fedbench train` can be trusted.

python perf/default_fit.py coverage [DATASETS [OUTCOME ...]]    synthetic: how often a 95% interval holds a true 0
python perf/default_fit.py small-cells [BENCHMARK ...]          what hiding small crossed cells does to the errors
python perf/default_fit.py left-out [BENCHMARK ...]             how near one Newton step is to the other sites' fit
python perf/default_fit.py formula [DATASETS [CASE ...]]        synthetic: imputing under squares, interactions, splines
"""

import dataclasses
import sys
from collections.abc import Iterator
from unittest import mock

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit

import fedbench
from fedbench.api.final import chosen
from fedbench.engine.benchmark import Benchmark
from fedbench.engine.methods import resolve
from fedbench.final.cells import Cells
from fedbench.final.coding import Coding
from fedbench.final.estimation import Estimation
from fedbench.final.fit import counted, regression_sites
from fedbench.final.formula_survey import surveyed
from fedbench.final.in_process import USUAL_RULES
from fedbench.final.inference import Inference
from fedbench.final.plan import FinalTerms
from fedbench.final.regression_site import RegressionSite, regression_site
from fedbench.outcomes import Binary, Counts, Number, Survival
from fedbench.runtimes.link import EVALUATE
from fedbench.runtimes.local import LocalLink
from fedbench.utils.batching import one_thread

OUTCOMES = {"binary": Binary(), "number": Number(), "survival": Survival()}
SIZES = (200, 150, 100, 50)
SCENARIOS = ("partly missing", "partly missing, yes or no", "a site lacks it", "confounding by site", "several rows")
VISITS = 4
SPLINES = {"hump": (0.8, -0.1), "dip": (-0.3, 0.13), "skewed": (1.5, -0.8)}
CURVES = (
    *("counts:hump", "counts:dip", "counts:skewed", "counts:square"),
    *("number:hump", "binary:square", "survival:hump"),
)


def fitted(benchmark: Benchmark, formula: str | None = None) -> Inference:
    """Return the default fit, without the figures of a report."""
    benchmark, method, terms = chosen(benchmark, None, None, FinalTerms(formula=formula), None)
    plan = terms.plan(benchmark, resolve(method, {}, benchmark.budget)[0])
    own = [
        regression_site(silo, 0, plan=plan, dataset=benchmark.dataset, keep=lambda _: None) for silo in benchmark.silos
    ]
    sites, plan = surveyed(regression_sites(plan, 0, USUAL_RULES, LocalLink(own)), plan)
    sites, pooled = counted(sites, plan)
    return Inference(Estimation(sites, Coding(plan, USUAL_RULES, *pooled), 0))


def drawn_site(scenario: str, kind: str, site: int, random: np.random.Generator) -> pd.DataFrame:
    """Return a site in which severity drives both the treatment and the outcome, and the treatment does nothing."""
    size, level = SIZES[site], (site - 1.5) * (0.9 if scenario == "confounding by site" else 0.2)
    visits = VISITS if scenario == "several rows" else 1
    severity, age = random.normal(0.2 * site, 1, size), random.normal(60, 10, size)
    if scenario.endswith("yes or no"):
        severity = 2.0 * (severity > 0.5)
    treated = random.random(size) < expit(severity - 0.5 + level)
    signal = severity + (age - 60) / 30 + level - 0.7 + (visits > 1) * random.normal(0, 1.5, size)
    frame = pd.DataFrame({"treated": treated * 1.0, "severity": severity, "age": age, "signal": signal})
    frame = frame.loc[frame.index.repeat(visits)]
    signal, size = frame.pop("signal").to_numpy(), len(frame)
    if kind == "survival":
        event, censoring = random.exponential(10 / np.exp(signal)), random.uniform(0, 40, size)
        frame = frame.assign(time=np.minimum(event, censoring), event=(event <= censoring) * 1)
    else:
        frame["label"] = (
            signal + random.normal(size=size) if kind == "number" else (random.random(size) < expit(signal)) * 1
        )
    bad = frame["event"] if kind == "survival" else frame["label"] > frame["label"].mean()
    if scenario.startswith("partly missing"):
        frame.loc[random.random(size) < expit(-0.6 - frame["treated"] + bad), "severity"] = np.nan
    elif scenario == "a site lacks it" and site == 0:
        frame["severity"] = np.nan
    return frame


def drawn(scenario: str, kind: str, seed: int) -> Benchmark:
    random = np.random.default_rng([seed, SCENARIOS.index(scenario), list(OUTCOMES).index(kind)])
    frames = {f"site{site}": drawn_site(scenario, kind, site, random) for site in range(len(SIZES))}
    ids = {site: frame.index.to_numpy() for site, frame in frames.items()}
    frames = {site: frame.reset_index(drop=True) for site, frame in frames.items()}
    columns = tuple(fedbench.Column(name, may_be_unknown=True) for name in ("treated", "severity", "age"))
    card = fedbench.Card("null", "No effect", "", "", "", {site: fedbench.SiloCard(site) for site in frames}, (), True)
    return fedbench.federation(
        fedbench.TabularDataset(card, frames, dict.fromkeys(frames, columns), None, ids, OUTCOMES[kind])
    )


def coverage(datasets: str = "500", *kinds: str) -> Iterator[dict[str, object]]:
    for kind in kinds or OUTCOMES:
        for scenario in SCENARIOS:
            fits = (fitted(drawn(scenario, kind, seed)) for seed in range(int(datasets)))
            figures = [[part[0, 1] for part in (one.coefficients, one.errors.se, one.errors.freedom)] for one in fits]
            estimate, se, freedom = np.transpose(figures)
            covered = np.abs(estimate) <= stats.t.ppf(0.975, freedom) * se
            spread = {"mean": estimate.mean(), "sd": estimate.std(), "mean se": se.mean()}
            yield {"outcome": kind, "scenario": scenario, "covered, %": 100 * covered.mean(), **spread}


def drawn_curve(kind: str, shape: str, seed: int) -> tuple[str, np.ndarray, pd.DataFrame, np.ndarray]:
    """Return a formula, its true slopes, 1,000 patients, and gaps in x that depend on the treatment and the outcome."""
    random, size = np.random.default_rng([seed, 7]), 1000
    x = random.normal(size=size)
    treated = (random.random(size) < expit(x)) * 1.0
    if shape == "square":
        formula, terms = "x * treated + I(x**2)", [x, treated, x**2, treated * x]
        truth, level = np.array([0.6, 0.0, -0.25 if kind == "counts" else 0.25, 0.5]), -0.7
    else:
        x, knots = (np.exp(x / 2), [0.5, 1, 1.5]) if shape == "skewed" else (x, [-1.3, 0, 1.3])
        cubes = np.maximum(x[:, None] - knots, 0) ** 3 @ [1, -2, 1]
        formula, terms = f"rcs(x, knots={knots}) + treated", [x, cubes, treated]
        truth, level = np.array([*SPLINES[shape], 0.0]), -1.0 * (shape == "skewed")
    signal, frame = truth @ terms + level, pd.DataFrame({"x": x, "treated": treated})
    event, censoring = random.exponential(np.exp(-signal)), random.uniform(0, 4, size)
    if kind == "survival":
        frame = frame.assign(time=np.minimum(event, censoring), event=(bad := event < censoring) * 1)
    else:
        labels = {"binary": (random.random(size) < expit(signal)) * 1, "number": signal + random.normal(size=size)}
        frame["label"] = label = (labels | {"counts": random.poisson(np.exp(signal))})[kind]
        bad = label > label.mean()
    return formula, truth, frame, random.random(size) < expit(-0.9 - treated + bad)


def formula_gaps(datasets: str = "40", *cases: str) -> Iterator[dict[str, object]]:
    """Yield each term's mean estimate and coverage where the column of a curve is imputed, and with no gaps."""
    outcomes = {**OUTCOMES, "counts": Counts()}
    for kind, shape in (case.split(":") for case in cases or CURVES):
        figures = []
        for seed in range(int(datasets)):
            formula, truth, frame, gaps = drawn_curve(kind, shape, seed)
            both = (frame.assign(x=frame["x"].mask(gaps)), frame)
            fits = [fitted(two_sites(one, outcomes[kind]), formula) for one in both]
            parts = [(one.coefficients, one.errors.se * stats.t.ppf(0.975, one.errors.freedom)) for one in fits]
            figures.append(np.array(parts)[:, :, 0, 1:].reshape(4, -1))
        for term, true, (imputed, reach, whole, exact) in zip(fits[0].terms, truth, np.transpose(figures), strict=True):
            yield {
                "case": f"{kind}:{shape}",
                "term": term,
                "imputed": imputed.mean(),
                "with no gaps": whole.mean(),
                "se of the difference": stats.sem(imputed - whole),
                "sd": imputed.std(),
                "covered, %": 100 * np.mean(np.abs(imputed - true) < reach),
                "covered with no gaps, %": 100 * np.mean(np.abs(whole - true) < exact),
            }


def two_sites(frame: pd.DataFrame, outcome: fedbench.Outcome) -> Benchmark:
    frames = {f"site{at}": frame[at::2].reset_index(drop=True) for at in range(2)}
    columns = (fedbench.Column("x", may_be_unknown=True), fedbench.Column("treated"))
    card = fedbench.Card("curve", "A curve", "", "", "", {site: fedbench.SiloCard(site) for site in frames}, (), True)
    return fedbench.federation(fedbench.TabularDataset(card, frames, dict.fromkeys(frames, columns), outcome=outcome))


def in_pairs(benchmark: Benchmark) -> Benchmark:
    """Return the benchmark as if each two rows were one patient's, so that its errors come from the sandwich."""
    ids = {silo: np.arange(len(frame)) // 2 for silo, frame in benchmark.dataset.items()}
    return benchmark.with_dataset(dataclasses.replace(benchmark.dataset, patient_ids=ids))


def small_cells(*names: str) -> Iterator[dict[str, object]]:
    for name in names or ("stroke", "warfarin", "immunotherapy", "lymph-nodes"):
        whole = fedbench.benchmarks.get(name)
        for errors, benchmark in (("model", whole), ("sandwich", in_pairs(whole))):
            ours = fitted(benchmark)
            hidden = ours.fit.screen.hidden
            with mock.patch.object(Cells, "hidden", return_value=np.zeros_like(hidden)):
                exact = fitted(benchmark)
                change = 100 * np.abs(ours.errors.se / exact.errors.se - 1)[:, 1:]
            moved = np.nanmax(np.abs(ours.coefficients - exact.coefficients) / exact.errors.se)
            changes = {
                "median change, %": np.nanmedian(change),
                "largest, %": np.nanmax(change),
                "estimates, SE": moved,
            }
            yield {"benchmark": name, "errors": errors, "hidden pairs": hidden.sum() // 2, **changes}


def left_out(*names: str) -> Iterator[dict[str, object]]:
    """Yield the median and the worst site's distance from the others' own fit, in outputs such as logits."""
    for name in names or ("prostate", "gusto", "brain-injury", "metabric"):
        benchmark = fedbench.benchmarks.get(name)
        found, distances = fitted(benchmark), []
        fit, summed, plan = found.fit, found.fit.information, found.fit.coding.plan
        for silo, frame in benchmark.dataset.items():
            with (
                mock.patch.object(RegressionSite, "_judged", lambda _, outputs, rows: outputs),
                mock.patch("fedbench.final.regression_site.FARTHEST_STEP", np.inf),
            ):
                pooled = (summed.hessian.mean(0), summed.weights, summed.response)
                with_it, by_a_step = fit.sites.each([silo], EVALUATE, *fit.agreed, *found.solution, *pooled)[silo]
            others = benchmark.dataset.select(*(one for one in benchmark.silos if one != silo))
            refitted = fitted(benchmark.with_dataset(others))
            exact = refitted.solution.regression(refitted.fit.coding).outputs(refitted.fit.coding.plan, frame)
            errors = [one.numpy() - exact for one in (by_a_step, with_it)]
            # A Cox model's outputs have no level.
            errors = [one - one.mean() * (plan.benchmark.outcome.name == "survival") for one in errors]
            distances.append(
                [np.sqrt(np.mean(np.square(one))) for one in errors] + [np.quantile(np.abs(errors[0]), 0.95)]
            )
        step, none, most = np.transpose(distances)
        yield {
            "benchmark": name,
            "median root mean square": np.median(step),
            "largest": step.max(),
            "largest for 95% of a site": most.max(),
            "largest with no step": none.max(),
        }


if __name__ == "__main__":
    with one_thread():
        measure = {"coverage": coverage, "small-cells": small_cells, "left-out": left_out, "formula": formula_gaps}[
            sys.argv[1]
        ]
        for row in measure(*sys.argv[2:]):
            print(
                "; ".join(
                    f"{key}: {value:.3g}" if isinstance(value, float) else f"{key}: {value}"
                    for key, value in row.items()
                ),
                flush=True,
            )

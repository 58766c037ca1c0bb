"""`advise`: its CPU time beside `reproduce prostate`, and its regret at real hospitals.

    python perf/advise.py [speed] [prostate] [stroke] [malaria]

It needs the real cohorts, and a POSIX system.
"""

import resource
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
from scipy.special import expit

from fedbench import benchmarks
from fedbench.advice import prostate
from fedbench.advice.assessment import MIN_GROUP, Assessment
from fedbench.advice.coefficients import coefficients
from fedbench.datasets.prostate import synthetic
from fedbench.engine.benchmark import Benchmark
from fedbench.references.fixed import calculators_of
from fedbench.report.tables import render

PAIRS, SIZES, LEAST_SCORED = 3, (40, 100, 200), 50
DRAWS = {"prostate": 30, "stroke": 10, "malaria": 10}
ALIKE = (-1.85, synthetic.TRUE_SLOPES)
"""An intercept and slopes. The intercept is the synthetic cohorts' mean."""
LOWER_RISK = (-2.85, synthetic.TRUE_SLOPES)
OTHER_SLOPES = (
    -3.0,
    {"age": 0.0, "log_psa": 1.6, "log_volume": -0.5, "pirads_3": 0.3, "pirads_4": 1.0, "pirads_5": 1.5},
)


def hospital(count: int, truth: tuple[float, dict[str, float]], seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Synthetic patients, and their true risks."""
    random = np.random.RandomState([2718, seed])
    patients = synthetic.draw_patients(synthetic.TYPICAL, count, random)
    risk = expit(truth[0] + (synthetic.risk_terms(patients) @ pd.Series(truth[1])).to_numpy())
    return patients.assign(label=(random.uniform(size=count) < risk).astype(int)), risk


def cpu_seconds(*arguments: str) -> float:
    """Of the whole process: imports, data, fits, plots and page."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "fedbench", *arguments, "--overwrite"], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def speed() -> None:
    with tempfile.TemporaryDirectory() as folder:
        hospital(1000, ALIKE, 0)[0].to_csv(f"{folder}/synthetic.csv", index=False)
        advise = ("advise", f"{folder}/synthetic.csv", "--synthetic", "--out", f"{folder}/advice")
        reproduce = ("reproduce", "prostate", "--out", f"{folder}/reproduction")
        # The least of several leaves out the kernels' compilation, which happens once per installation.
        ours, theirs = np.min([(cpu_seconds(*advise), cpu_seconds(*reproduce)) for _ in range(PAIRS)], axis=0)
    print(f"CPU time: advise on 1,000 patients {ours:.1f} s, reproduce prostate {theirs:.1f} s: {ours / theirs:.2f}")


def risks(assessment: Assessment, option: str, patients: pd.DataFrame) -> np.ndarray:
    """From the formula that the hospital is given."""
    if option in assessment.calculators:
        return expit(calculators_of(assessment.benchmark)[option].outputs({"new": patients}, "new"))
    model = coefficients(assessment, option).set_index("term")["coefficient"]
    terms = {"intercept": 1.0}
    if assessment.is_prostate:
        terms |= {"age": patients["age"], "log_psa": np.log(patients["psa"]), "log_volume": np.log(patients["volume"])}
        terms |= {name: patients["pirads"] == int(name[-1]) for name in prostate.STEPS}
    for column in () if assessment.is_prostate else assessment.columns:
        values = patients[column.name]
        terms |= {f"{column.name} = {level}": values == level for level in column.levels}
        terms[f"{column.name} unknown"] = values.isna()
        terms[column.name] = 0.0 if column.levels else values.fillna(assessment.centres[column.name])
    return expit(sum(value * np.asarray(terms[term], float) for term, value in model.items()))


def briers(cohorts: Benchmark, silo: str, size: int) -> pd.DataFrame:
    """A row for each draw of `size` patients: each option's score on the hospital's others, and the advice's."""
    dataset, rows = cohorts.dataset, []
    others = cohorts.with_dataset(dataset.select(*(one for one in dataset if one != silo)))
    for draw in range(DRAWS[cohorts.name]):
        shuffled = dataset[silo].sample(frac=1, random_state=draw)
        given, rest = shuffled[:size], shuffled[size:]
        if MIN_GROUP <= given["label"].sum() <= size - MIN_GROUP:
            assessment = Assessment(given, others, draw)
            assessment.sizes = assessment.sizes[-1:]  # The answer does not depend on the learning curve.
            row = {one: np.mean((risks(assessment, one, rest) - rest["label"]) ** 2) for one in assessment.titles}
            rows.append(row | {"advice": row[assessment.verdict().choice]})
    return pd.DataFrame(rows)


def regret(name: str) -> None:
    """Against the option that is best at each hospital, by its mean over the draws."""
    cohorts, rows = benchmarks.get(name), []
    for size in SIZES:
        large = [silo for silo, patients in cohorts.patients().items() if patients >= size + LEAST_SCORED]
        means = pd.DataFrame([briers(cohorts, silo, size).mean() for silo in large]).dropna()
        regrets = 1000 * means.sub(means.drop(columns="advice").min(axis=1), axis=0).mean()
        rows.append({"patients": size, "hospitals": len(means), **regrets.round(2)})
    print(f"Brier regret x 1,000 on {name}.\n{render(pd.DataFrame(rows), 'markdown')}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("speed", "prostate", "stroke", "malaria"):
        speed() if name == "speed" else regret(name)

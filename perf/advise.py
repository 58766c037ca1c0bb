"""`advise`: its CPU time beside `reproduce prostate`, and how often it is right about synthetic hospitals.

    python perf/advise.py [speed] [truth] [public]

`speed` and `public` need the real cohorts. It runs on POSIX systems.
"""

import resource
import subprocess
import sys
import tempfile
from collections import Counter

import numpy as np
import pandas as pd
from scipy.special import expit

from fedbench import benchmarks
from fedbench.advice.assessment import Assessment
from fedbench.advice.coefficients import coefficients
from fedbench.advice.rule import ALONE, MARGIN, NOH, TITLES
from fedbench.advice.wording import answer
from fedbench.benchmarks.prostate import noh, paper_columns
from fedbench.datasets.prostate import synthetic
from fedbench.datasets.prostate.release import COLUMNS
from fedbench.engine.tables.features import apply_features
from fedbench.report.tables import render

SEEDS, PAIRS, FRESH_PATIENTS = range(100, 150), 3, 20_000
ALIKE = (-1.85, synthetic.TRUE_SLOPES)
"""An intercept and slopes. The intercept is the synthetic cohorts' mean."""
LOWER_RISK = (-2.85, synthetic.TRUE_SLOPES)
OTHER_SLOPES = (
    -3.0,
    {"age": 0.0, "log_psa": 1.6, "log_volume": -0.5, "pirads_3": 0.3, "pirads_4": 1.0, "pirads_5": 1.5},
)
CASES = {
    "40, like the others": (40, ALIKE),
    "3,000, like the others": (3000, ALIKE),
    "300, lower risk": (300, LOWER_RISK),
    "300, other slopes": (300, OTHER_SLOPES),
    "3,000, other slopes": (3000, OTHER_SLOPES),
}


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


def true_losses(assessment: Assessment, fresh: pd.DataFrame, risk: np.ndarray) -> pd.Series:
    """By how much each option's final model is worse than the best one's, in expected Brier score."""
    terms = apply_features(paper_columns, fresh, COLUMNS).assign(intercept=1.0)
    errors = {}
    for option in TITLES:
        model = coefficients(assessment, option).set_index("term")["coefficient"]
        logits = noh({"fresh": fresh}, "fresh") if option == NOH else terms @ model
        errors[option] = np.mean((expit(logits) - risk) ** 2)
    return pd.Series(errors) - min(errors.values())


def truth() -> None:
    cohorts, rows = benchmarks.get("prostate-synthetic"), []
    for name, (count, model) in CASES.items():
        fresh, tally = hospital(FRESH_PATIENTS, model, SEEDS.stop), Counter()
        for seed in SEEDS:
            assessment = Assessment(hospital(count, model, seed)[0], cohorts, cohorts.seed)
            assessment.sizes = assessment.sizes[-1:]  # The answer does not depend on the learning curve.
            verdict = assessment.verdict()
            tally[verdict.choice if verdict.decided else "cannot tell"] += 1
            wrong = true_losses(assessment, *fresh)[verdict.choice] > MARGIN
            tally["wrong" if verdict.decided else "provisional wrong"] += wrong
            tally["provisional alone"] += verdict.choice == ALONE and not verdict.decided
        columns = [*TITLES, "cannot tell", "wrong", "provisional wrong", "provisional alone"]
        rows.append({"synthetic hospital": name} | {column: tally[column] for column in columns})
    print(f"Answers in {len(SEEDS)} seeds. Wrong is truly worse than the best option by more than {MARGIN}.")
    print(render(pd.DataFrame(rows), "markdown"))


def public() -> None:
    """Each real cohort asks in turn, and is left out of the others."""
    cohorts = benchmarks.get("prostate")
    for silo, patients in cohorts.dataset.items():
        assessment = Assessment(patients, cohorts, cohorts.seed)
        assessment.sizes = assessment.sizes[-1:]
        print(f"{silo}, {len(patients):,} patients: {answer(assessment.verdict())}")


if __name__ == "__main__":
    measures = {"speed": speed, "truth": truth, "public": public}
    for name in sys.argv[1:] or measures:
        measures[name]()

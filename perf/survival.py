"""A survival study's cost as its rows grow, and the error of what is computed from coarsened counts.

    python perf/survival.py scaling   # the CPU time of `train` with its report, for 20,000 and for 200,000 rows
    python perf/survival.py grid      # Kaplan-Meier curves and risks from coarsened times, against the exact ones
    python perf/survival.py benefit   # decision curves from calibration groups, against the exact ones

The data is synthetic: three sites, Weibull times, and censoring that is uniform.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from lifelines import KaplanMeierFitter
from scipy.special import expit
from sksurv.linear_model.coxph import BreslowEstimator

import fedbench
from fedbench.final import benefit, life_table, performance
from fedbench.final.life_table import LifeTable, SiteTimes
from fedbench.outcomes import Binary, Survival
from fedbench.small_cells import Rules

SITES, MOST_RATIO, DATASETS = 3, 12, 40
SIZES = (300, 600, 3000, 30_000)


def patients(rows: int, random: np.random.Generator) -> pd.DataFrame:
    """Return a table whose column `score` is the true log hazard ratio."""
    frame = pd.DataFrame(random.normal(size=(rows, 6)), columns=[f"x{number}" for number in range(6)])
    frame = frame.assign(treated=random.integers(2, size=rows) * 1.0, site=np.arange(rows) % SITES)
    frame["score"] = 0.7 * frame["x0"] - 0.4 * frame["x1"] - 0.5 * frame["treated"]
    event = 900 * (random.exponential(size=rows) / np.exp(frame["score"] + 0.2 * frame["site"])) ** (1 / 1.3)
    censoring = random.uniform(200, 2000, rows)
    return frame.assign(time=np.minimum(event, censoring), event=(event <= censoring) * 1.0)


def seconds_of(rows: int) -> float:
    frame = patients(rows, np.random.default_rng(0)).drop(columns="score")
    sites = {f"site{site}": own.drop(columns="site").reset_index(drop=True) for site, own in frame.groupby("site")}
    columns = tuple(fedbench.Column(name) for name in frame.columns.drop(["site", "time", "event"]))
    card = fedbench.Card("made-up", "Made up", "", "", "", {site: fedbench.SiloCard(site) for site in sites}, (), True)
    dataset = fedbench.TabularDataset(card, sites, dict.fromkeys(sites, columns), outcome=Survival())
    with tempfile.TemporaryDirectory() as scratch:
        started = time.process_time()
        fedbench.train(fedbench.federation(dataset), out=Path(scratch, "model"))
        return time.process_time() - started


def scaling() -> None:
    # The first call pays for imports and kernels, which would flatter the ratio.
    seconds_of(600)
    small, large = seconds_of(20_000), seconds_of(200_000)
    print(f"20,000 rows {small:.1f} s, 200,000 rows {large:.1f} s: {large / small:.1f} times, of at most {MOST_RATIO}")
    sys.exit(large / small > MOST_RATIO)


def errors_of(frame: pd.DataFrame, sites: np.ndarray) -> list[float]:
    """Return the largest errors of the coarsened curve and risks against lifelines' and scikit-survival's."""
    times, events, scores = (frame[name].to_numpy() for name in ("time", "event", "score"))
    grid = LifeTable.empty(life_table.default_horizon(times.mean()), life_table.round_times(times.mean()))
    each = (
        SiteTimes(grid, Survival().targets(own), Rules().min_count).with_hazards(np.exp(own["score"].to_numpy()))[2:]
        for _, own in frame.groupby(sites)
    )
    table, at = grid.filled(*np.sum(list(each), 0)), np.linspace(times.min(), np.quantile(times, 0.9), 50)
    curve = np.append(1, table.survival)[np.searchsorted(table.times, at, "right")]
    typical, baseline = np.quantile(scores, [0.1, 0.5, 0.9]), table.baseline()
    assert baseline
    risks = np.array([baseline.risks(typical, moment) for moment in at]).T
    exact = [1 - one(at) for one in BreslowEstimator().fit(scores, events > 0, times).get_survival_function(typical)]
    return [np.abs(curve - KaplanMeierFitter().fit(times, events).predict(at)).max(), np.abs(risks - exact).max()]


def grid() -> None:
    print("The largest error in each dataset, while a tenth of the patients are at risk: median, and most")
    for rows, sites in (*((rows, sites) for rows in SIZES[:3] for sites in (1, SITES)), (600, 30)):
        frames = (patients(rows, np.random.default_rng(seed)) for seed in range(DATASETS))
        errors = [errors_of(frame, np.arange(rows) % sites) for frame in frames]
        (curve, risk), (worst_curve, worst_risk) = np.median(errors, 0), np.max(errors, 0)
        where = f"{rows:>6,} rows, " + (f"{sites} deployed sites" if sites > 1 else "one process")
        print(f"{where}: Kaplan-Meier {curve:.3f}, {worst_curve:.3f}; risks {risk:.3f}, {worst_risk:.3f}")


def decision_curves() -> None:
    print("The largest error of net benefit in each dataset, at thresholds up to 50%: median, and most")
    for rows in SIZES:
        errors = []
        for seed in range(DATASETS):
            random, gaps = np.random.default_rng(seed), []
            for _, own in patients(rows, random).groupby("site"):
                logits = 1.5 * own["score"].to_numpy() - 0.8
                events = (random.random(len(own)) < expit(logits)).astype(np.uint8)
                groups = performance.calibration_groups(Binary(), logits, events, performance.LEAST_IN_GROUP)
                if len(groups) >= benefit.FEWEST_GROUPS:
                    gaps.append(benefit.net_benefit_of_groups(groups) - benefit.net_benefit(expit(logits), events))
            errors.append(np.abs(np.mean(gaps, 0))[benefit.THRESHOLDS <= 0.5].max())
        print(f"{rows:>6,} rows: {np.median(errors):.3f}, {np.max(errors):.3f}")


if __name__ == "__main__":
    {"scaling": scaling, "grid": grid, "benefit": decision_curves}[sys.argv[1] if sys.argv[1:] else "scaling"]()

"""How much each method loses under each stress, on real tables of the suite. It prints the table of docs/figures.md.

    python perf/stress.py [REPEATS [BENCHMARK ...]]

A cell is the change in log loss × 100 from the same method's clean run, on the same test rows. It is the mean over
benchmarks, with their range. Silos are weighted by patients, and every method is tuned under the stress.
"""

import sys

import numpy as np
import pandas as pd

import fedbench
from fedbench.report.tables import render

METHODS = ("fedavg", "fedprox", "scaffold", "median", "trimmed-mean", "krum", "glore", "shrinkage", "fedgamm")
STRESSES = ("label-noise:0.3", "faulty:1", "dropout:0.2", "dirichlet:0.5")
BENCHMARKS = ("prostate", "brain-injury", "immunotherapy")


def loss_of(benchmark: str, method: str, stress: str | None, repeats: int) -> float:
    """Return the log loss × 100, or infinity if the method gave no prediction."""
    try:
        result = fedbench.run(benchmark, method, stress=stress, repeats=repeats, references=False, free_riders=0)
    except fedbench.FedbenchError as error:
        print(f"{method} on {benchmark} under {stress}: {error}", file=sys.stderr)
        return np.inf
    by_silo = result.scores.query("metric == 'log_loss'").groupby("silo", observed=True)["value"].mean()
    return 100 * np.average(by_silo, weights=[result.manifest["patients"][silo] for silo in by_silo.index])


def cell(changes: np.ndarray) -> str:
    if not np.isfinite(changes).all():
        return f"fails on {(~np.isfinite(changes)).sum()}"
    mean, low, high = (
        f"{one:+.1f}" if one < 1000 else f"{one:+.0e}" for one in (changes.mean(), min(changes), max(changes))
    )
    return f"{mean} ({low} to {high})"


if __name__ == "__main__":
    repeats, benchmarks, rows = int(sys.argv[1]) if sys.argv[1:] else 5, sys.argv[2:] or BENCHMARKS, []
    for method in METHODS:
        clean, *others = (
            np.array([loss_of(name, method, stress, repeats) for name in benchmarks]) for stress in (None, *STRESSES)
        )
        rows.append([f"`{method}`", f"{clean.mean():.1f}", *(cell(one - clean) for one in others)])
    print(render(pd.DataFrame(rows, columns=["method", "clean", *(f"`{one}`" for one in STRESSES)]), "markdown"))

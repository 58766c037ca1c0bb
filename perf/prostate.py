"""`reproduce prostate` beside a plain scikit-learn loop: CPU time, a second worker, and peak memory.

    python perf/prostate.py [speed] [workers] [memory] [CHECKOUT]

It needs the real cohorts, and a POSIX system. `workers` needs two idle cores. A checkout of an earlier release is timed
beside this one.
"""

import compileall
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

from fedbench import benchmarks

HERE = Path(__file__).parents[1]
PLAIN_REPEATS = 6
TURNS = 3


class Usage(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    peak_gigabytes: float


def reproduce(repeats: int, jobs: int = 1, checkout: Path = HERE) -> Usage:
    """The whole process: imports, data, fits, plots and page."""
    with tempfile.TemporaryDirectory() as out:
        options = ["--repeats", str(repeats), "--jobs", str(jobs), "--out", f"{out}/out"]
        started = time.perf_counter()
        child = subprocess.Popen(
            [sys.executable, "-m", "fedbench", "reproduce", "prostate", *options],
            stdout=subprocess.DEVNULL,
            cwd=checkout,
        )
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("reproduce failed")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(usage.ru_utime + usage.ru_stime, time.perf_counter() - started, peak_bytes / 1e9)


def plain_repeat(data: list[tuple[np.ndarray, np.ndarray]], number: int) -> list[float]:
    """12 L-BFGS fits and 264 AUCs."""
    splits = [train_test_split(x, y, test_size=0.2, stratify=y, random_state=number) for x, y in data]
    training = [(x, y) for x, _, y, _ in splits]
    training.append(tuple(np.concatenate(parts) for parts in zip(*training, strict=True)))
    *local, pooled = (LogisticRegression(max_iter=10_000).fit(x, y).coef_[0] for x, y in training)
    sizes = np.array([len(y) for _, y in training[:-1]])
    tests = [(x, y) for _, x, _, y in splits]
    models = [*local, pooled, np.average(local, axis=0, weights=sizes)]
    aucs = [roc_auc_score(y, x @ weights) for weights in models for x, y in tests]
    for out in range(len(data)):
        weights = np.average(local, axis=0, weights=sizes * (np.arange(len(data)) != out))
        aucs += [roc_auc_score(y, x @ weights) for x, y in [*tests[:out], data[out], *tests[out + 1 :]]]
    return aucs


def speed() -> None:
    experiment = benchmarks.get("prostate").experiment(1234)
    data = [(silo.values, silo.targets) for silo in experiment.silos.values()]
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        started = time.process_time()
        for number in np.random.RandomState(1234).randint(0, 10_000_000, PLAIN_REPEATS):
            plain_repeat(data, number)
        plain = (time.process_time() - started) / PLAIN_REPEATS
    ours = reproduce(10_000).cpu_seconds / 10_000
    print(f"CPU per repeat: scikit-learn {plain:.2f} s, fedbench {1000 * ours:.2f} ms: {plain / ours:,.0f} times less")


def workers() -> None:
    seconds = np.array([[reproduce(100_000, jobs).wall_seconds for jobs in (1, 2)] for _ in range(TURNS)])
    (one, two), ratios = np.median(seconds, axis=0), seconds[:, 0] / seconds[:, 1]
    print(
        f"100,000 repeats: {one:.0f} s with one worker, {two:.0f} s with two: "
        f"{np.median(ratios):.2f} times faster ({ratios.min():.2f} to {ratios.max():.2f})"
    )


def memory() -> None:
    for repeats in (10_000, 100_000):
        print(f"Peak memory at {repeats:,} repeats: {reproduce(repeats).peak_gigabytes:.2f} GB")


def beside(release: Path) -> None:
    for checkout in (release, HERE):
        compileall.compile_dir(checkout / "fedbench", quiet=1)
    reproduce(2, checkout=release)
    turns = [[reproduce(10_000, checkout=one).cpu_seconds for one in (release, HERE)] for _ in range(TURNS)]
    theirs, ours = np.median(turns, axis=0)
    print(f"10,000 repeats: release {theirs:.1f} CPU seconds, this checkout {ours:.1f}, ratio {theirs / ours:.2f}")


if __name__ == "__main__":
    reproduce(2)  # Kernels are compiled once per installation, which is not timed.
    measures = {"speed": speed, "workers": workers, "memory": memory}
    for name in sys.argv[1:] or measures:
        measures.get(name, partial(beside, Path(name)))()

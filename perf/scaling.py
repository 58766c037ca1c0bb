"""How `fedbench.run` grows with the sites, the rows and the repeats, with default options, on synthetic tables.

    python perf/scaling.py [sites] [rows] [memory]

The times leave out imports and compiling, which would flatter the ratios. `memory` needs a POSIX system.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pandas as pd

import fedbench

COLUMNS = [f"x{number}" for number in range(8)]
REPEATS = 20


def cpu_seconds(sites: int, rows: int, repeats: int = REPEATS) -> float:
    """Tuned FedAvg with its free-riders, the references and the standings."""
    random, names = np.random.default_rng(0), [f"site{number}" for number in range(sites)]
    frames = {name: pd.DataFrame(random.normal(size=(rows, len(COLUMNS))), columns=COLUMNS) for name in names}
    for frame in frames.values():
        frame["label"] = (frame.sum(axis=1) / 2 > random.logistic(size=rows)).astype(int)
    card = fedbench.Card("scaling", "Scaling", "", "", "", {name: fedbench.SiloCard(name) for name in names}, (), True)
    dataset = fedbench.TabularDataset(card, frames, dict.fromkeys(names, tuple(map(fedbench.Column, COLUMNS))))
    started = time.process_time()
    repr(fedbench.run(fedbench.federation(dataset), "fedavg", repeats=repeats))
    return time.process_time() - started


def compare(what: str, small: float, large: float) -> None:
    print(f"{what}: {small:.1f} and {large:.1f} CPU seconds, {large / small:.1f} times")


def sites() -> None:
    compare("30 and 300 sites of 200 rows", cpu_seconds(30, 200), cpu_seconds(300, 200))


def rows() -> None:
    compare("10 sites of 2,000 and 20,000 rows", cpu_seconds(10, 2_000), cpu_seconds(10, 20_000))


def memory() -> None:
    for repeats in (2_000, 20_000):
        with tempfile.TemporaryDirectory() as folder:
            command = ["run", "prostate-synthetic", "--method", "one-shot", "--no-references", "--out", f"{folder}/out"]
            command += ["--repeats", str(repeats)]
            child = subprocess.Popen([sys.executable, "-m", "fedbench", *command], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit("run failed")
        print(
            f"Peak memory at {repeats:,} repeats: {usage.ru_maxrss / (1e9 if sys.platform == 'darwin' else 1e6):.2f} GB"
        )


if __name__ == "__main__":
    cpu_seconds(3, 100, 2)
    measures = {"sites": sites, "rows": rows, "memory": memory}
    for name in sys.argv[1:] or measures:
        measures[name]()

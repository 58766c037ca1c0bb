"""A user's own image federation: blood-cells as nnU-Net raw folders, and peak memory at ten times the studies.

    python perf/own_images.py [cells] [memory]

`cells` needs the real images, and `memory` a POSIX system. Run it from the repository's root.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fedbench

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.imaging.raw_datasets import write_blood_cells, write_raw

CELLS = {"rounds": 5, "steps": 40, "batch_size": 4, "rate": 0.02}


def cells() -> None:
    path = fedbench.new_benchmark("cells", write_blood_cells(Path("raw"), step=2))
    path.write_text(path.read_text().replace("momentum = 0.99", "momentum = 0.9"))
    standings = fedbench.run("cells", "fedavg", settings=CELLS).standings.set_index("method")
    print(standings[["mean", "vs_leader_low", "vs_leader_high", "free_riding", "hd95"]].round(3))


def peak(*arguments: str) -> float:
    process = subprocess.Popen([sys.executable, "-m", "fedbench", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def memory() -> None:
    """Synthetic volumes of 16 x 48 x 48 in four channels. The 300 hold 177 MB."""
    for count in (30, 300):
        random, mask = np.random.default_rng(0), np.zeros((16, 48, 48), np.uint8)
        mask[2:6, 4:12, 4:12] = 1
        cases = [((random.normal(size=(4, *mask.shape)) + mask).astype(np.float32), mask) for _ in range(count)]
        write_raw(Path(f"raw{count}"), cases, "abcd", ["cube"], [(1.0, 1.0, 2.0)] * count)
        checking = peak("new-benchmark", f"n{count}", f"raw{count}", "--synthetic")
        training = peak("train", f"n{count}", "--set", "rounds=1", "--set", "steps=10", "--set", "batch_size=2")
        print(f"{count} studies: new-benchmark {checking:,.0f} MB, train {training:,.0f} MB", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("cells", "memory"):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            {"cells": cells, "memory": memory}[name]()

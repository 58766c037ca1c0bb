"""CPU time and peak memory of `fedbench harmonize` on synthetic files, beside a bare pandas read of the same file.

python perf/harmonize.py [--rows 1000000] [--formats csv parquet xlsx]
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

READERS = {
    "csv": "read_csv(path, sep=';', decimal=',')",
    "parquet": "read_parquet(path)",
    "xlsx": "read_excel(path, engine='calamine')",
}


def write_hospital(path: Path, rows: int) -> None:
    """A hard case: an ID on every row, about one row in five a second lesion, and PSA with few repeats."""
    import numpy as np
    import pandas as pd

    random = np.random.default_rng(0)
    patient = np.cumsum(random.random(rows) < 0.8)
    count = patient[-1] + 1
    frame = pd.DataFrame(
        {
            "Patient ID": [f"synthetic-{number}" for number in patient],
            "Age": random.integers(40, 90, count)[patient],
            "PSA (ng/ml)": random.lognormal(2, 0.8, count).round(4)[patient],
            "Volume": np.where(random.random(count) < 0.02, np.nan, random.uniform(15, 150, count).round(1))[patient],
            "PI-RADS": random.choice(["2", "3", "4", "5", "3, 4"], rows),
            "Gleason": random.choice(["benign", "3+3", "3+4=7", "7 (4+3)", "4+5"], rows),
            "5-ARI": random.choice(["no", "yes"], count, p=[0.95, 0.05])[patient],
        }
    )
    if path.suffix == ".csv":
        frame.to_csv(path, sep=";", decimal=",", index=False)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_excel(path, index=False)


def measure(*arguments: str) -> tuple[float, float]:
    """CPU seconds and peak megabytes of a Python process."""
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(arguments)}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", choices=READERS, default=["csv", "parquet"])
    arguments = parser.parse_args()
    print("Synthetic data. Times include starting Python.\nformat        rows   CPU s  peak MB  x pandas")
    with tempfile.TemporaryDirectory() as folder:
        for kind in arguments.formats:
            for rows in (arguments.rows // 4, arguments.rows // 2, arguments.rows):
                path = Path(folder) / f"synthetic.{kind}"
                # In a process of its own, because a child's peak memory starts from its parent's.
                writer = multiprocessing.Process(target=write_hospital, args=(path, rows))
                writer.start()
                writer.join()
                seconds, megabytes = measure("-m", "fedbench", "harmonize", str(path), "--fill-median")
                bare, _ = measure("-c", f"import pandas; path = {str(path)!r}; pandas.{READERS[kind]}")
                print(f"{kind:8}{rows:10,}{seconds:8.1f}{megabytes:9.0f}{seconds / bare:10.1f}", flush=True)


if __name__ == "__main__":
    main()

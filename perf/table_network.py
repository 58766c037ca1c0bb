"""A user's network on a table, here and in a checkout of an earlier release, in CPU seconds of the whole command.

    git worktree add ../fedbench-release 43cdd46
    python perf/table_network.py ../fedbench-release

Kernels and bytecode are compiled, and the data is downloaded, before the timing. References are not cached.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parents[1]
RUN = ["run", "immunotherapy", "--method", "fedavg", "--repeats", "2", "--free-riders", "0", "--overwrite"]


def cpu_seconds(checkout: Path, folder: Path, *options: str) -> float:
    for cached in folder.glob("references-*"):
        shutil.rmtree(cached)
    model, out = HERE / "examples" / "tabular_network.py", folder / "run"
    command = [sys.executable, "-m", "fedbench", *RUN, "--model", str(model), "--out", str(out), *options]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(
        command, cwd=checkout, env=os.environ | {"FEDBENCH_DATA": str(folder)}, check=True, capture_output=True
    )
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


if __name__ == "__main__":
    seconds = []
    for checkout in (Path(sys.argv[1]), HERE):
        with tempfile.TemporaryDirectory() as folder:
            cpu_seconds(checkout, Path(folder), "--set", "rounds=1")
            seconds.append(cpu_seconds(checkout, Path(folder)))
    print(f"release {seconds[0]:.1f} s, this checkout {seconds[1]:.1f} s, ratio {seconds[0] / seconds[1]:.1f}")

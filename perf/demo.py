"""A first `fedbench demo`, here and in a checkout of an earlier release, in CPU seconds of the whole command.

    git worktree add ../fedbench-release 43cdd46
    python perf/demo.py ../fedbench-release

Both start with no compiled kernel and an empty cache, and get the real cohorts.
"""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parents[1]


def cpu_seconds(checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        cold = os.environ | {"FEDBENCH_DATA": f"{folder}/data", "NUMBA_CACHE_DIR": f"{folder}/kernels"}
        command = [sys.executable, "-m", "fedbench", "demo", "--out", f"{folder}/demo"]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        done = subprocess.run(command, cwd=checkout, env=cold, check=True, capture_output=True, text=True)
        if "prostate-synthetic" in done.stderr:
            sys.exit(done.stderr)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


if __name__ == "__main__":
    release, here = cpu_seconds(Path(sys.argv[1])), cpu_seconds(HERE)
    print(f"release {release:.1f} s, this checkout {here:.1f} s, share {here / release:.2f}")

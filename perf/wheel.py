"""The size of this checkout's wheel, beside that of another checkout's.

    git worktree add ../fedbench-release 43cdd46
    python perf/wheel.py ../fedbench-release

It needs hatchling, which the `dev` extra has.
"""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def measure(checkout: Path) -> str:
    with tempfile.TemporaryDirectory() as out:
        build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", out]
        subprocess.run(build, cwd=checkout, check=True, capture_output=True)
        (wheel,) = Path(out).glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            boards = sum(one.compress_size for one in archive.infolist() if "/leaderboards/" in one.filename)
        return f"{wheel.stat().st_size / 1e6:5.1f} MB, of which the boards are {boards / 1e6:4.1f}: {checkout}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    for checkout in (Path(__file__).resolve().parents[1], parser.parse_args().other):
        print(measure(checkout))
